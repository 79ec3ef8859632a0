"""From what a user writes between brackets to a key that `indexing` can take as an attribute."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from jitloom._engine.runtime.sites import describe, user_site

WHOLE = "whole"
LOOKUP = "lookup"

Key: TypeAlias = tuple[Any, ...]
"""An entry for each axis: a position, `(start, count, step)`, `WHOLE`, or `LOOKUP`, which takes
the next index operand. None inserts an axis. Positions and starts count from the front."""


class MaskOf(NamedTuple):
    """Stands for a boolean array, which becomes an index operand for each of its axes."""

    shape: tuple[int, ...]


def index_error(message: str) -> IndexError:
    return IndexError(f"{message}, at {describe(user_site())}.")


def out_of_range(position: int, axis: int, extent: int) -> IndexError:
    return index_error(f"index {position} is out of range for axis {axis} of size {extent}")


def span(bounds: slice, extent: int) -> Any:
    """The entry for a slice."""
    if bounds.start is None and bounds.stop is None and bounds.step is None:
        return WHOLE
    start, stop, step = bounds.indices(extent)
    count = len(range(start, stop, step))
    return (start, count, step) if count else (max(start, 0), 0, 1)


def _axes_taken(items: Sequence[Any]) -> int:
    taken = 0
    for item in items:
        if item is not None and item is not ...:
            taken += len(item.shape) if type(item) is MaskOf else 1
    return taken


def _axes_skipped(items: Sequence[Any], rank: int) -> int:
    """How many axes the ellipsis among `items` stands for."""
    if len([item for item in items if item is ...]) > 1:
        raise index_error("a subscript can hold only one ellipsis")
    return max(rank - _axes_taken(items), 0)


def resolve(items: Sequence[Any], shape: Sequence[int]) -> Key:
    """The key for ints, slices, None, `...`, `LOOKUP` and `MaskOf`, in an array of `shape`."""
    key: list[Any] = []
    axis, rank = 0, len(shape)
    for item in items:
        if item is None:
            key.append(None)
        elif item is ...:
            skipped = _axes_skipped(items, rank)
            key += [WHOLE] * skipped
            axis += skipped
        elif axis >= rank:
            raise index_error(f"{_axes_taken(items)} indices are too many for shape {list(shape)}")
        elif type(item) is MaskOf:
            if item.shape != tuple(shape[axis : axis + len(item.shape)]):
                raise index_error(
                    f"a mask of shape {list(item.shape)} does not fit shape {list(shape)} "
                    f"from axis {axis}"
                )
            key += [LOOKUP] * len(item.shape)
            axis += len(item.shape)
        else:
            extent = shape[axis]
            if type(item) is slice:
                key.append(span(item, extent))
            elif item is LOOKUP:
                key.append(LOOKUP)
            elif -extent <= item < extent:
                key.append(operator.index(item) % extent)
            else:
                raise out_of_range(item, axis, extent)
            axis += 1
    return tuple(key) + (WHOLE,) * (rank - axis)
