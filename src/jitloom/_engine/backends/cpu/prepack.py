"""Rearranged forms of an input, such as a packed weight, kept for as long as it stays the same."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakSet

from jitloom._engine.backends.memory import Memory
from jitloom._engine.errors import OutOfMemoryError

LEAST_KEPT_SIZE = 1 << 13
"""In elements. Fewer are rearranged sooner than they are looked up."""
MOST_FORMS = 16
MOST_GROWTH = 11
"""All the forms of an array take at most this many times its own bytes."""

_holders: WeakSet[Memory] = WeakSet()


class Form(NamedTuple):
    """What one step of a plan makes from one of its inputs."""

    input: int
    key: Hashable
    """Equal only for steps that make the same bytes of the same array."""
    nbytes: int
    tasks: int
    arena_offset: int
    """Where it goes if it is not kept."""


def place(form: Form, source: Memory, arena: int, fresh: list[Memory | None]) -> tuple[int, int]:
    """The form's address, and the tasks that must run to fill it.

    It is kept from the second time that it is asked for. Until the run has ended, such memory is
    only in `fresh`; see `keep`.
    """
    known = source.prepacked
    if known is not None and (memory := known.get(form.key)) is not None:
        fresh.append(None)
        return memory.address, 0
    memory = None
    if known is None:
        known = source.prepacked = {}
    if form.key in known:
        held = sum(each.block.capacity for each in known.values() if each)
        if held + form.nbytes <= MOST_GROWTH * source.block.capacity:
            with suppress(OutOfMemoryError):  # keeping only saves time
                memory = source.pool.allocate(form.nbytes)
    elif len(known) < MOST_FORMS:
        known[form.key] = None
    fresh.append(memory)
    return arena + form.arena_offset if memory is None else memory.address, form.tasks


def keep(forms: list[Form], inputs: list[Memory], fresh: list[Memory | None]) -> None:
    for form, memory in zip(forms, fresh, strict=True):
        source = inputs[form.input]
        if memory is not None and source.prepacked is not None:
            source.prepacked[form.key] = memory
            _holders.add(source)


def forget_forms() -> None:
    for memory in list(_holders):
        memory.prepacked = None
    _holders.clear()
