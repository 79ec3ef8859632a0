"""Reductions, sorting and scans. In a sort, ties keep their order and NaN is the greatest value."""

# ruff: noqa: N805
# mypy: disable-error-code="no-any-return"

from __future__ import annotations

import math
import operator
from numbers import Real
from typing import Any, TypedDict, TypeVar, Unpack

from jitloom._engine.ir.composite import Composite
from jitloom._engine.ir.dtypes import BOOL, INT32, INT64, DType
from jitloom._engine.ops import activations, reductions, sorting, statistics
from jitloom._jittor.arguments import Dims, DTypeLike, axis_in, chosen_axes, index_dtype, ints
from jitloom._jittor.methods.base import VarLike, as_var, record, record_all
from jitloom._jittor.methods.shaping import Shaping

V = TypeVar("V", bound="Reductions[Any]")
_OPS = {
    **dict.fromkeys(("add", "sum"), "add"),
    **dict.fromkeys(("multiply", "mul", "prod", "product"), "mul"),
    **dict.fromkeys(("maximum", "max"), "maximum"),
    **dict.fromkeys(("minimum", "min"), "minimum"),
    **{f"{kind}_{op}": op for kind in ("logical", "bitwise") for op in ("and", "or", "xor")},
}


class _Synonyms(TypedDict, total=False):
    """The other spellings of a reduction's `dim` and `keepdims`."""

    dims: Dims
    keepdim: bool


def reduction_named(who: str, op: str) -> str:
    if op not in _OPS:
        raise ValueError(f"{who} cannot reduce by {op!r}; use one of {', '.join(_OPS)}.")
    return _OPS[op]


def _total_dtype(x: V) -> DType | None:
    """That of a sum or a product, if the elements' own is too narrow."""
    dtype = x._stored.type.dtype
    if dtype is BOOL:
        return INT32
    return INT64 if dtype.itemsize < INT32.itemsize and not dtype.is_float else None


def _position_dtype(who: str, x: V, *dims: int) -> DType:
    """int32, if that holds every position over `dims`, or over all axes if there are none."""
    shape = x._stored.type.shape
    extents = [shape[dim] for dim in dims if -len(shape) <= dim < len(shape)] if dims else shape
    return index_dtype(who, "int32", math.prod(extents))


def _norm(
    op: Composite[..., Any], x: VarLike[V], p: float, dim: Dims, eps: float, **attributes: Any
) -> V:
    if not isinstance(p, Real):
        raise TypeError(f"{op} takes a number as p, but got {p!r}.")
    (order, power), axes = reductions.norm_order(float(p)), chosen_axes(op.name, dim)
    return record(op, as_var(x), power, eps or None, order=order, axes=axes, **attributes)


def _axis(dim: int | None) -> int:
    return -1 if dim is None else operator.index(dim)


def _widened(x: VarLike[V]) -> V:
    x = as_var(x)
    dtype = _total_dtype(x)
    return x if dtype is None else x.cast(dtype.name)


