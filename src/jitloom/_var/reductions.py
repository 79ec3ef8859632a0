"""Reductions over axes."""

from __future__ import annotations

import math
from numbers import Real
from typing import TYPE_CHECKING, Any

from jitloom._engine.ir.composite import Composite
from jitloom._engine.ir.dtypes import BOOL, INT32, INT64, DType
from jitloom._engine.ops import activations, reductions
from jitloom._var.dtypes import index_dtype
from jitloom._var.recording import Dims, VarLike, as_var, ints, record, record_all

if TYPE_CHECKING:
    from jitloom._var.tensor import Var


_OPS = {
    **dict.fromkeys(("add", "sum"), "add"),
    **dict.fromkeys(("multiply", "mul", "prod", "product"), "mul"),
    **dict.fromkeys(("maximum", "max"), "maximum"),
    **dict.fromkeys(("minimum", "min"), "minimum"),
    **{f"{kind}_{op}": op for kind in ("logical", "bitwise") for op in ("and", "or", "xor")},
}


def reduction_named(who: str, op: str) -> str:
    if op not in _OPS:
        raise ValueError(f"{who} cannot reduce by {op!r}; use one of {', '.join(_OPS)}.")
    return _OPS[op]


def chosen_axes(who: str, dim: Dims, dims: Dims = None) -> tuple[int, ...] | None:
    """None, for all axes, if none is named."""
    if dim is not None and dims is not None:
        raise TypeError(f"{who} takes dim or dims, but not both.")
    given = dims if dim is None else dim
    return None if given is None else ints(who, given) or None


def total_dtype(x: Var) -> DType | None:
    """That of a sum or a product, if the elements' own is too narrow."""
    dtype = x._stored.type.dtype
    if dtype is BOOL:
        return INT32
    return INT64 if dtype.itemsize < INT32.itemsize and not dtype.is_float else None


def reduce(
    x: VarLike,
    op: str,
    dim: Dims = None,
    keepdims: bool = False,
    *,
    dims: Dims = None,
    keepdim: bool = False,
) -> Var:
    """Reduce by the op of that name. Booleans are counted as int32, unless the op is logical.

    Sums and products of 8-bit and 16-bit integers are int64.
    """
    x, axes, keep = as_var(x), chosen_axes(op, dim, dims), bool(keepdims or keepdim)
    if op == "mean":
        return record(reductions.mean, x, axes=axes, keepdims=keep)
    name, dtype = reduction_named("reduce", op), None
    if op.startswith("logical"):
        dtype = BOOL
    elif name in ("add", "mul") or x._stored.type.dtype is BOOL:
        dtype = total_dtype(x)
    return record(reductions.reduce, x, op=name, axes=axes, keepdims=keep, dtype=dtype)


# Spelt out, so that editors can show their signatures.
def sum(
    x: VarLike,
    dim: Dims = None,
    keepdims: bool = False,
    *,
    dims: Dims = None,
    keepdim: bool = False,
) -> Var:
    """The sum over `dim`, or over all axes."""
    return reduce(x, "add", dim, keepdims, dims=dims, keepdim=keepdim)


def mean(
    x: VarLike,
    dim: Dims = None,
    keepdims: bool = False,
    *,
    dims: Dims = None,
    keepdim: bool = False,
) -> Var:
    """The mean over `dim`, or over all axes."""
    return reduce(x, "mean", dim, keepdims, dims=dims, keepdim=keepdim)


def prod(
    x: VarLike,
    dim: Dims = None,
    keepdims: bool = False,
    *,
    dims: Dims = None,
    keepdim: bool = False,
) -> Var:
    """The product over `dim`, or over all axes."""
    return reduce(x, "multiply", dim, keepdims, dims=dims, keepdim=keepdim)


def max(
    x: VarLike,
    dim: Dims = None,
    keepdims: bool = False,
    *,
    dims: Dims = None,
    keepdim: bool = False,
) -> Var:
    """The greatest values. Each tied element gets the whole gradient."""
    return reduce(x, "maximum", dim, keepdims, dims=dims, keepdim=keepdim)


def min(
    x: VarLike,
    dim: Dims = None,
    keepdims: bool = False,
    *,
    dims: Dims = None,
    keepdim: bool = False,
) -> Var:
    """The least values. Each tied element gets the whole gradient."""
    return reduce(x, "minimum", dim, keepdims, dims=dims, keepdim=keepdim)


def all(
    x: VarLike,
    dim: Dims = None,
    keepdims: bool = False,
    *,
    dims: Dims = None,
    keepdim: bool = False,
) -> Var:
    """Whether no element is zero, over `dim` or all axes."""
    return reduce(x, "logical_and", dim, keepdims, dims=dims, keepdim=keepdim)


def any(
    x: VarLike,
    dim: Dims = None,
    keepdims: bool = False,
    *,
    dims: Dims = None,
    keepdim: bool = False,
) -> Var:
    """Whether some element is not zero, over `dim` or all axes."""
    return reduce(x, "logical_or", dim, keepdims, dims=dims, keepdim=keepdim)


def reduce_logical_xor(
    x: VarLike,
    dim: Dims = None,
    keepdims: bool = False,
    *,
    dims: Dims = None,
    keepdim: bool = False,
) -> Var:
    """Whether an odd number of elements is not zero."""
    return reduce(x, "logical_xor", dim, keepdims, dims=dims, keepdim=keepdim)


def reduce_bitwise_and(
    x: VarLike,
    dim: Dims = None,
    keepdims: bool = False,
    *,
    dims: Dims = None,
    keepdim: bool = False,
) -> Var:
    """The bits that are set in every element."""
    return reduce(x, "bitwise_and", dim, keepdims, dims=dims, keepdim=keepdim)


