"""Placeholders for the names of `torch.fx` that model code mentions. There is no tracer."""

from __future__ import annotations

from typing import TypeVar

from jitloom.torch._compat.absent import absent, placeholder_class

__all__ = ["GraphModule", "Proxy", "Tracer", "wrap"]

T = TypeVar("T")


Proxy, Tracer, GraphModule = map(placeholder_class, ("fx.Proxy", "fx.Tracer", "fx.GraphModule"))


def wrap(fn_or_name: T) -> T:
    return fn_or_name


__getattr__ = absent(__name__)
