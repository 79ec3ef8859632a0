"""A running total by any associative function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jitloom import torch
from jitloom.torch.utils._pytree import tree_leaves, tree_map


def associative_scan(
    combine_fn: Callable[[Any, Any], Any],
    xs: Any,
    dim: int,
    reverse: bool = False,
    combine_mode: str = "pointwise",
) -> Any:
    """Each round doubles the reach of every total, so `combine_fn` gets whole runs of slices."""
    if combine_mode not in ("pointwise", "generic"):
        raise ValueError(f"combine_mode is 'pointwise' or 'generic', not {combine_mode!r}.")

    def turned(x: Any) -> Any:
        return x.flip(0) if reverse else x

    def part(run: slice) -> Any:
        return tree_map(lambda x: x[run], totals)

    totals, reach = tree_map(lambda x: turned(x.movedim(dim, 0)), xs), 1
    while reach < len(tree_leaves(totals)[0]):
        later = combine_fn(part(slice(-reach)), part(slice(reach, None)))
        totals = tree_map(lambda *both: torch.cat(both), part(slice(reach)), later)
        reach *= 2
    return tree_map(lambda x: turned(x).movedim(0, dim), totals)
