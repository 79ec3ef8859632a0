"""Matrix products and their relatives."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Sequence, Sized
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from jitloom._engine.errors import DTypeError, ShapeError
from jitloom._engine.ir.dtypes import INT8
from jitloom._engine.ops import products, reductions
from jitloom._engine.ops.products import parse_equation
from jitloom._engine.tensor.base import apply
from jitloom._engine.tensor.context import CONTEXT
from jitloom._engine.tensor.saved import saving
from jitloom.torch._ops.autocast import CUDA_PROMOTE, FP32, FUSED, LOWER, Cast, Policy, rounded_once
from jitloom.torch._ops.reductions import require_floats
from jitloom.torch._ops.registry import function, operation
from jitloom.torch._tensor.memory_formats import laid_out_by, laid_out_by_einsum
from jitloom.torch._tensor.recording import Number, ints, record, shape_of, tensors_in
from jitloom.torch._tensor.tensor import Tensor

_LETTERS = ascii_uppercase + ascii_lowercase


def _check_one_dtype(who: str, a: Tensor, b: Tensor) -> None:
    if a.dtype is not b.dtype and CONTEXT.autocast is None:
        raise DTypeError(f"{who} needs one dtype, but got {a.dtype} and {b.dtype}.")


@operation(autocast=FUSED)
def matmul(input: Tensor, other: Tensor) -> Tensor:
    if not isinstance(other, Tensor):
        raise TypeError(f"matmul takes Tensors, but got a {type(other).__name__}.")
    if input.dtype is not other.dtype:
        _check_one_dtype("matmul", input, other)
    result: Tensor = apply(Tensor, products.matmul, (input, other))
    return result


def _check_ranks(who: str, a: Tensor, b: Tensor, ranks: tuple[int, int]) -> None:
    first, second = map(shape_of, tensors_in(who, (a, b)))
    if (len(first), len(second)) != ranks or first[:-2] != second[:-2]:
        raise ShapeError(
            f"{who} takes {ranks[0]} and {ranks[1]} axes and does not broadcast, but got shapes "
            f"{list(first)} and {list(second)}."
        )


def _matmul_of_ranks(who: str, a: Tensor, b: Tensor, ranks: tuple[int, int]) -> Tensor:
    _check_ranks(who, a, b, ranks)
    return a.matmul(b)


@operation(autocast=FUSED)
def mm(input: Tensor, mat2: Tensor) -> Tensor:
    return _matmul_of_ranks("mm", input, mat2, (2, 2))


@function()
def _int_mm(input: Tensor, mat2: Tensor) -> Tensor:
    """The product of two int8 matrices, in int32."""
    _check_ranks("_int_mm", input, mat2, (2, 2))
    if any(each._stored.type.dtype is not INT8 for each in (input, mat2)):
        raise DTypeError(f"_int_mm takes int8, but got {input.dtype} and {mat2.dtype}.")
    return input.int().matmul(mat2.int())


@operation(autocast=FUSED)
def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    return _matmul_of_ranks("bmm", input, mat2, (3, 3))


@operation(autocast=Policy("off", "fused"))
def mv(input: Tensor, vec: Tensor) -> Tensor:
    return _matmul_of_ranks("mv", input, vec, (2, 1))


@operation(autocast=Policy("off", "promote"))
def dot(input: Tensor, tensor: Tensor) -> Tensor:
    return _matmul_of_ranks("dot", input, tensor, (1, 1))


@operation(autocast=Policy("off", "promote"))
def vdot(input: Tensor, other: Tensor) -> Tensor:
    return _matmul_of_ranks("vdot", input.conj(), other, (1, 1))


@operation("ger")
def outer(input: Tensor, vec2: Tensor) -> Tensor:
    if (input.ndim, vec2.ndim) != (1, 1):
        raise ShapeError(f"outer takes vectors, not {list(input.shape)} and {list(vec2.shape)}.")
    return input[:, None] * vec2


def _tensordot_cast(a: Tensor, b: Tensor, dims: Any = 2) -> Cast:
    """On the CPU, a product that leaves no axis is a dot product, which is not cast."""
    dims = dims.tolist() if isinstance(dims, Tensor) else dims
    summed = dims if isinstance(dims, int) else len(dims[0]) if isinstance(dims[0], Sized) else 1
    return "fused" if a.ndim + b.ndim > 2 * summed else "off"


@operation(autocast=Policy(lambda input, other: _tensordot_cast(input, other, 1), "promote"))
def inner(input: Tensor, other: Tensor) -> Tensor:
    if not (input.ndim and other.ndim):
        return input * other
    rows = other.reshape(other.shape[:-1].numel(), other.shape[-1])
    return input.matmul(rows.T).reshape(input.shape[:-1] + other.shape[:-1])


def add_matmul(
    addend: Tensor,
    a: Tensor,
    b: Tensor,
    beta: Number = 1,
    alpha: Number = 1,
    sums_batch: bool = False,
) -> Tensor:
    """A `beta` of 0 wins over a NaN in `addend`."""
    if any(x._parts for x in (addend, a, b)):
        product = (a @ b).sum(0) if sums_batch else a @ b
        kept = addend.expand(product.shape).masked_fill(a.new_tensor(beta == 0).bool(), 0)
        return kept * beta + product * alpha
    scales = [None if scale == 1 else scale for scale in (beta, alpha)]
    settings = {"ignores_addend": bool(beta == 0), "sums_batch": sums_batch}
    return record(products.addmm, addend, a, b, *scales, **settings)


def _factors(who: str, a: Tensor, b: Tensor, ranks: tuple[int, int]) -> tuple[Tensor, Tensor]:
    _check_ranks(who, a, b, ranks)
    _check_one_dtype(who, a, b)
    return a, b


@operation(in_place=True, autocast=LOWER, scales=("beta", "alpha"))
def addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    return add_matmul(input, *_factors("addmm", mat1, mat2, (2, 2)), beta, alpha)


@operation(in_place=True, autocast=Policy("off", "lower"))
def addmv(
    input: Tensor, mat: Tensor, vec: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    return add_matmul(input, *_factors("addmv", mat, vec, (2, 1)), beta, alpha)


@operation(in_place=True, autocast=Policy(cuda="lower"))
def addr(
    input: Tensor, vec1: Tensor, vec2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    _check_ranks("addr", vec1, vec2, (1, 1))
    return laid_out_by(add_matmul(input, vec1[:, None], vec2[None], beta, alpha), input)


@operation(in_place=True, autocast=LOWER)
def baddbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    return add_matmul(input, *_factors("baddbmm", batch1, batch2, (3, 3)), beta, alpha)


@operation(in_place=True, autocast=LOWER)
def addbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    return add_matmul(input, *_factors("addbmm", batch1, batch2, (3, 3)), beta, alpha, True)


def _from_sublists(*args: Any) -> list[Any]:
    """The equation and operands of `einsum(x, [0, 1], y, [1, 2], [0, 2])`."""

    def letters(axes: Any) -> str:
        return "".join("..." if axis is ... else _LETTERS[axis] for axis in axes)

    result = f"->{letters(args[-1])}" if len(args) % 2 else ""
    return [",".join(map(letters, args[1::2])) + result, *args[:-1:2]]


def _einsum_cast(equation: Any, *operands: Any) -> Cast:
    """On the CPU it is cast only if it sums over an axis that two operands have."""
    if not isinstance(equation, str):
        return "fused"
    given, _, result = equation.partition("->")
    shared = [label for label in given if sum([label in each for each in given.split(",")]) > 1]
    return "fused" if any(label.isalpha() and label not in result for label in shared) else "off"


@function(autocast=Policy(_einsum_cast, "fused"))
def einsum(equation: Any, *operands: Any) -> Tensor:
    if isinstance(equation, Tensor) and operands:
        return einsum(*_from_sublists(equation, *operands))
    if not isinstance(equation, str):
        raise TypeError(f"einsum takes its equation as a string, not a {type(equation).__name__}.")
    given = operands[0] if len(operands) == 1 and not isinstance(operands[0], Tensor) else operands
    tensors = tensors_in("einsum", given)
    if len(tensors) == 1 and (view := _einsum_view(equation, tensors[0])) is not None:
        return view
    if tensors and tensors[0].dtype._category < 2 and _sums_unshared_axis(equation, tensors):
        tensors = [x if x.is_floating_point() else x.long() for x in tensors]  # as `sum` would
    result = record(products.einsum, *tensors, equation=equation)
    return laid_out_by_einsum(result, equation, tensors)


def _sums_unshared_axis(equation: str, operands: Sequence[Tensor]) -> bool:
    """Whether an axis that only one operand has is summed."""
    inputs, output = parse_equation(equation, [tuple(x.shape) for x in operands])
    owners = Counter(label for labels in inputs for label in set(labels))
    return any(count == 1 and label not in output for label, count in owners.items())


def _einsum_view(equation: str, x: Tensor) -> Tensor | None:
    """Where nothing is summed, the result is a view: diagonals, and then a permutation."""
    (given,), output = parse_equation(equation, [tuple(x.shape)])
    labels, extents = list(given), dict(zip(given, x.shape, strict=False))
    if set(labels) != set(output) or tuple([extents[label] for label in labels]) != x.shape:
        return None
    for label in output:
        while labels.count(label) > 1:
            first, second = [n for n, each in enumerate(labels) if each == label][:2]
            x = x.diagonal(0, first, second)
            labels = [each for n, each in enumerate(labels) if n not in (first, second)] + [label]
    return x.permute([labels.index(label) for label in output])


@operation()
def kron(input: Tensor, other: Tensor) -> Tensor:
    return laid_out_by(record(products.kron, *tensors_in("kron", (input, other))), input, other)


@function(autocast=Policy(_tensordot_cast, "promote"))
def tensordot(a: Tensor, b: Tensor, dims: Any = 2) -> Tensor:
    dims = dims.tolist() if isinstance(dims, Tensor) else dims
    is_listed = isinstance(dims, list | tuple) and len(dims) == 2
    axes = tuple(ints("tensordot", each) for each in dims) if is_listed else operator.index(dims)
    return record(products.tensordot, *tensors_in("tensordot", (a, b)), axes=axes)


@operation(autocast=Policy("float32", "off"))
def trace(input: Tensor) -> Tensor:
    if input.ndim != 2:
        raise ShapeError(f"trace takes a matrix, but got shape {list(input.shape)}.")
    return input.diagonal().sum()


@operation(autocast=CUDA_PROMOTE)
def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        dim = input.shape.index(3) if 3 in input.shape else -1
    return record(products.cross, input, other, axis=dim)


@function(autocast=FP32)
def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "") -> Tensor:
    """From the differences themselves, which are never stored, whatever `compute_mode` allows."""
    if min(x1.ndim, x2.ndim) < 2 or x1.shape[-1] != x2.shape[-1]:
        raise ShapeError(f"cdist cannot take shapes {list(x1.shape)} and {list(x2.shape)}.")
    result = distances(x1.unsqueeze(-2), x2.unsqueeze(-3), p)
    return saving("cdist", result, x1, x2, result)


@rounded_once
def distances(a: Tensor, b: Tensor, p: float) -> Tensor:
    """Along the last axis. For an infinite `p`, each tie gets the whole gradient."""
    if p < 0:
        raise ShapeError(f"A distance needs a p of at least 0, but got {p}.")
    differences, (order, power) = require_floats("A distance", a - b), reductions.norm_order(p)
    return record(
        reductions.norm, differences, power, None, order=order, axes=(-1,), keepdims=False
    )
