"""What code tells `torch.compile` about itself, and asks of it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from types import FunctionType, MethodType
from typing import Any, TypeVar

from jitloom import torch
from jitloom._capture.directives import CONSTANT_MARK
from jitloom._engine.ir.capture import capturing
from jitloom._engine.purity import intrinsic
from jitloom.torch._compat.absent import publish_module

_T = TypeVar("_T")


def compile(*args: Any, **keywords: Any) -> Any:
    """`torch.compile`."""
    return torch.compile(*args, **keywords)


@intrinsic
def is_compiling() -> bool:
    recorder = capturing()
    if not recorder:
        return False
    names = [x.code.co_name if x.code.co_filename == __file__ else "" for x in recorder.frames]
    return "disabled" not in names and names[-2:-1] != ["disabled_alone"]


is_dynamo_compiling = is_compiling


_EXPORTER = ContextVar("exporter", default="")


@contextmanager
def _exporting(exporter: str) -> Iterator[None]:
    token = _EXPORTER.set(exporter)
    try:
        yield
    finally:
        _EXPORTER.reset(token)


def is_exporting() -> bool:
    return bool(_EXPORTER.get())


def allow_in_graph(fn: _T) -> _T:
    """A hint that changes no result. The converter finds for itself what it can capture."""
    return fn


def assume_constant_result(fn: _T) -> _T:
    """Given only constants, it runs as Python among the guards, and so may do anything."""
    setattr(fn, CONSTANT_MARK, True)
    return fn


def disable(
    fn: Callable[..., Any] | None = None, recursive: bool = True, *, reason: str | None = None
) -> Any:
    """`is_compiling` is false inside. What cannot be captured runs as Python anyway."""
    if fn is None:
        return partial(disable, recursive=recursive)
    if not isinstance(fn, FunctionType | MethodType):
        return fn

    def disabled(*args: Any, **keywords: Any) -> Any:
        return fn(*args, **keywords)

    def disabled_alone(*args: Any, **keywords: Any) -> Any:
        return fn(*args, **keywords)

    return wraps(fn)(disabled if recursive else disabled_alone)


def reset() -> None:
    """Each compiled function owns its traces, and checks them at every call, so none is stale."""


def cudagraph_mark_step_begin() -> None:
    """No step overwrites a result that the program still holds."""


publish_module(globals())
