"""The CTC loss of a handle, for both front ends."""

from __future__ import annotations

from typing import Any

import numpy as np

from jitloom._engine.ir.dtypes import INT32
from jitloom._engine.ops import ctc
from jitloom._engine.tensor.handle import TensorBase, TensorT, apply
from jitloom._engine.tensor.routines import run_routine


def ctc_loss(
    kind: type[TensorT],
    log_probs: TensorT,
    targets: Any,
    input_lengths: Any,
    target_lengths: Any,
    *,
    blank: int,
    reduction: str,
    zero_infinity: bool,
    per_label: bool,
) -> TensorT:
    """With `per_label`, a "mean" first divides each loss by the length of its target."""
    labels, steps, counts = (
        x._read() if isinstance(x, TensorBase) else np.asarray(x)
        for x in (targets, input_lengths, target_lengths)
    )
    scores = log_probs._stored.type
    lattice = ctc.lattice(scores.shape, labels, steps, counts, blank)
    emitted = apply(kind, ctc.emissions, [log_probs, kind._from_numpy(lattice.classes, INT32)])
    losses, _ = run_routine(kind, ctc.LOSSES, emitted, lattice=lattice)
    is_divided = per_label and reduction == "mean"
    divisors = kind._from_numpy(np.maximum(counts, 1), INT32) if is_divided else None
    how = ("reduction", reduction), ("zero_infinity", bool(zero_infinity)), ("dtype", scores.dtype)
    result: TensorT = apply(kind, ctc.total, [losses, divisors], how)
    return result
