"""`reindex` and `reindex_reduce` in ONNX: views, slices and products where the map is one of those,
and otherwise gathers and scatters of computed indices.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

from jitloom._engine.ir.algebra import bounds_mask, indices, is_nonnegative, is_within, ravel
from jitloom._engine.ir.dtypes import BOOL, INT32, INT64, DType
from jitloom._engine.ir.expr import (
    Atom,
    Axis,
    Function,
    Index,
    Lookup,
    Symbol,
    affine,
    axes_of,
    extents_of,
    product,
    step_hint,
    terms_of,
    volume,
)
from jitloom._engine.ir.reindex import IndexMap, identity_of, index_map
from jitloom._interop.onnx import host
from jitloom._interop.onnx.elementwise import apply, computing_dtype, where
from jitloom._interop.onnx.graph import Graph, Size, UnsupportedError, Value

_REDUCE = {"add": "ReduceSum", "mul": "ReduceProd", "maximum": "ReduceMax", "minimum": "ReduceMin"}
_SCATTER = {"add": "add", "mul": "mul", "maximum": "max", "minimum": "min"}
_ON_BITS = {"or": "maximum", "and": "minimum", "xor": "add"}
_HOST = {"minimum": "min", "maximum": "max", "bitand": "and", "bitor": "or", "bitxor": "xor"}
BEFORE_THE_FIRST = -(1 << 63)


class Array(NamedTuple):
    """An array whose broadcast is left to its readers."""

    value: Value
    extents: tuple[Index, ...]
    """Of `value`: none at all, or for each axis its true extent or 1."""


class Indexer:
    def __init__(self, g: Graph, sizes: Sequence[Size]) -> None:
        self.g, self.sizes = g, sizes

    # Index expressions

    def size(self, size: Index) -> Size:
        found: Size = self.index(size, (), ())
        return found

    def shape(self, extents: Sequence[Index]) -> list[Size]:
        return list(map(self.size, extents))

    def full(self, x: Array, extents: tuple[Index, ...]) -> Value:
        return x.value if x.extents == extents else self.g.expand(x.value, self.shape(extents))

    def index(self, index: Index, axes: Sequence[Axis], lookups: Sequence[Array]) -> Any:
        """An int, or int64s that broadcast to the extents of `axes`."""
        f = partial(host.calculate, self.g)
        terms = [
            reduce(partial(f, "mul"), [self._atom(x, axes, lookups) for x in atoms], factor)
            for atoms, factor in terms_of(index)
        ]
        return reduce(partial(f, "add"), terms)

    def _atom(self, atom: Atom, axes: Sequence[Axis], lookups: Sequence[Array]) -> Any:
        g, f = self.g, partial(host.calculate, self.g)
        if isinstance(atom, Symbol):
            return self.sizes[atom.slot]
        if isinstance(atom, Axis):
            others = [n for n, axis in enumerate(axes) if axis is not atom]
            return g.over_axes("Unsqueeze", g.arange(self.size(atom.extent)), others)
        if isinstance(atom, Lookup):
            table = lookups[atom.operand]
            map = index_map(axes, table.extents, atom.args, in_bounds=True)
            return g.cast(self.gather(table.value, map, lookups).value, INT64)
        assert isinstance(atom, Function)
        args = [self.index(each, axes, lookups) for each in atom.args]
        if atom.name == "nonnegative":
            return f("int", f("ge", args[0], 0))
        if atom.name == "quotient":
            magnitude = f("floordiv", f("abs", args[0]), f("max", f("abs", args[1]), 1))
            signs = [f("max", f("min", each, 1), -1) for each in args]
            return f("mul", magnitude, f("mul", *signs))
        return f(_HOST.get(atom.name, atom.name), *args)

    def over(self, index: Index, space: tuple[Index, ...], lookups: Sequence[Array]) -> Array:
        axes = indices(*space)
        return Array(self.g.operand(self.index(index, axes, lookups)), _varying(axes, index))

    def _mask(self, mask: Sequence[Index], axes: Sequence[Axis], lookups: Sequence[Array]) -> Value:
        tests = [host.calculate(self.g, "ge", self.index(x, axes, lookups), 0) for x in mask]
        return self.g.operand(host.all_of(self.g, tests), BOOL)

    # Reindex

    def gather(self, x: Value, map: IndexMap, lookups: Sequence[Array]) -> Array:
        g, groups = self.g, _coupled_dims(map)
        if 0 in map.target or -1 in map.mask:
            return Array(g.constant(0, x.dtype), ())
        x = g.over_axes(
            "Squeeze", x, units := [n for n, each in enumerate(map.target) if each == 1]
        )
        dims = [n for n in range(len(map.target)) if n not in units]
        extents = [product(map.target[n] for n in group) for group in groups]
        if len(groups) < len(dims):
            order = [dims.index(n) for group in groups for n in group]
            x = g.reshape(g.transpose(x, order), self.shape(extents))
        held: list[Axis] = []
        mask = set(map.mask)
        for n, group in enumerate(groups):
            extent, after = extents[n], extents[n + 1 :]
            index = ravel([map.index[d] for d in group], [map.target[d] for d in group])
            if padded := self._padded(x, len(held), len(after), index, extent, mask):
                x, own = padded, list(axes_of(index))
            elif own := _digits(index, extent):
                split = [*extents_of([*held, *own]), *after]
                x = x if len(own) == 1 else g.reshape(x, self.shape(split))
            else:
                own = sorted(axes_of(index), key=map.axes.index)
                limit = None if not map.mask or is_within(index, extent) else extent
                x = self._along(x, len(held), index, own, lookups, limit)
            held += own
        x = g.transpose(x, sorted(range(len(held)), key=lambda n: map.axes.index(held[n])))
        if held:
            x = g.over_axes("Unsqueeze", x, [n for n, a in enumerate(map.axes) if a not in held])
        if mask:
            x = where(g, self._mask(sorted(mask, key=str), map.axes, lookups), x, 0)
        return Array(x, _varying(map.axes, *held, *mask))

    def _padded(
        self, x: Value, dim: int, later: int, index: Index, extent: Index, mask: set[Index]
    ) -> Value | None:
        """If this dim is only padded with zeros. That takes its conditions out of `mask`."""
        strides, offset = affine(index) or ({}, 0)
        bounds = set(bounds_mask([index], [extent]))
        if list(strides.values()) != [1] or not bounds or not bounds <= mask:
            return None
        after = volume(strides) + offset - extent
        if not (is_nonnegative(-offset) and is_nonnegative(after)):
            return None
        mask -= bounds
        widths = [[0] * dim + [self.size(each)] + [0] * later for each in (-offset, after)]
        working = self.g.cast(x, computing_dtype(x.dtype))
        return self.g.cast(self.g.op("Pad", working, self.g.vector(widths[0] + widths[1])), x.dtype)

    def _along(
        self,
        x: Value,
        dim: int,
        index: Index,
        own: list[Axis],
        lookups: Sequence[Array],
        limit: Index | None,
    ) -> Value:
        """`x` with the axes `own` in place of one dim. Positions are clamped to `limit`."""
        g, f = self.g, partial(host.calculate, self.g)
        strides, offset = affine(index) or ({}, 0)
        if limit is None and len(strides) == 1 and isinstance(step := strides[own[0]], int):
            stop: Any = self.size(offset + step * own[0].extent)
            if step < 0:  # a negative stop would count from the end
                stop = host.choose(g, f("lt", stop, 0), BEFORE_THE_FIRST, stop)
            return g.slice(x, dim, self.size(offset), stop, step)
        positions = self.index(index, own, lookups)
        if limit is not None:
            positions = f("max", f("min", positions, self.size(limit - 1)), 0)
        return g.op("Gather", x, g.operand(positions), axis=dim)

    # ReindexReduce

    def reduced(self, op: str, x: Value, dims: Sequence[int]) -> Value:
        g, dtype = self.g, x.dtype
        if not dims:
            return x
        y = _as_arithmetic(g, op, x, lambda op, x: g.over_axes(_REDUCE[op], x, dims, keepdims=0))
        if dtype.is_float and op in ("maximum", "minimum"):  # which would drop NaNs
            y = where(g, self.reduced("or", g.op("IsNaN", x, dtype=BOOL), dims), math.nan, y)
        return y

    def contracted(
        self, a: Array, b: Array, axes: Sequence[Axis], summed: set[Axis]
    ) -> Value | None:
        """The sum of `a * b` as a matrix product, if both run along all that is summed."""
        g = self.g
        left, right = (
            [x for x, n in zip(axes, each.extents, strict=False) if n != 1] for each in (a, b)
        )
        kept = [x for x in axes if x not in summed and x.extent != 1]
        batch, k = ([x for x in left if x in right and (x in summed) == on] for on in (False, True))
        m, n = [x for x in left if x not in right], [x for x in right if x not in left]
        if not k or set(k) != summed or set(kept) != {*batch, *m, *n} or not (m or n):
            return None

        def matrices(x: Array, own: list[Axis], rows: list[Axis], columns: list[Axis]) -> Value:
            value = g.over_axes(
                "Squeeze", x.value, [d for d, each in enumerate(axes) if each not in own]
            )
            value = g.transpose(value, [own.index(each) for each in (*batch, *rows, *columns)])
            if len(rows) == len(columns) == 1:
                return value
            return g.reshape(value, self.shape([*extents_of(batch), volume(rows), volume(columns)]))

        y, order = (
            g.op("MatMul", matrices(a, left, m, k), matrices(b, right, k, n)),
            [*batch, *m, *n],
        )
        if not len(m) == len(n) == 1:
            y = g.reshape(y, self.shape(extents_of(order)))
        return g.transpose(y, [order.index(each) for each in kept])

    def placed(
        self,
        op: str,
        x: Value,
        axes: Sequence[Axis],
        map: IndexMap,
        lookups: Sequence[Array],
        onto: Value | None,
    ) -> Value:
        """The reduction of an `x` that has only these of the map's axes left."""
        g = self.g
        spans = [_span(*each) for each in zip(map.index, map.target, strict=True)]
        order = [axis for span in spans if span for axis in span[0]]
        extents = [volume(span[0]) if span else None for span in spans]
        partly = [n for n, extent in enumerate(extents) if extent != map.target[n]]
        is_block = None not in extents and sorted(order, key=axes.index) == list(axes)
        if map.mask or not is_block or len(partly) > 1:
            return self._scattered(op, x, axes, map, lookups, onto)
        x = g.transpose(x, [axes.index(each) for each in order])
        if any(span and len(span[0]) != 1 for span in spans):
            x = g.reshape(x, self.shape([each or 0 for each in extents]))
        if not partly:
            return x if onto is None or op == "set" else apply(g, op, onto, x)
        (dim,), onto = partly, onto or self._identity(op, x.dtype, map.target)
        start = (spans[dim] or ((), 0))[1]
        bounds = self.shape([0, start, start + (extents[dim] or 0), map.target[dim]])
        before, old, after = (g.slice(onto, dim, *bounds[n : n + 2]) for n in range(3))
        parts = [before] * (start != 0) + [x if op == "set" else apply(g, op, old, x)]
        return g.op("Concat", *parts, *[after] * (bounds[2] != bounds[3]), axis=dim)

    def _identity(self, op: str, dtype: DType, extents: Sequence[Index]) -> Value:
        return self.g.expand(self.g.constant(identity_of(op, dtype), dtype), self.shape(extents))

    def _scattered(
        self,
        op: str,
        x: Value,
        axes: Sequence[Axis],
        map: IndexMap,
        lookups: Sequence[Array],
        onto: Value | None,
    ) -> Value:
        """Into the flat target, and where the mask fails into one more element after it."""
        g, count = self.g, self.size(product(map.target))
        positions = g.operand(self.index(ravel(map.index, map.target), axes, lookups))
        flat = g.reshape(onto or self._identity(op, x.dtype, map.target), [count])
        if map.mask:
            positions = where(g, self._mask(map.mask, axes, lookups), positions, count)
            flat = g.op("Concat", flat, g.constant([0], x.dtype), axis=0)
        spread, points = self.shape(extents_of(axes)), [self.size(volume(axes))]
        positions, x = g.reshape(g.expand(positions, spread), points), g.reshape(x, points)

        def scatter(op: str, values: Value) -> Value:
            reduction = {} if op == "set" else {"reduction": _SCATTER[op]}
            return g.op(
                "ScatterElements", g.cast(flat, values.dtype), positions, values, **reduction
            )

        y = _as_arithmetic(g, op, x, scatter)
        return g.reshape(g.slice(y, 0, 0, count) if map.mask else y, self.shape(map.target))


