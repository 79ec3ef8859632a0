"""An inclusive scan by any associative function."""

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
    """Hillis-Steele: each round doubles the offset, and `combine_fn` gets all slices at once."""
    if combine_mode not in ("pointwise", "generic"):
        raise ValueError(f"combine_mode is 'pointwise' or 'generic', not {combine_mode!r}.")

    def flipped(x: Any) -> Any:
        return x.flip(0) if reverse else x

    def part(run: slice) -> Any:
        return tree_map(lambda x: x[run], totals)

    totals, offset = tree_map(lambda x: flipped(x.movedim(dim, 0)), xs), 1
    while offset < len(tree_leaves(totals)[0]):
        later = combine_fn(part(slice(-offset)), part(slice(offset, None)))
        totals = tree_map(lambda *both: torch.cat(both), part(slice(offset)), later)
        offset *= 2
    return tree_map(lambda x: flipped(x).movedim(0, dim), totals)
