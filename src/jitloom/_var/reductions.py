"""Reductions over axes."""

from __future__ import annotations

from typing import TYPE_CHECKING

from jitloom._engine.ir.dtypes import BOOL, INT32
from jitloom._engine.maths import reductions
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


def reduce(
    x: VarLike, op: str, dim: Dims = None, keepdims: bool = False, *, dims: Dims = None,
    keepdim: bool = False,
) -> Var:  # fmt: skip
    """Reduce by the op of that name. Booleans are counted as int32, unless the op is logical."""
    x, axes, keep = as_var(x), chosen_axes(op, dim, dims), bool(keepdims or keepdim)
    if op == "mean":
        return record(reductions.mean, x, axes=axes, keepdims=keep)
    name, dtype = reduction_named("reduce", op), None
    if op.startswith("logical"):
        dtype = BOOL
    elif x._stored.type.dtype is BOOL:
        dtype = INT32
    return record(reductions.reduce, x, op=name, axes=axes, keepdims=keep, dtype=dtype)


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
    """The greatest values, without their positions. Each tied element gets the whole gradient."""
    return reduce(x, "maximum", dim, keepdims, dims=dims, keepdim=keepdim)


def min(
    x: VarLike,
    dim: Dims = None,
    keepdims: bool = False,
    *,
    dims: Dims = None,
    keepdim: bool = False,
) -> Var:
    """The least values, without their positions. Each tied element gets the whole gradient."""
    return reduce(x, "minimum", dim, keepdims, dims=dims, keepdim=keepdim)


def var(
    x: VarLike, dim: Dims = None, dims: Dims = None, unbiased: bool = False,
    keepdims: bool = False, *, keepdim: bool = False,
) -> Var:  # fmt: skip
    """The variance, biased by default."""
    axes, keep = chosen_axes("var", dim, dims), bool(keepdims or keepdim)
    return record(
        reductions.variance, as_var(x), axes=axes, keepdims=keep, correction=int(unbiased)
    )


def std(x: VarLike, dim: Dims = None, keepdim: bool = False, *, keepdims: bool = False) -> Var:
    """The unbiased standard deviation."""
    axes, keep = chosen_axes("std", dim), bool(keepdims or keepdim)
    return record(reductions.standard_deviation, as_var(x), axes=axes, keepdims=keep, correction=1)


def arg_reduce(x: VarLike, op: str, dim: int, keepdims: bool = False) -> tuple[Var, Var]:
    """The first position of the "max" or "min" along `dim`, and then its value."""
    name = reduction_named("arg_reduce", op)
    if name not in ("maximum", "minimum"):
        raise ValueError(f"arg_reduce takes 'max' or 'min', but got {op!r}.")
    axes, keep = ints(f"arg{op}", dim), bool(keepdims)
    values, positions = record_all(
        reductions.arg_reduce, as_var(x), op=name, axes=axes, keepdims=keep, dtype=INT32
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
