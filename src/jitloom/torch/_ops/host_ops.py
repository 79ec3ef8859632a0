"""Running the engine's host ops, such as LAPACK's, on real or complex tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from jitloom._engine.errors import DTypeError
from jitloom._engine.ops.host import HostOp
from jitloom._engine.ops.linalg import LOG_DETERMINANT
from jitloom._engine.tensor.host_ops import run_host_op
from jitloom._engine.tensor.saved import saving
from jitloom.torch._ops.creation import from_array
from jitloom.torch._tensor.recording import tensors_in
from jitloom.torch._tensor.tensor import Tensor


def call_host_op(op: HostOp, *operands: Tensor, **settings: Any) -> list[Tensor]:
    for x in tensors_in(op.name, operands):
        if not x._stored.type.dtype.is_float:
            raise DTypeError(f"{op.name} takes floats or complex numbers, not {x.dtype}.")
    if any(x.is_meta for x in operands):
        return _on_meta(op, operands, settings)
    results = run_host_op(
        Tensor, op, *[x._parts or x for x in operands], by_columns=True, **settings
    )
    tensors = [Tensor._from_parts(*x) if isinstance(x, tuple) else x for x in results]
    saved = tensors[:1] if op is LOG_DETERMINANT else tensors  # of which only the sign
    return [saving(op.name, x, *saved) for x in tensors]


def _on_meta(op: HostOp, operands: Sequence[Tensor], settings: dict[str, Any]) -> list[Any]:
    """The results' extents are among the operands', so a run on tiny unit matrices shows which."""
    extents = sorted({0, 1, *[extent for x in operands for extent in x.shape]})
    samples = []
    for x in operands:
        shape = [extents.index(extent) for extent in x.shape]
        array = np.broadcast_to(np.eye(shape[-2], shape[-1]) if x.ndim > 1 else 1.0, shape)
        samples.append(from_array(array, x.dtype))
    anchor: Any = sum([x.real.sum() for x in operands])  # gives the results a grad_fn
    return [
        anchor.expand([extents[n] for n in result.shape]).to(result.dtype, copy=True)
        for result in call_host_op(op, *samples, **settings)
    ]
