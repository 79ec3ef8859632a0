"""Collectives on tensors. They are recorded like any op, and in a job of one they copy."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate
from operator import index
from typing import Any

from jitloom._engine.backends.world import WORLD
from jitloom._engine.ir.collective import Collective, Ranks
from jitloom._engine.ir.composite import Composite
from jitloom._engine.ir.dtypes import DType
from jitloom._engine.ops import collectives
from jitloom._engine.ops.shapes import identity, unsqueeze
from jitloom._engine.tensor.base import TensorBase, TensorT, apply

BUCKET_BYTES = 8 << 20
"""Large enough that latency does not count, and small enough that the last one ends soon."""
BUCKET_TENSORS = 256
"""A step of a plan takes a limited number of arguments."""


def recorded(
    kind: type[TensorT], op: Composite[..., Any], *operands: Any, **attributes: Any
) -> Any:
    return apply(kind, op, operands, tuple(attributes.items()))


def checked_rank(who: str, rank: int, name: str = "root") -> int:
    if not 0 <= index(rank) < WORLD.size:
        raise ValueError(f"{who} got {name}={rank}, but a job of {WORLD.size} has no rank {rank}.")
    return index(rank)


def exchange(kind: type[TensorT], arrays: Sequence[TensorBase], collective: Collective) -> TensorT:
    """The flat result for `arrays`, which have one dtype."""
    place = WORLD.place_in(collective.ranks)
    flat: TensorT = recorded(
        kind, collectives.exchange, *arrays, collective=collective, place=place
    )
    return flat


def unpack(
    kind: type[TensorT], flat: TensorT, arrays: Sequence[TensorBase], divisor: int = 1
) -> list[TensorT]:
    """Each tensor's part of what `exchange` gave."""
    offsets = accumulate([x._stored.type.size for x in arrays[:-1]], initial=0)
    return [
        recorded(kind, collectives.unpack, flat, x, offset=offset, divisor=divisor)
        for x, offset in zip(arrays, offsets, strict=True)
    ]


def reduce_or_broadcast(
    kind: type[TensorT], x: TensorBase, collective: Collective, *, mean: bool = False
) -> TensorT:
    """A reduction or a broadcast of one array."""
    if not WORLD.is_active:
        copy: TensorT = recorded(kind, identity, x)
        return copy
    divisor = WORLD.place_in(collective.ranks).size if mean else 1
    return unpack(kind, exchange(kind, [x], collective), [x], divisor)[0]


def reduce_scatter(
    kind: type[TensorT], x: TensorBase, like: TensorBase, collective: Collective, *, mean: bool
) -> TensorT:
    """This rank's share of the reduction of `x`, in the shape of `like`."""
    flat, (rank, size) = x, (0, 1)
    if WORLD.is_active:
        flat, (rank, size) = exchange(kind, [x], collective), WORLD.place_in(collective.ranks)
    place = {"offset": rank * like._stored.type.size, "divisor": size if mean else 1}
    share: TensorT = recorded(kind, collectives.unpack, flat, like, **place)
    return share


def all_gather(kind: type[TensorT], x: TensorBase, ranks: Ranks = ()) -> TensorT:
    """Every rank's `x`, along a new first axis."""
    if not WORLD.is_active:
        result: TensorT = recorded(kind, unsqueeze, x, axis=0)
    else:
        flat = exchange(kind, [x], Collective("all_gather", ranks=ranks))
        result = recorded(kind, collectives.stacked, flat, x, ranks=WORLD.place_in(ranks).size)
    return result


def buckets(arrays: Iterable[TensorT], full_at: int = BUCKET_BYTES) -> list[list[TensorT]]:
    """Runs of one dtype that are worth a collective, in the order of their last members.

    An array that fills an eighth of a bucket goes alone, which spares copying it.
    """
    full: list[list[TensorT]] = []
    filling: dict[DType, tuple[list[TensorT], int]] = {}
    for x in arrays:
        type = x._stored.type
        own = math.prod(type.shape) * type.dtype.itemsize
        if 8 * own >= full_at:
            full.append([x])
            continue
        members, nbytes = filling.pop(type.dtype, ([], 0))
        members.append(x)
        nbytes += own
        if nbytes >= full_at or len(members) == BUCKET_TENSORS:
            full.append(members)
        else:
            filling[type.dtype] = members, nbytes
    return full + [members for members, _ in filling.values()]


def broadcasts(
    kind: type[TensorT], arrays: Iterable[TensorT], root: int, subject: str, ranks: Ranks = ()
) -> list[tuple[TensorT, TensorT]]:
    """Each array, with what it holds at `root`."""
    collective = Collective("broadcast", root=root, subject=subject, ranks=ranks)
    pairs: list[tuple[TensorT, TensorT]] = []
    for bucket in buckets(arrays) if WORLD.is_active else ():
        pairs += zip(bucket, unpack(kind, exchange(kind, bucket, collective), bucket), strict=True)
    return pairs
