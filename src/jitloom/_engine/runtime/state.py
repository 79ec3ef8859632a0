"""A model's state: parameters, buffers and an optimiser's arrays, which start as pending values.

Left in the first step's graph, their initialisers would make it unlike every later step's, and so
cost a plan of the whole step. A flush computes them apart.
"""

from __future__ import annotations

from collections.abc import Sequence
from weakref import WeakValueDictionary

from jitloom._engine.purity import intrinsic
from jitloom._engine.runtime.value import Holder, Value, worth_storing

MIN_STEP_CALLS = 32
"""A shorter graph is planned again as soon as its initialisers would be by themselves."""

_STATE: WeakValueDictionary[int, Holder] = WeakValueDictionary()
"""By `id`, since tensors compare by their elements."""


@intrinsic
def declare_state(tensor: Holder) -> None:
    _STATE[id(tensor)] = tensor


def take_initial_values(calls: Sequence[Value]) -> list[Value]:
    """For each tensor of state, once: the value that it has when the step begins.

    That is made from no array and no other state. The step begins with the first call that is not.
    """
    if len(calls) < MIN_STEP_CALLS or not _STATE:
        return []
    initial: dict[int, Value] = {}
    owners: dict[Value, set[int]] = {}
    for position, value in enumerate(calls):
        arrays = [arg for arg in value.args if arg.call is not None or not arg.type.weak]
        if not all(arg in owners for arg in arrays):
            continue
        holder, has_begun = id(value.holder()), len(owners) < position
        found = {holder} if holder in _STATE else set()
        found.update(*[owners[arg] for arg in arrays])
        if len(found) <= 1 and not (has_begun and holder in initial):
            owners[value] = found
            if holder in found:
                initial[holder] = value
    for holder in initial:
        _STATE.pop(holder, None)
    return [each for value in initial.values() for each in worth_storing(value) or [value]]