class Reductions(Shaping[V]):
    def reduce(
        x: VarLike[V],
        op: str,
        dim: Dims = None,
        keepdims: bool = False,
        *,
        dims: Dims = None,
        keepdim: bool = False,
    ) -> V:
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
            dtype = _total_dtype(x)
        return record(reductions.reduce, x, op=name, axes=axes, keepdims=keep, dtype=dtype)

    # Each has its own `def`, so that editors can show its signature.
    def sum(x: VarLike[V], dim: Dims = None, keepdims: bool = False, **kw: Unpack[_Synonyms]) -> V:
        """The sum over `dim`, or over all axes."""
        return Reductions.reduce(x, "add", dim, keepdims, **kw)

    def mean(x: VarLike[V], dim: Dims = None, keepdims: bool = False, **kw: Unpack[_Synonyms]) -> V:
        """The mean over `dim`, or over all axes."""
        return Reductions.reduce(x, "mean", dim, keepdims, **kw)

    def prod(x: VarLike[V], dim: Dims = None, keepdims: bool = False, **kw: Unpack[_Synonyms]) -> V:
        """The product over `dim`, or over all axes."""
        return Reductions.reduce(x, "multiply", dim, keepdims, **kw)

    def max(x: VarLike[V], dim: Dims = None, keepdims: bool = False, **kw: Unpack[_Synonyms]) -> V:
        """The greatest values. Each tied element gets the whole gradient."""
        return Reductions.reduce(x, "maximum", dim, keepdims, **kw)

    def min(x: VarLike[V], dim: Dims = None, keepdims: bool = False, **kw: Unpack[_Synonyms]) -> V:
        """The least values. Each tied element gets the whole gradient."""
        return Reductions.reduce(x, "minimum", dim, keepdims, **kw)

    def all(x: VarLike[V], dim: Dims = None, keepdims: bool = False, **kw: Unpack[_Synonyms]) -> V:
        """Whether no element is zero, over `dim` or all axes."""
        return Reductions.reduce(x, "logical_and", dim, keepdims, **kw)

    def any(x: VarLike[V], dim: Dims = None, keepdims: bool = False, **kw: Unpack[_Synonyms]) -> V:
        """Whether some element is not zero, over `dim` or all axes."""
        return Reductions.reduce(x, "logical_or", dim, keepdims, **kw)

    def reduce_logical_xor(
        x: VarLike[V], dim: Dims = None, keepdims: bool = False, **kw: Unpack[_Synonyms]
    ) -> V:
        """Whether an odd number of elements is not zero."""
        return Reductions.reduce(x, "logical_xor", dim, keepdims, **kw)

    def reduce_bitwise_and(
        x: VarLike[V], dim: Dims = None, keepdims: bool = False, **kw: Unpack[_Synonyms]
    ) -> V:
        """The bits that are set in every element."""
        return Reductions.reduce(x, "bitwise_and", dim, keepdims, **kw)

    def reduce_bitwise_or(
        x: VarLike[V], dim: Dims = None, keepdims: bool = False, **kw: Unpack[_Synonyms]
    ) -> V:
        """The bits that are set in some element."""
        return Reductions.reduce(x, "bitwise_or", dim, keepdims, **kw)

    def reduce_bitwise_xor(
        x: VarLike[V], dim: Dims = None, keepdims: bool = False, **kw: Unpack[_Synonyms]
    ) -> V:
        """The bits that are set in an odd number of elements."""
        return Reductions.reduce(x, "bitwise_xor", dim, keepdims, **kw)

    product = reduce_multiply = prod
    reduce_add, reduce_maximum, reduce_minimum = sum, max, min
    all_ = reduce_logical_and = all
    any_ = reduce_logical_or = any

    def var(
        x: VarLike[V],
        dim: Dims = None,
        dims: Dims = None,
        unbiased: bool = False,
        keepdims: bool = False,
        *,
        keepdim: bool = False,
    ) -> V:
        """The variance, biased by default."""
        axes, keep = chosen_axes("var", dim, dims), bool(keepdims or keepdim)
        return record(
            reductions.variance, as_var(x), axes=axes, keepdims=keep, correction=int(unbiased)
        )

    def std(x: VarLike[V], dim: Dims = None, keepdim: bool = False, *, keepdims: bool = False) -> V:
        """The unbiased standard deviation."""
        axes, keep = chosen_axes("std", dim), bool(keepdims or keepdim)
        return record(
            reductions.standard_deviation, as_var(x), axes=axes, keepdims=keep, correction=1
        )

    def arg_reduce(x: VarLike[V], op: str, dim: int, keepdims: bool = False) -> tuple[V, V]:
        """The first position of the "max" or "min" along `dim`, and then its value."""
        name = reduction_named("arg_reduce", op)
        if name not in ("maximum", "minimum"):
            raise ValueError(f"arg_reduce takes 'max' or 'min', but got {op!r}.")
        x, axes, keep = as_var(x), ints(f"arg{op}", dim), bool(keepdims)
        dtype = _position_dtype(f"arg{op}", x, *axes)
        values, positions = record_all(
            reductions.arg_reduce, x, op=name, axes=axes, keepdims=keep, dtype=dtype
        )
        return positions, values

    def argmax(
        x: VarLike[V], dim: int, keepdims: bool = False, *, keepdim: bool = False
    ) -> tuple[V, V]:
        """The positions of the greatest values along `dim`, and then those values."""
        return Reductions.arg_reduce(x, "max", dim, keepdims or keepdim)

    def argmin(
        x: VarLike[V], dim: int, keepdims: bool = False, *, keepdim: bool = False
    ) -> tuple[V, V]:
        """The positions of the least values along `dim`, and then those values."""
        return Reductions.arg_reduce(x, "min", dim, keepdims or keepdim)

    def norm(
        x: VarLike[V],
        p: float = 2,
        dim: Dims = -1,
        keepdims: bool = False,
        eps: float = 0,
        keepdim: bool = False,
        *,
        k: float | None = None,
    ) -> V:
        """The `p`-norm over the last axis, or `dim`; None means all. `k` is the older name of `p`.

        `eps` is a floor for the sum of powers. At zero, the gradient is zero.
        """
        if k is not None and p not in (2, k):
            raise TypeError(f"norm takes p or k, but got p={p} and k={k}.")
        keep = bool(keepdims or keepdim)
        return _norm(reductions.norm, x, p if k is None else k, dim, eps, keepdims=keep)

    def normalize(input: VarLike[V], p: float = 2, dim: Dims = 1, eps: float = 1e-30) -> V:
        """`input` divided by its `norm` over `dim`."""
        return _norm(reductions.normalize, input, p, dim, eps)

    def logsumexp(x: VarLike[V], dim: Dims, keepdims: bool = False, keepdim: bool = False) -> V:
        """`log(exp(x).sum(dim))`, without overflow."""
        axes, keep = chosen_axes("logsumexp", dim), bool(keepdims or keepdim)
        return record(activations.logsumexp, as_var(x), axes=axes, keepdims=keep)

    def softmax(x: VarLike[V], dim: Dims = None, log: bool = False) -> V:
        """The softmax over `dim`, or over all elements; with `log`, its logarithm."""
        op = activations.log_softmax if log else activations.softmax
        return record(op, as_var(x), axes=chosen_axes("softmax", dim))

    def log_softmax(x: VarLike[V], dim: Dims = None) -> V:
        """`log(softmax(x, dim))`, without underflow."""
        return Reductions.softmax(x, dim, log=True)

    def argsort(
        x: VarLike[V], dim: int = -1, descending: bool = False, dtype: DTypeLike = "int32"
    ) -> tuple[V, V]:
        """The positions that sort `x` along `dim`, and then the sorted values."""
        x = as_var(x)
        target = index_dtype("argsort", dtype, x.shape[axis_in("argsort", x, dim)])
        values, positions = record_all(
            sorting.sort, x, axis=_axis(dim), descending=bool(descending), dtype=target
        )
        return positions, values

    def sort(
        input: VarLike[V], dim: int = -1, descending: bool = False, stable: bool = False
    ) -> tuple[V, V]:
        """The sorted values, and then their positions. The sort is always stable."""
        positions, values = Reductions.argsort(input, dim, descending)
        return values, positions

    def topk(
        input: VarLike[V], k: int, dim: int | None = None, largest: bool = True, sorted: bool = True
    ) -> tuple[V, V]:
        """The `k` most extreme values along `dim`, or the last axis, and then their positions.

        They come in order whatever `sorted` says.
        """
        x = as_var(input)
        values, positions = record_all(
            sorting.topk,
            x,
            count=operator.index(k),
            axis=_axis(dim),
            largest=bool(largest),
            dtype=_position_dtype("topk", x, _axis(dim)),
        )
        return values, positions

    def kthvalue(
        input: VarLike[V],
        k: int,
        dim: int | None = None,
        keepdim: bool = False,
        keepdims: bool = False,
    ) -> tuple[V, V]:
        """The `k`th smallest value along `dim`, or the last axis, and then its position."""
        x = as_var(input)
        value, position = record_all(
            sorting.kthvalue,
            x,
            rank=operator.index(k),
            axis=_axis(dim),
            keepdims=bool(keepdim or keepdims),
            dtype=_position_dtype("kthvalue", x, _axis(dim)),
        )
        return value, position

    def median(
        x: VarLike[V], dim: int | None = None, keepdim: bool = False, keepdims: bool = False
    ) -> V:
        """The middle value along `dim`, or of all; the lower one, if there are two."""
        x = as_var(x).flatten() if dim is None else as_var(x)
        settings = {"keepdims": bool(keepdim or keepdims), "skips_nan": False, "dtype": INT64}
        return record_all(statistics.median, x, axis=_axis(dim), **settings)[0]

    def cumsum(x: VarLike[V], dim: int | None = None) -> V:
        """The running sum along `dim`, or the last axis. It has the dtype that `sum` gives."""
        return record(reductions.cumsum, _widened(x), axis=_axis(dim))

    def cumprod(x: VarLike[V], dim: int | None = None) -> V:
        """The running product along `dim`, or the last axis."""
        return record(reductions.cumprod, _widened(x), axis=_axis(dim))
