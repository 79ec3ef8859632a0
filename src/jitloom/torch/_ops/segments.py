"""Runs of consecutive rows, given by their lengths or by offsets such as a CSR matrix has."""

from __future__ import annotations

import math

from jitloom import torch
from jitloom._engine.errors import ShapeError
from jitloom._engine.ops.checks import check_choice
from jitloom.torch._tensor.tensor import Tensor

_IDENTITIES = {"sum": 0, "mean": 0, "prod": 1, "amax": -math.inf, "amin": math.inf}


def segment_reduce(
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: float | None = None,
) -> Tensor:
    """Reduce each run along the first axis from `initial`. The runs are always checked."""
    op = {"max": "amax", "min": "amin"}.get(reduce, reduce)
    check_choice("segment_reduce", "reduce", op, tuple(_IDENTITIES))
    runs = offsets if lengths is None else lengths
    if runs is None or runs.ndim != 1 or axis not in (0, -data.ndim):
        raise ShapeError("segment_reduce takes one row of lengths or offsets, for axis 0.")
    if lengths is None:
        data, lengths = data[int(runs[0]) : int(runs[-1])], runs.diff()
    owners = torch.repeat_interleave(lengths.long())
    if len(owners) != len(data):
        raise ShapeError(f"segment_reduce got runs of {len(owners)} rows in all for {len(data)}.")
    column = -1, *[1] * (data.ndim - 1)
    start = data.new_full(
        (len(lengths), *data.shape[1:]), _IDENTITIES[op] if initial is None else initial
    )
    index = owners.view(column).expand(data.shape)
    result = start.scatter_reduce(0, index, data, "sum" if op == "mean" else op)
    if op != "mean":
        return result
    return result / (lengths if initial is None else lengths.clamp(min=1)).view(column)


_segment_reduce = segment_reduce


def _convert_indices_from_coo_to_csr(
    input: Tensor, size: int, *, out_int32: bool = False
) -> Tensor:
    """Where each of `size` rows starts in the sorted row numbers, and where the last ends."""
    rows = torch.arange(size + 1, dtype=input.dtype, device=input.device)
    return torch.searchsorted(input, rows, out_int32=out_int32)
