"""Calls of jitloom's own functions, which their declared purity may spare from interpretation."""

from __future__ import annotations

import sys
from typing import Any

from jitloom._capture.front_end import FrontEnd
from jitloom._capture.interpreter import attributes, native
from jitloom._capture.interpreter.source import enclosing_definition, full_name
from jitloom._capture.tracer.trace import Trace
from jitloom._capture.tracer.values import MISSING
from jitloom._engine.ir.capture import GraphBreak
from jitloom._engine.purity import Purity, declared_purity, is_opaque
from jitloom._engine.tensor.base import TensorBase
from jitloom._engine.tensor.context import CONTEXT, scope_modes, set_mode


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
    enclosing = enclosing_definition(function)
    if (purity := declared_purity(enclosing)) is not None or not isinstance(enclosing, type):
        return purity
    return Purity.PURE if is_opaque(enclosing) else Purity.IMPURE


def _is_op(front_end: FrontEnd, function: Any) -> bool:
    name = function.__name__
    owners: list[object] = [
        each for each in front_end.tensor_class.__mro__ if not declared_purity(each)
    ]
    if not name.startswith("_"):
        owners += filter(None, map(sys.modules.get, front_end.op_modules))
    return any(
        getattr(member, part, member) is function
        for member in [vars(owner).get(name) for owner in owners]
        for part in ("__func__", "fget", "fset")  # of a static method or a property
    )


def call_shortcut(trace: Trace, function: Any, args: Any, keywords: dict[str, Any]) -> Any:
    """Call it natively or through a substitute. Gives `MISSING` if it must be interpreted."""
    front_end, name = trace.front_end, full_name(function)
    check_answerable(trace, function.__name__, [*args, *keywords.values()])
    purity = purity_of(trace, function)
    if purity is Purity.INTRINSIC:
        if function in (set_mode, scope_modes):
            trace.effects.will_mutate(CONTEXT)
        return native.call_recording(trace, function, *args, **keywords)
    is_pure = purity is Purity.PURE
    if is_pure and (result := _natively(trace, function, args, keywords)) is not MISSING:
        return result
    if type(function) is attributes.CACHED:
        return trace.call(trace.env.wrap_root(function.__wrapped__, name), *args, **keywords)
    is_uploader = function in front_end.uploaders
    if is_uploader and (result := native.uploaded(trace, function, args, keywords)) is not None:
        return result
    if function in front_end.substitutes:
        result = trace.inline(front_end.substitutes[function], *args, **keywords)
        return MISSING if result is NotImplemented else result
    return MISSING


def _natively(trace: Trace, function: Any, args: Any, keywords: dict[str, Any]) -> Any:
    """Gives `MISSING` if it must be interpreted after all, as when it uses symbolic numbers."""
    if not native.scan_arguments(trace, (*args, *keywords.values())).is_plain:
        return MISSING
    with trace.effects.transaction() as transaction:
        try:
            result = native.call_recording(trace, function, *args, **keywords)
        except GraphBreak:
            return MISSING
        trace.effects.commit(transaction)
    return result


def check_answerable(trace: Trace, name: str, args: list[Any]) -> None:
    """Break the graph if user code asks a tensor what its proxy cannot know."""
    front_end = trace.front_end
    if trace.is_in_library:
        return
    for tensor in (each for each in args if isinstance(each, TensorBase)):
        is_asked = name in front_end.grad_queries
        if is_asked and trace.recorder.is_partly_stopped(tensor._tracked()[1]):
            raise GraphBreak("it asks whether a tensor has a gradient, which depends on data")
        if name in front_end.storage_queries or name in front_end.state_queries:
            for each in front_end.aliases_of(tensor):
                _check_storage(trace, name, each)


def _check_storage(trace: Trace, name: str, tensor: TensorBase) -> None:
    if trace.origins.of_phi(tensor) is not None:
        raise GraphBreak(f"it uses {name} on a tensor whose storage depends on data")
    if (source := trace.env.source_of(tensor)) is None:
        return
    if name in trace.front_end.state_queries:
        raise GraphBreak(f"it uses {name} on {source.description}")
    reason = f"it uses {name} on {source.description}, which is a view"
    trace.env.guards.require(trace.front_end.has_no_parent(source.name), reason)
