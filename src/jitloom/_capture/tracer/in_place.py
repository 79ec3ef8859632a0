"""In-place mutation: a write to a phi is propagated to each tensor that it may be, and back."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from jitloom._capture.tracer.aliases import PathCondition
from jitloom._capture.tracer.control_flow import branch
from jitloom._capture.tracer.trace import Trace
from jitloom._engine.ir.capture import GraphBreak
from jitloom._engine.runtime.value import Value
from jitloom._engine.tensor.base import TensorBase
from jitloom._engine.tensor.tape import STOPPED, GradNode


@contextmanager
def mutating(trace: Trace, tensors: Iterable[TensorBase]) -> Iterator[None]:
    """Enclose code that may mutate these tensors, and so their aliases."""
    alias_sets = [trace.will_mutate_tensor(tensor) for tensor in tensors]
    watched = [
        {id(each): (each, each._stored) for each in alias_set}.values()
        for alias_set in alias_sets
        if any(
            trace.aliases.has_links(each) or id(each) in trace.aliases.frozen for each in alias_set
        )
    ]
    is_partly_stopped = trace.recorder.is_partly_stopped
    undecided = [x for alias_set in alias_sets for x in alias_set if is_partly_stopped(x._grad_fn)]
    yield
    # Where gradients are the default, a stopped tensor stays so whatever it is assigned.
    for each in undecided if trace.front_end.tracks_by_default else ():
        if not trace.recorder.may_be_stopped(each._grad_fn):
            raise GraphBreak("it assigns to a tensor that is stopped on some paths only")
    changed: dict[int, TensorBase] = {}
    for alias_set in watched:
        written = {id(each) for each, before in alias_set if each._stored is not before}
        for each, _ in alias_set:  # a view's own value is not renewed until it is read
            if id(each) in written or (written and trace.front_end.is_view(each)):
                changed[id(each)] = each
    for tensor in changed.values():
        _propagate(trace, tensor)


def check_written_through(trace: Trace, tensor: TensorBase) -> None:
    """A write to a row reaches its base, but a write to a phi of that row cannot."""
    front_end, effects = trace.front_end, trace.effects
    for other, _ in trace.aliases.others(tensor) if front_end.has_written_through(tensor) else ():
        if [*front_end.aliases_of(other)]:
            raise GraphBreak("it writes to a tensor that may or may not be a row of another")
        effects.will_mutate(other)
        front_end.count_writes(other, [effects.state_of(x).writes for x in (other, tensor)])


def _propagate(trace: Trace, tensor: TensorBase) -> None:
    if id(tensor) in trace.aliases.frozen:
        raise GraphBreak("it changes a tensor that is in a list whose length depends on data")
    if id(tensor) in trace.aliases.up_to_date:
        return
    check_written_through(trace, tensor)
    others = trace.aliases.others(tensor)
    waiting = [
        (other, condition)
        for other, condition in others
        if id(other) not in trace.aliases.up_to_date
    ]
    before = trace.aliases.up_to_date
    trace.aliases.up_to_date = before | {id(tensor), *[id(other) for other, _ in others]}
    try:
        for other, condition in waiting:
            _update_alias(trace, other, condition, tensor)
    finally:
        trace.aliases.up_to_date = before


def _update_alias(
    trace: Trace, other: TensorBase, condition: PathCondition, changed: TensorBase
) -> None:
    recorder = trace.recorder
    if condition is None:
        _assign(trace, other, recorder.unknown(other._stored.type), STOPPED)
        return
    are_identical: Any = True
    for number, outcome in condition:
        term = number if outcome else recorder.calculate("not", number)
        are_identical = recorder.calculate("both", are_identical, term)
    branch(trace, are_identical, partial(_copy, trace, other, changed), lambda: None)


def _copy(trace: Trace, target: TensorBase, source: TensorBase) -> None:
    _assign(trace, target, *source._tracked())


def _assign(trace: Trace, tensor: TensorBase, value: Value, grad_fn: GradNode) -> None:
    with mutating(trace, [tensor]):
        if trace.front_end.is_view(tensor):
            tensor._rebind(value, grad_fn)
        else:
            trace.front_end.overwrite(tensor, value, grad_fn)
