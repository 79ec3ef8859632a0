"""Whether one of jitloom's own functions is run natively or interpreted, by its declarations.

What the user's code may ask of an array, and its stand-in may not know.
"""

from __future__ import annotations

import sys
from typing import Any

from jitloom._capture.front_end import FrontEnd
from jitloom._capture.interpreter import attributes, native
from jitloom._capture.interpreter.source import enclosing_definition, full_name
from jitloom._capture.tracer.trace import Trace
from jitloom._capture.tracer.values import MISSING
from jitloom._engine.ir.capture import Uncapturable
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
    owners: list[object] = [each for each in front_end.handle.__mro__ if not declared_purity(each)]
    if not name.startswith("_"):
        owners += filter(None, map(sys.modules.get, front_end.op_modules))
    return any(
        getattr(member, part, member) is function
        for member in [vars(owner).get(name) for owner in owners]
        for part in ("__func__", "fget", "fset")  # of a static method or a property
    )


def call_shortcut(trace: Trace, function: Any, args: Any, keywords: dict[str, Any]) -> Any:
    """For one of jitloom's own functions. Gives `MISSING` if it must be interpreted as it is."""
    front_end, name = trace.front_end, full_name(function)
    check_answerable(trace, function.__name__, [*args, *keywords.values()])
    purity = purity_of(trace, function)
    if purity is Purity.INTRINSIC:
        if function in (set_mode, scope_modes):
            trace.journal.touch(CONTEXT)
        return native.call_recording(trace, function, *args, **keywords)
    is_pure = purity is Purity.PURE
    if is_pure and (result := _natively(trace, function, args, keywords)) is not MISSING:
        return result
    if type(function) is attributes.CACHED:
        return trace.call(trace.outside.take_root(function.__wrapped__, name), *args, **keywords)
    is_uploader = function in front_end.uploaders
    if is_uploader and (result := native.uploaded(trace, function, args, keywords)) is not None:
        return result
    if function in front_end.substitutes:
        result = trace.inline(front_end.substitutes[function], *args, **keywords)
        return MISSING if result is NotImplemented else result
    return MISSING


def _natively(trace: Trace, function: Any, args: Any, keywords: dict[str, Any]) -> Any:
    """`MISSING` if it must be interpreted after all, to see the numbers that it works with."""
    if not native.survey(trace, (*args, *keywords.values())).is_plain:
        return MISSING
    with trace.journal.region() as region:
        try:
            result = native.call_recording(trace, function, *args, **keywords)
        except Uncapturable:
            return MISSING
        trace.journal.commit(region)
    return result


def check_answerable(trace: Trace, name: str, args: list[Any]) -> None:
    """Before the front end's function of that name is called."""
    front_end = trace.front_end
    if trace.is_in_library:
        return
    for handle in (each for each in args if isinstance(each, TensorBase)):
        is_asked = name in front_end.history_queries
        if is_asked and trace.recorder.is_partly_stopped(handle._tracked()[1]):
            raise Uncapturable("it asks whether an array has a gradient, which depends on data")
        if name in front_end.storage_queries or name in front_end.state_queries:
            for each in front_end.related(handle):
                _check_storage(trace, name, each)


def _check_storage(trace: Trace, name: str, handle: TensorBase) -> None:
    if trace.origins.of_join(handle) is not None:
        raise Uncapturable(f"it uses {name} on an array whose storage depends on data")
    if (source := trace.outside.source_of(handle)) is None:
        return
    if name in trace.front_end.state_queries:
        raise Uncapturable(f"it uses {name} on {source.description}")
    reason = f"it uses {name} on {source.description}, which is a view"
    trace.outside.guards.require(trace.front_end.has_no_parent(source.name), reason)
