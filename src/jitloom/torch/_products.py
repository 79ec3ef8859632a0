"""Matrix products and their relatives."""

from __future__ import annotations

from collections.abc import Callable
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from jitloom._engine.errors import DTypeError, ShapeError
from jitloom._engine.handles.handle import apply
from jitloom._engine.handles.mode import CONTEXT
from jitloom._engine.maths import products, vectors
from jitloom.torch._publishing import function, named, operation
from jitloom.torch._recording import Number, record, shape_of, tensors_in
from jitloom.torch._tensor import Tensor

_LETTERS = ascii_uppercase + ascii_lowercase


@operation()
def matmul(input: Tensor, other: Tensor) -> Tensor:
    if not isinstance(other, Tensor):
        raise TypeError(f"matmul takes Tensors, but got a {type(other).__name__}.")
    if input.dtype is not other.dtype and CONTEXT.autocast is None:
        raise DTypeError(f"matmul needs one dtype, but got {input.dtype} and {other.dtype}.")
    result: Tensor = apply(Tensor, products.matmul, (input, other))
    return result


def _ranked(who: str, a: Tensor, b: Tensor, ranks: tuple[int, int]) -> Tensor:
    first, second = map(shape_of, tensors_in(who, (a, b)))
    if (len(first), len(second)) != ranks or first[:-2] != second[:-2]:
        raise ShapeError(
            f"{who} takes {ranks[0]} and {ranks[1]} axes and does not broadcast, but got shapes "
            f"{list(first)} and {list(second)}."
        )
    product: Tensor = a.matmul(b)
    return product


@operation()
def mm(input: Tensor, mat2: Tensor) -> Tensor:
    return _ranked("mm", input, mat2, (2, 2))


@operation()
def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    return _ranked("bmm", input, mat2, (3, 3))


@operation()
def mv(input: Tensor, vec: Tensor) -> Tensor:
    return _ranked("mv", input, vec, (2, 1))


@operation()
def dot(input: Tensor, tensor: Tensor) -> Tensor:
    return _ranked("dot", input, tensor, (1, 1))


@operation()
def vdot(input: Tensor, other: Tensor) -> Tensor:
    return _ranked("vdot", input.conj(), other, (1, 1))


@operation("ger")
def outer(input: Tensor, vec2: Tensor) -> Tensor:
    if (input.ndim, vec2.ndim) != (1, 1):
        raise ShapeError(f"outer takes vectors, not {list(input.shape)} and {list(vec2.shape)}.")
    return input[:, None] * vec2


@operation()
def inner(input: Tensor, other: Tensor) -> Any:
    if not (input.ndim and other.ndim):
        return input * other
    rows = other.reshape(other.shape[:-1].numel(), other.shape[-1])
    return input.matmul(rows.T).reshape(input.shape[:-1] + other.shape[:-1])


def _adding(name: str, multiply: Callable[..., Tensor], *keywords: str) -> None:
    def add_product(
        input: Tensor, *factors: Tensor, beta: Number = 1, alpha: Number = 1, **others: Tensor
    ) -> Any:
        if unknown := [key for key in others if key not in keywords[len(factors) :]]:
            raise TypeError(f"{name} got the unexpected keyword {unknown[0]!r}.")
        product = multiply(*factors, *[others[key] for key in keywords if key in others])
        scaled = product if alpha == 1 else product * alpha
        addend = input.expand(product.shape)
        if beta == 0:  # it wins over a NaN, and leaves a gradient of zeros
            return scaled.where(scaled.new_ones(()).bool(), addend.to(scaled.dtype))
        return scaled.add(addend, alpha=beta)

    operation(in_place=True)(named(name, add_product))


_adding("addmm", mm, "mat1", "mat2")
_adding("addmv", mv, "mat", "vec")
_adding("addr", outer, "vec1", "vec2")
_adding("baddbmm", bmm, "batch1", "batch2")
_adding("addbmm", lambda a, b: bmm(a, b).sum(0), "batch1", "batch2")


def _spelled_out(*args: Any) -> list[Any]:
    """The equation and operands of `einsum(x, [0, 1], y, [1, 2], [0, 2])`."""

    def letters(axes: Any) -> str:
        return "".join("..." if axis is ... else _LETTERS[axis] for axis in axes)

    result = f"->{letters(args[-1])}" if len(args) % 2 else ""
    return [",".join(map(letters, args[1::2])) + result, *args[:-1:2]]


@function()
def einsum(equation: Any, *operands: Any) -> Tensor:
    if isinstance(equation, Tensor) and operands:
        return einsum(*_spelled_out(equation, *operands))
    if not isinstance(equation, str):
        raise TypeError(f"einsum takes its equation as a string, not a {type(equation).__name__}.")
    given = operands[0] if len(operands) == 1 and not isinstance(operands[0], Tensor) else operands
    return record(products.einsum, *tensors_in("einsum", given), equation=equation)


@operation()
def trace(input: Tensor) -> Any:
    if input.ndim != 2:
        raise ShapeError(f"trace takes a matrix, but got shape {list(input.shape)}.")
    return input.diagonal().sum()


@operation()
def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        dim = input.shape.index(3) if 3 in input.shape else -1
    return record(vectors.cross, input, other, axis=dim)


@function()
def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "") -> Any:
    """From the differences themselves, which are never stored, whatever `compute_mode` allows."""
    if min(x1.ndim, x2.ndim) < 2 or x1.shape[-1] != x2.shape[-1] or p < 0:
        raise ShapeError(f"cdist cannot take {list(x1.shape)}, {list(x2.shape)} and p={p}.")
    return (x1.unsqueeze(-2) - x2.unsqueeze(-3)).norm(p, -1)
