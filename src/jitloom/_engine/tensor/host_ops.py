"""Running a host op on tensors, with an autograd node for its gradient; and CTC, which is one."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, partial, reduce
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.backends.base import LOCK, HostKernel
from jitloom._engine.backends.memory import Memory
from jitloom._engine.bounded import BoundedCache
from jitloom._engine.errors import GradientError, JitloomError
from jitloom._engine.ir.dtypes import BOOL, FLOAT32, INT32, DType, promote
from jitloom._engine.ir.node import Shape
from jitloom._engine.ops import loss
from jitloom._engine.ops.host import HostOp
from jitloom._engine.ops.shapes import identity
from jitloom._engine.purity import intrinsic
from jitloom._engine.runtime.batched import TRANSFORMS
from jitloom._engine.runtime.value import (
    Value,
    computed,
    elements_of,
    from_numpy,
    host_array,
    is_on_host,
    to_numpy,
)
from jitloom._engine.tensor.base import TensorBase, TensorT, apply
from jitloom._engine.tensor.context import CONTEXT, PLACEMENT
from jitloom._engine.tensor.flushing import compute
from jitloom._engine.tensor.function import dense, tensor_for, with_backward
from jitloom._engine.tensor.tape import STOPPED
from jitloom._engine.tensor.vmap import map_each, map_stacked

Array: TypeAlias = TensorT | tuple[TensorT, TensorT]
"""A real array, or the real and the imaginary part of a complex one."""
MAX_UNTHREADED = 256
"""In elements. LAPACK starts no thread for so few."""


class MatrixError(JitloomError, np.linalg.LinAlgError):
    """A matrix is singular, is not positive definite, or could not be decomposed."""


@intrinsic
def run_host_op(
    kind: type[TensorT],
    op: HostOp,
    *operands: Array[TensorT],
    by_columns: bool = False,
    **settings: Any,
) -> list[Any]:
    """The results, as `Array`s in the float dtype of the operands.

    `by_columns` is the layout that the caller would like matrices in.
    """
    inputs = [part._tracked() for part in _parts(operands)]
    given = [isinstance(each, tuple) for each in operands]
    find = _mapped_results if TRANSFORMS else _results
    values, made = find(op, [value for value, _ in inputs], given, by_columns, settings)
    if kind._has_no_0d:
        values = [
            x if x.type.shape else apply(kind, identity, [kind._of(x, STOPPED)])._stored
            for x in values
        ]
    is_tracked = (CONTEXT.grad_enabled or CONTEXT.duals) and not all(n.stopped for _, n in inputs)
    if not is_tracked and inputs[0][0].type.dtype.is_float:
        return _grouped([kind._of(value, STOPPED) for value in values], made)
    call = _HostCall(kind, op, inputs, given, values, made, settings)
    return call.attached([tensor_for(kind, each) for each in inputs])


class _HostCall(NamedTuple):
    """What the gradient of a host op needs. It is in no reference cycle, so it is freed at once."""

    kind: Any
    op: HostOp
    inputs: list[Any]
    given: list[bool]
    values: list[Value]
    made: list[bool]
    settings: dict[str, Any]

    def attached(self, own: list[Any]) -> list[Any]:
        """The results as tensors, made anew for each backward pass."""
        plain = [self.kind._of(value, STOPPED) for value in self.values]
        results = with_backward(self.op.name, self.kind, own, plain, self.backward)
        return _grouped(results, self.made)

    def backward(self, seeds: list[Any]) -> list[Any]:
        kind, op, inputs, given, values, made, settings = self
        if op.gradient_rule is None:
            raise GradientError(f"The gradient of {op.name} cannot be differentiated again.")
        own = [tensor_for(kind, each) for each in inputs]
        needed = known = [*_grouped(own, given), *self.attached(own)]
        if op.solves_for_gradient:  # a complex gradient may lack a part
            type = values[0].type
            parts = [
                kind._from_numpy(np.zeros(type.shape), type.dtype) if x is None else x
                for x in seeds
            ]
            needed = known[: len(given)] + _grouped(parts, made)
        known += op.residuals(partial(run_host_op, kind), *needed, **settings)
        pairs = [x if isinstance(x, tuple) else (x, None) for x in (*_grouped(seeds, made), *known)]
        grads = apply(kind, op.gradient, _parts(pairs))
        return [g for n, count in enumerate(given) for g in grads[2 * n : 2 * n + 1 + count]]


def _mapped_results(
    op: HostOp, operands: list[Value], is_complex: list[bool], by_columns: bool, settings: Any
) -> tuple[list[Value], list[bool]]:
    """`_results` for each slice. The offset of a random `stream` may be batched too."""
    key, offset = settings.get("stream", (0, 0))
    offsets, made = [offset._stored] if isinstance(offset, TensorBase) else [], list[bool]()

    def results(values: list[Value]) -> list[Value]:
        own = settings | {"stream": (key, to_numpy(values.pop()).item())} if offsets else settings
        found, made[:] = _results(op, values, is_complex, by_columns, own)
        return found

    is_stacked = op.takes_stacks and all(len(x.type.shape) >= 2 for x in operands)
    return (map_stacked if is_stacked else map_each)(results, operands + offsets), made


def _results(
    op: HostOp, operands: list[Value], is_complex: list[bool], by_columns: bool, settings: Any
) -> tuple[list[Value], list[bool]]:
    """The parts of the results, and which results are complex."""
    dtypes = {value.type.dtype for value in operands}
    dtype = reduce(promote, dtypes)
    dtype = dtype if dtype.is_float else FLOAT32
    compute(operands)
    suits_kernel = op.kernel and dtypes == {dtype.working} and not any(is_complex)
    if suits_kernel and (values := _by_kernel(op, operands, by_columns, settings)):
        return values, [False] * len(values)
    precision = dtype.working.numpy if op.takes_float32 else np.float64
    arrays = [elements_of(value).astype(precision, copy=False) for value in operands]
    results = _computed(op, _grouped(arrays, is_complex), settings)
    with np.errstate(over="ignore"):
        values = [_value_of(np.asarray(x), dtype) for x in _parts(results)]
    return values, [isinstance(each, tuple) for each in results]


def _value_of(array: NDArray[Any], dtype: DType) -> Value:
    return from_numpy(array, dtype, PLACEMENT.device)


_KERNELS: BoundedCache[object, HostKernel | None] = BoundedCache(1024)


def _by_kernel(op: HostOp, operands: list[Value], by_columns: bool, settings: Any) -> list[Value]:
    """Empty if the device has no kernel for these operands."""
    device, layouts = PLACEMENT.device, tuple([(x.type, x.order) for x in operands])
    key = device, op.kernel, op.fixed, layouts, by_columns, *settings.items()
    try:
        kernel = _KERNELS[key]
    except KeyError:
        with LOCK:
            both = dict(op.fixed, **settings)
            kernel = _KERNELS.put(
                key, device.host_kernel(op.kernel or "", layouts, both, by_columns)
            )
    if kernel is None:
        return []
    pairs = zip(operands, kernel.orders, strict=True)
    if any(x.order != order or not is_on_host(x) for x, order in pairs):
        return _by_kernel(op, dense(operands, device), by_columns, settings)
    memories: list[Memory] = []
    with LOCK:
        kernel.run([x.memory for x in operands], memories.extend)
    values = [
        computed(memory, type, order, device)
        for memory, (type, order) in zip(memories, kernel.results, strict=False)
    ]
    is_left = device.read(memories[-1], BOOL, math.prod(kernel.batch)).reshape(kernel.batch)
    if np.count_nonzero(is_left):
        arrays = [host_array(x) for x in operands]
        chosen = [np.broadcast_to(x, kernel.batch + x.shape[-2:])[is_left] for x in arrays]
        results = _computed(op, [x.astype(np.float64) for x in chosen], settings, arrays[0].shape)
        with np.errstate(over="ignore"):
            for value, result in zip(values, results, strict=True):
                host_array(value)[is_left] = result
    return values


def _computed(op: HostOp, arrays: list[Any], settings: Any, shape: Shape = ()) -> list[Any]:
    """`shape` is the one to report, if not the first operand's."""
    try:
        is_large = any(x.size > MAX_UNTHREADED for x in _parts(arrays))
        with np.errstate(all="ignore"), _on_one_thread() if is_large else nullcontext():
            joined = [x[0] + 1j * x[1] if isinstance(x, tuple) else x for x in arrays]
            results = op.compute(*joined, **settings)
    except np.linalg.LinAlgError as error:
        shape = shape or _parts(arrays)[0].shape
        raise MatrixError(f"{op.name} of shape {list(shape)} failed: {error}.") from None
    listed = results if isinstance(results, tuple) else (results,)
    return [(x.real, x.imag) if np.iscomplexobj(x) else x for x in listed]


@contextmanager
def _on_one_thread() -> Iterator[None]:
    """LAPACK's sums, and so its last bits, depend on its number of threads."""
    with LOCK, _thread_pools().limit(limits=1, user_api="blas"):
        yield


@cache
def _thread_pools() -> Any:
    import threadpoolctl  # type: ignore[import-untyped]  # noqa: PLC0415 - few programs need it

    return threadpoolctl.ThreadpoolController()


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
