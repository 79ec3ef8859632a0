"""Placeholders for the names of `torch.fx` that model code mentions. There is no tracer."""

from __future__ import annotations

from typing import TypeVar

from jitloom.torch._compat.absent import placeholder_class, publish_module

_T = TypeVar("_T")


Proxy, Tracer, GraphModule = map(placeholder_class, ("fx.Proxy", "fx.Tracer", "fx.GraphModule"))


def wrap(fn_or_name: _T) -> _T:
    return fn_or_name


publish_module(globals())