def reduce_bitwise_or(
    x: VarLike,
    dim: Dims = None,
    keepdims: bool = False,
    *,
    dims: Dims = None,
    keepdim: bool = False,
) -> Var:
    """The bits that are set in some element."""
    return reduce(x, "bitwise_or", dim, keepdims, dims=dims, keepdim=keepdim)


def reduce_bitwise_xor(
    x: VarLike,
    dim: Dims = None,
    keepdims: bool = False,
    *,
    dims: Dims = None,
    keepdim: bool = False,
) -> Var:
    """The bits that are set in an odd number of elements."""
    return reduce(x, "bitwise_xor", dim, keepdims, dims=dims, keepdim=keepdim)


product = reduce_multiply = prod
reduce_add, reduce_maximum, reduce_minimum = sum, max, min
all_ = reduce_logical_and = all
any_ = reduce_logical_or = any


def var(
    x: VarLike,
    dim: Dims = None,
    dims: Dims = None,
    unbiased: bool = False,
    keepdims: bool = False,
    *,
    keepdim: bool = False,
) -> Var:
    """The variance, biased by default."""
    axes, keep = chosen_axes("var", dim, dims), bool(keepdims or keepdim)
    return record(
        reductions.variance, as_var(x), axes=axes, keepdims=keep, correction=int(unbiased)
    )


def std(x: VarLike, dim: Dims = None, keepdim: bool = False, *, keepdims: bool = False) -> Var:
    """The unbiased standard deviation."""
    axes, keep = chosen_axes("std", dim), bool(keepdims or keepdim)
    return record(reductions.standard_deviation, as_var(x), axes=axes, keepdims=keep, correction=1)


def position_dtype(who: str, x: Var, *dims: int) -> DType:
    """int32, if that holds every position over `dims`, or over all axes if there are none."""
    shape = x._stored.type.shape
    extents = [shape[dim] for dim in dims if -len(shape) <= dim < len(shape)] if dims else shape
    return index_dtype(who, "int32", math.prod(extents))


def arg_reduce(x: VarLike, op: str, dim: int, keepdims: bool = False) -> tuple[Var, Var]:
    """The first position of the "max" or "min" along `dim`, and then its value."""
    name = reduction_named("arg_reduce", op)
    if name not in ("maximum", "minimum"):
        raise ValueError(f"arg_reduce takes 'max' or 'min', but got {op!r}.")
    x, axes, keep = as_var(x), ints(f"arg{op}", dim), bool(keepdims)
    dtype = position_dtype(f"arg{op}", x, *axes)
    values, positions = record_all(
        reductions.arg_reduce, x, op=name, axes=axes, keepdims=keep, dtype=dtype
    )
    return positions, values


def argmax(
    x: VarLike, dim: int, keepdims: bool = False, *, keepdim: bool = False
) -> tuple[Var, Var]:
    """The positions of the greatest values along `dim`, and then those values."""
    return arg_reduce(x, "max", dim, keepdims or keepdim)


def argmin(
    x: VarLike, dim: int, keepdims: bool = False, *, keepdim: bool = False
) -> tuple[Var, Var]:
    """The positions of the least values along `dim`, and then those values."""
    return arg_reduce(x, "min", dim, keepdims or keepdim)


def all_equal(a: VarLike, b: VarLike) -> bool:
    """Whether all elements are equal, after broadcasting."""
    return bool(all(as_var(a) == b))


def _norm(
    op: Composite[..., Any], x: VarLike, p: float, dim: Dims, eps: float, **attributes: Any
) -> Var:
    if not isinstance(p, Real):
        raise TypeError(f"{op} takes a number as p, but got {p!r}.")
    (order, power), axes = reductions.norm_order(float(p)), chosen_axes(op.name, dim)
    return record(op, as_var(x), power, eps or None, order=order, axes=axes, **attributes)


def norm(
    x: VarLike,
    p: float = 2,
    dim: Dims = -1,
    keepdims: bool = False,
    eps: float = 0,
    keepdim: bool = False,
    *,
    k: float | None = None,
) -> Var:
    """The `p`-norm over the last axis, or `dim`; None means all. `k` is the older name of `p`.

    `eps` is a floor for the sum of powers. At zero, the gradient is zero.
    """
    if k is not None and p not in (2, k):
        raise TypeError(f"norm takes p or k, but got p={p} and k={k}.")
    keep = bool(keepdims or keepdim)
    return _norm(reductions.norm, x, p if k is None else k, dim, eps, keepdims=keep)


def normalize(input: VarLike, p: float = 2, dim: Dims = 1, eps: float = 1e-30) -> Var:
    """`input` divided by its `norm` over `dim`."""
    return _norm(reductions.normalize, input, p, dim, eps)


def logsumexp(x: VarLike, dim: Dims, keepdims: bool = False, keepdim: bool = False) -> Var:
    """`log(exp(x).sum(dim))`, without overflow."""
    axes, keep = chosen_axes("logsumexp", dim), bool(keepdims or keepdim)
    return record(activations.logsumexp, as_var(x), axes=axes, keepdims=keep)


def softmax(x: VarLike, dim: Dims = None, log: bool = False) -> Var:
    """Normalised exponentials over `dim`, or over all elements; with `log`, their logarithms."""
    op = activations.log_softmax if log else activations.softmax
    return record(op, as_var(x), axes=chosen_axes("softmax", dim))


def log_softmax(x: VarLike, dim: Dims = None) -> Var:
    """`log(softmax(x, dim))`, without underflow."""
    return softmax(x, dim, log=True)


def log_sigmoid(x: VarLike) -> Var:
    """`log(sigmoid(x))`, without overflow."""
    return record(activations.log_sigmoid, as_var(x))
