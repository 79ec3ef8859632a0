"""The map from one array's coordinates to another's, shared by `reindex` and its adjoint."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from jitloom._engine.ir.algebra import (
    NEVER,
    bounds_mask,
    coordinates,
    indices,
    mask_of,
    substitute,
)
from jitloom._engine.ir.expr import Axis, Function, Index, Mask, as_index, atoms_in


@dataclass(frozen=True)
class IndexMap:
    """Takes each point of `space` to `index` in `target`, where `mask` holds.

    The mask includes whatever is needed to keep the index inside the target.
    """

    space: tuple[Index, ...]
    target: tuple[Index, ...]
    index: tuple[Index, ...]
    mask: Mask = ()

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.space, self.target, self.index, self.mask))

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        return indices(*self.space)

    @cached_property
    def is_identity(self) -> bool:
        return self.space == self.target and not self.mask and self.index == coordinates(self.axes)

    @cached_property
    def is_tangled(self) -> bool:
        """Whether it divides or clamps coordinates, so that composing it multiplies their size."""
        atoms = (atom for index in self.index for atom in atoms_in(index))
        return any(isinstance(atom, Function) and atom.axes for atom in atoms)

    def at(self, point: Sequence[Index]) -> tuple[tuple[Index, ...], Mask]:
        """The index and the mask at `point`."""
        values = dict(zip(self.axes, point, strict=True))
        index = tuple([substitute(i, values) for i in self.index])
        return index, mask_of([substitute(condition, values) for condition in self.mask])


def index_map(
    axes: Sequence[Axis],
    target: Sequence[Index],
    at: Iterable[Index],
    *,
    where: Iterable[Index] = (),
    in_bounds: bool = False,
) -> IndexMap:
    """The map from `axes`, in this order, to `at`. Each of `where` must be at least zero.

    `in_bounds` is the caller's promise that `at` stays inside `target` wherever `where` holds.
    """
    space = tuple([axis.extent for axis in axes])
    target = tuple(map(as_index, target))
    if 0 in space or 0 in target:
        return IndexMap(space, target, (0,) * len(target), NEVER)
    renamed = dict(zip(axes, coordinates(indices(*space)), strict=True))
    index = tuple([substitute(as_index(i), renamed) for i in at])
    conditions = [substitute(as_index(condition), renamed) for condition in where]
    if not in_bounds:
        conditions += bounds_mask(index, target)
    mask = mask_of(conditions)
    if mask == NEVER:
        return IndexMap(space, target, (0,) * len(target), NEVER)
    index = tuple([0 if extent == 1 else i for i, extent in zip(index, target, strict=True)])
    return IndexMap(space, target, index, mask)
