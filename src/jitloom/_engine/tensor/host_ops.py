"""Running a host op on tensors, with an autograd node for its gradient; and CTC, which is one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial, reduce
from typing import Any, TypeAlias

import numpy as np

from jitloom._engine.errors import GradientError, JitloomError
from jitloom._engine.ir.dtypes import FLOAT32, INT32, promote
from jitloom._engine.ops import loss
from jitloom._engine.ops.host import HostOp
from jitloom._engine.purity import intrinsic
from jitloom._engine.runtime.value import to_numpy
from jitloom._engine.tensor.base import TensorBase, TensorT, apply
from jitloom._engine.tensor.flushing import compute
from jitloom._engine.tensor.function import tensor_for, with_backward
from jitloom._engine.tensor.tape import STOPPED

Array: TypeAlias = TensorT | tuple[TensorT, TensorT]
"""A real array, or the real and the imaginary part of a complex one."""


class MatrixError(JitloomError, np.linalg.LinAlgError):
    """A matrix is singular, is not positive definite, or could not be decomposed."""


@intrinsic
def run_host_op(
    kind: type[TensorT], op: HostOp, *operands: Array[TensorT], **settings: Any
) -> list[Any]:
    """The results, as `Array`s in the float dtype of the operands."""
    inputs = [part._tracked() for part in _parts(operands)]
    dtype = reduce(promote, [value.type.dtype for value, _ in inputs])
    dtype = dtype if dtype.is_float else FLOAT32
    compute([value for value, _ in inputs])
    given = [isinstance(each, tuple) for each in operands]
    arrays = _grouped([to_numpy(value).astype(np.float64) for value, _ in inputs], given)
    results = _computed(op, arrays, settings)
    made = [isinstance(each, tuple) for each in results]
    with np.errstate(over="ignore"):
        outputs = [np.array(x, dtype.numpy, ndmin=kind._has_no_0d) for x in _parts(results)]
    values = [kind._from_numpy(array, dtype)._stored for array in outputs]

    def attached(own: list[TensorT]) -> list[Any]:
        """Made anew for each backward pass, since kept tensors would be a reference cycle."""
        plain = [kind._of(value, STOPPED) for value in values]
        return _grouped(with_backward(op.name, kind, own, plain, backward), made)

    def backward(seeds: list[TensorT | None]) -> list[TensorT | None]:
        if op.gradient_rule is None:
            raise GradientError(f"The gradient of {op.name} cannot be differentiated again.")
        own = [tensor_for(kind, each) for each in inputs]
        known = [*_grouped(own, given), *attached(own)]
        known += op.residuals(partial(run_host_op, kind), *known, **settings)
        pairs = [x if isinstance(x, tuple) else (x, None) for x in (*_grouped(seeds, made), *known)]
        grads = apply(kind, op.gradient, _parts(pairs))
        return [g for n, count in enumerate(given) for g in grads[2 * n : 2 * n + 1 + count]]

    return attached([tensor_for(kind, each) for each in inputs])


def _computed(op: HostOp, arrays: list[Any], settings: dict[str, Any]) -> list[Any]:
    try:
        with np.errstate(all="ignore"):
            joined = [x[0] + 1j * x[1] if isinstance(x, tuple) else x for x in arrays]
            results = op.compute(*joined, **settings)
    except np.linalg.LinAlgError as error:
        shape = list(_parts(arrays)[0].shape)
        raise MatrixError(f"{op.name} of shape {shape} failed: {error}.") from None
    listed = results if isinstance(results, tuple) else (results,)
    return [(x.real, x.imag) if np.iscomplexobj(x) else x for x in listed]


def _parts(arrays: Iterable[Any]) -> list[Any]:
    return [part for each in arrays for part in (each if isinstance(each, tuple) else (each,))]


def _grouped(parts: Sequence[Any], is_complex: Sequence[bool]) -> list[Any]:
    """The inverse of `_parts`."""
    rest = iter(parts)
    return [(next(rest), next(rest)) if flag else next(rest) for flag in is_complex]


@intrinsic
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
    lattice = loss.ctc_lattice(scores.shape, labels, steps, counts, blank)
    emitted = apply(kind, loss.ctc_emissions, [log_probs, kind._from_numpy(lattice.classes, INT32)])
    losses, _ = run_host_op(kind, loss.CTC_LOSS, emitted, lattice=lattice)
    is_divided = per_label and reduction == "mean"
    divisors = kind._from_numpy(np.maximum(counts, 1), INT32) if is_divided else None
    how = ("reduction", reduction), ("zero_infinity", bool(zero_infinity)), ("dtype", scores.dtype)
    result: TensorT = apply(kind, loss.ctc_reduce, [losses, divisors], how)
    return result
