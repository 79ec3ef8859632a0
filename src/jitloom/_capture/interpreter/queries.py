"""What the user's code may ask of an array, and its stand-in may not know."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from jitloom._engine.ir.capture import Uncapturable
from jitloom._engine.tensor.base import TensorBase

if TYPE_CHECKING:
    from jitloom._capture.tracer.trace import Trace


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
