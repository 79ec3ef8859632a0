"""Attention whose scores and mask are functions that the user writes.

They are called once, on broadcast grids of positions, and fuse like any other element-wise code.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from jitloom import torch
from jitloom._engine.errors import ShapeError
from jitloom._engine.ops.attention import safe_softmax, scale_for
from jitloom.torch._compat.absent import publish_module
from jitloom.torch._tensor.recording import record
from jitloom.torch._tensor.tensor import Tensor

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
_DEFAULT_SPARSE_BLOCK_SIZE = 128


def _grids(*extents: int) -> list[Any]:
    return [torch.arange(n).view(-1, *[1] * (3 - axis)) for axis, n in enumerate(extents)]


@dataclass
class BlockMask:
    """No block is skipped: the mask applies to every score."""

    mask_mod: MaskMod
    shape: tuple[int, int, int, int]


def create_block_mask(
    mask_mod: MaskMod,
    B: int | None,  # noqa: N803
    H: int | None,  # noqa: N803
    Q_LEN: int,  # noqa: N803
    KV_LEN: int,  # noqa: N803
    device: Any = None,
    BLOCK_SIZE: Any = None,  # noqa: N803
    _compile: bool = False,
) -> BlockMask:
    return BlockMask(mask_mod, (B or 1, H or 1, Q_LEN, KV_LEN))


def create_mask(
    mod_fn: Callable[..., Tensor],
    B: int | None,  # noqa: N803
    H: int | None,  # noqa: N803
    Q_LEN: int,  # noqa: N803
    KV_LEN: int,  # noqa: N803
    device: Any = None,
) -> Tensor:
    """True where a mask function lets a key be seen, or a score function leaves it above -inf."""
    shape = B or 1, H or 1, Q_LEN, KV_LEN
    required = [p for p in inspect.signature(mod_fn).parameters.values() if p.default is p.empty]
    if len(required) == 5:
        return ~mod_fn(torch.zeros(shape), *_grids(*shape)).isneginf().to(device=device)
    return mod_fn(*_grids(*shape)).expand(shape).to(device=device)


def and_masks(*mask_mods: MaskMod) -> MaskMod:
    return _combined(torch.logical_and, mask_mods, start=True)


def or_masks(*mask_mods: MaskMod) -> MaskMod:
    return _combined(torch.logical_or, mask_mods, start=False)


def _combined(join: Callable[..., Tensor], mask_mods: Sequence[MaskMod], start: bool) -> MaskMod:
    def combined(*places: Tensor) -> Tensor:
        return reduce(join, [each(*places) for each in mask_mods], torch.full((), start))

    return combined


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Of [batch, heads, length, width]. Both functions get the batch, head, query and key."""
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(1) // x.size(1), 1) for x in (key, value))
    scores = query @ key.mT * scale_for(query.size(-1), scale)
    grids = _grids(*scores.shape)
    if score_mod is not None:
        scores = score_mod(scores, *grids)
    if block_mask is not None:
        if block_mask.shape[2:] != tuple(scores.shape[2:]):
            raise ShapeError(
                f"The block mask was made for {list(block_mask.shape[2:])} queries and keys, "
                f"but there are {list(scores.shape[2:])}."
            )
        scores = scores.masked_fill(~block_mask.mask_mod(*grids), -math.inf)
    return record(safe_softmax, scores) @ value


publish_module(globals())
