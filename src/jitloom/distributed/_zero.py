"""Sharded optimiser state (ZeRO, stage 1): each parameter is updated by one rank, its owner."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from jitloom._engine.tensor.base import TensorBase


def assign_owners(groups: Iterable[Sequence[TensorBase]], ranks: int) -> list[list[int]]:
    """Within each group, the largest parameter goes first, to the rank that has least so far.

    So a group that is added later changes no earlier choice.
    """
    loads, owners = [0] * ranks, []
    for params in groups:
        sizes, chosen = [math.prod(x._stored.type.shape) for x in params], [0] * len(params)
        for n in sorted(range(len(params)), key=sizes.__getitem__, reverse=True):
            chosen[n] = loads.index(min(loads))
            loads[chosen[n]] += sizes[n]
        owners.append(chosen)
    return owners
