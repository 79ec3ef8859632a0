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
    return (start, count, step) if count else (0, 0, 1)


def _axes_taken(item: Any) -> int:
    return len(item.shape) if type(item) is MaskOf else int(item is not None and item is not ...)


def resolve(items: Sequence[Any], shape: Sequence[int]) -> Key:
    """The key for ints, slices, None, `...`, `LOOKUP` and `MaskOf`, in an array of `shape`."""
    key: list[Any] = []
    axis, rank = 0, len(shape)
    for item in items:
        kind = type(item)
        if item is None:
            key.append(None)
        elif item is ...:
            if sum(each is ... for each in items) > 1:
                raise index_error("a subscript can hold only one ellipsis")
            skipped = max(rank - sum(map(_axes_taken, items)), 0)
            key += [WHOLE] * skipped
            axis += skipped
        elif axis >= rank:
            taken = sum(map(_axes_taken, items))
            raise index_error(f"{taken} indices are too many for shape {list(shape)}")
        elif kind is MaskOf:
            if item.shape != tuple(shape[axis : axis + len(item.shape)]):
                raise index_error(
                    f"a mask of shape {list(item.shape)} does not fit shape {list(shape)} "
                    f"from axis {axis}"
                )
            key += [LOOKUP] * len(item.shape)
            axis += len(item.shape)
        else:
            extent = shape[axis]
            if kind is slice:
                key.append(span(item, extent))
            elif item is LOOKUP:
                key.append(LOOKUP)
            elif -extent <= item < extent:
                key.append(operator.index(item) % extent)
            else:
                raise out_of_range(item, axis, extent)
            axis += 1
    return (*key, *[WHOLE] * (rank - axis))