def _as_arithmetic(g: Graph, op: str, x: Value, reduction: Callable[[str, Value], Value]) -> Value:
    """Reduce in a dtype, and by an op, that ONNX has."""
    if op not in _ON_BITS:
        return g.cast(reduction(op, g.cast(x, computing_dtype(x.dtype))), x.dtype)
    if x.dtype is not BOOL:
        raise UnsupportedError(f"ONNX cannot reduce integers by a bitwise {op}")
    counted = reduction(_ON_BITS[op], g.cast(x, INT32))
    return g.cast(apply(g, "mod", counted, 2) if op == "xor" else counted, BOOL)


def _varying(axes: Sequence[Axis], *exprs: Index) -> tuple[Index, ...]:
    used = axes_of(*exprs)
    return tuple([axis.extent if axis in used else 1 for axis in axes]) if used else ()


def _coupled_dims(map: IndexMap) -> list[list[int]]:
    """The target's dims of extents other than 1, in groups whose indices share no axis."""
    groups: list[list[int]] = []
    for dim, index in enumerate(map.index):
        if map.target[dim] == 1:
            continue
        joined = [g for g in groups if axes_of(index) & axes_of(*[map.index[n] for n in g])]
        groups = [each for each in groups if each not in joined]
        groups.append(sorted([dim, *[n for each in joined for n in each]]))
    return sorted(groups)


def _span(index: Index, extent: Index) -> tuple[list[Axis], Index] | None:
    """Axes and a start, if `index` counts up from there as they do in row-major order."""
    if (parts := affine(index)) is None:
        return None
    axes = sorted(parts[0], key=lambda axis: -step_hint(index, axis))
    return (axes, parts[1]) if ravel(axes, extents_of(axes)) + parts[1] == index else None


def _digits(index: Index, extent: Index) -> list[Axis]:
    """The axes that a dim is split into, if it is."""
    axes, start = _span(index, extent) or ([], 0)
    return axes if start == 0 and volume(axes) == extent else []
