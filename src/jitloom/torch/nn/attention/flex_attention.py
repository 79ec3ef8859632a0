"""Attention whose scores and mask are functions that the user writes.

They are called once, on broadcast grids of positions, and fuse like any other element-wise code.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

from jitloom import torch
from jitloom.torch._absent import absent, name_only
from jitloom.torch._tensor import Tensor

__all__ = [
    "AuxRequest", "BlockMask", "and_masks", "create_block_mask", "create_mask", "flex_attention",
    "or_masks",
]  # fmt: skip

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
AuxRequest = name_only("nn.attention.flex_attention.AuxRequest")
_DEFAULT_SPARSE_BLOCK_SIZE = 128


def _grids(*extents: int) -> list[Any]:
    return [torch.arange(n).view(-1, *[1] * (3 - axis)) for axis, n in enumerate(extents)]


@dataclass
class BlockMask:
    """No block is skipped: the mask applies to every score."""

    mask_mod: MaskMod
    shape: tuple[int, int, int, int]


def create_block_mask(
    mask_mod: MaskMod, B: int | None, H: int | None, Q_LEN: int, KV_LEN: int,  # noqa: N803
    device: Any = None, BLOCK_SIZE: Any = None, _compile: bool = False,  # noqa: N803
) -> BlockMask:  # fmt: skip
    return BlockMask(mask_mod, (B or 1, H or 1, Q_LEN, KV_LEN))


def create_mask(mod_fn: MaskMod, *extents: Any, **options: Any) -> Any:
    """The booleans that `create_block_mask` stands for."""
    shape = create_block_mask(mod_fn, *extents, **options).shape
    return mod_fn(*_grids(*shape)).expand(shape)


def and_masks(*mask_mods: MaskMod) -> MaskMod:
    return lambda *places: reduce(torch.logical_and, [each(*places) for each in mask_mods])


def or_masks(*mask_mods: MaskMod) -> MaskMod:
    return lambda *places: reduce(torch.logical_or, [each(*places) for each in mask_mods])


def flex_attention(
    query: Tensor, key: Tensor, value: Tensor, score_mod: Callable[..., Tensor] | None = None,
    block_mask: BlockMask | None = None, scale: float | None = None, enable_gqa: bool = False,
) -> Any:  # fmt: skip
    """Of [batch, heads, length, width]. Both functions get the batch, head, query and key."""
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(1) // x.size(1), 1) for x in (key, value))
    scores = query @ key.mT * (query.size(-1) ** -0.5 if scale is None else scale)
    grids = _grids(*scores.shape)
    if score_mod is not None:
        scores = score_mod(scores, *grids)
    if block_mask is not None:
        scores = scores.masked_fill(~block_mask.mask_mod(*grids), -math.inf)
    sees_nothing = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(sees_nothing, 0).softmax(-1).masked_fill(sees_nothing, 0) @ value


__getattr__ = absent(__name__)
