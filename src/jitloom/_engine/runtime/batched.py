"""Batched values: inside `vmap`, a value has the type of one slice and stands for all of them.

Recording, views, writes and the tape see only that type. `record` and `taped` hand each call that
meets such a value to its level, which records the batched call on the whole arrays.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NoReturn
from weakref import ref

from jitloom._engine.errors import JitloomError
from jitloom._engine.ir.node import ArrayType
from jitloom._engine.purity import intrinsic
from jitloom._engine.runtime.value import Value, is_held

TRANSFORMS: list[None] = []
"""An entry for each level of `vmap` or of forward mode that lives. Hot paths test only this."""


class UnmappableError(JitloomError, AttributeError):
    """Code needs the elements of one slice. As an `AttributeError`, it fails tests for memory."""


@intrinsic
class Batched(Value):
    """Any one slice along the first axis of `whole`, which an outer level may batch in turn."""

    __slots__ = ("level", "whole")

    def __init__(self, level: Any, whole: Value, type: ArrayType) -> None:
        Value.__init__(self, None, (), type, whole.device, whole.site)
        self.level, self.whole = level, whole
        if whole.call is not None or isinstance(whole, Batched):
            whole.holder = ref(self)

    def _holds(self, value: Value) -> bool:
        return is_held(self)

    def _refuse(self) -> NoReturn:
        if not self.level.is_open:
            raise escaped()
        raise UnmappableError(
            "vmap cannot map code that needs the memory of one slice, such as NumPy's or C++.",
            hint="Write it in tensor operations, or loop over the slices.",
        )

    memory = order = property(_refuse)


def escaped() -> JitloomError:
    return UnmappableError(
        "A tensor that vmap maps over was used outside its function.",
        hint="Return it from the function.",
    )


def innermost(values: Iterable[Any]) -> Any:
    """The innermost level that batches any of `values`, or None."""
    found = None
    for value in values:
        if type(value) is Batched and (found is None or value.level.depth > found.depth):
            found = value.level
    return None if found is None or found.awaits_loop else found


def levels_of(value: Value) -> list[Any]:
    """Those that batch it, outermost first."""
    return [*levels_of(value.whole), value.level] if type(value) is Batched else []


def unbatched(value: Any) -> Any:
    """The array of all slices, with a first axis for each of `levels_of(value)`."""
    while type(value) is Batched:
        value = value.whole
    return value


def check_write(storage: Any, value: Value, *, allows_local: bool = False) -> None:
    """Refuse to give each slice's own elements to a storage that all slices share.

    With `allows_local`, one that was made inside the mapped function becomes batched instead.
    """
    if (made_at := vars(storage).get("mapped_since")) is None:
        old = storage.stored
        is_local = allows_local and not storage.touched_at and storage.backing is None
        made_at = storage.mapped_since = old.serial if is_local or type(old) is Batched else 0
    if any(level.start > made_at for level in levels_of(value)):
        raise JitloomError(
            "vmap met an in-place write of each slice to a tensor that it does not map over.",
            hint="Write to new_zeros of a mapped tensor. For a batch norm, call eval() first.",
        )
