"""Whether one of jitloom's own functions is run natively or interpreted, by its declarations."""

from __future__ import annotations

import sys
from typing import Any

from jitloom._capture.front_end import FrontEnd
from jitloom._capture.tracer.trace import Trace
from jitloom._engine.purity import Purity, declared_purity, is_opaque


def purity_of(trace: Trace, function: Any) -> Purity:
    """An undeclared helper is as pure as its caller, which would have run it natively anyway."""
    if (purity := _own_purity(trace.front_end, function)) is not None:
        return purity
    for frame in reversed(trace.frames):
        if not frame.is_library:
            break
        if (purity := _own_purity(trace.front_end, frame.function)) is not None:
            return purity
    return Purity.IMPURE


def _own_purity(front_end: FrontEnd, function: Any) -> Purity | None:
    if (purity := declared_purity(function)) is not None:
        return purity
    if _is_op(front_end, function):
        return Purity.PURE
    if not hasattr(function, "__code__"):  # it has a cache
        function = function.__wrapped__
    enclosing = function.__globals__.get(function.__code__.co_qualname.partition(".")[0])
    if (purity := declared_purity(enclosing)) is not None or not isinstance(enclosing, type):
        return purity
    return Purity.PURE if is_opaque(enclosing) else Purity.IMPURE


def _is_op(front_end: FrontEnd, function: Any) -> bool:
    name = function.__name__
    owners: list[object] = [each for each in front_end.handle.__mro__ if not declared_purity(each)]
    if not name.startswith("_"):
        owners += filter(None, map(sys.modules.get, front_end.op_modules))
    return any(
        getattr(member, part, member) is function
        for member in [vars(owner).get(name) for owner in owners]
        for part in ("__func__", "fget", "fset")  # of a static method or a property
    )
