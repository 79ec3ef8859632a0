"""Subscripts, gather and scatter, searching, and the meta-operators that take index strings.

Where the data decides the shape of a result, the input is computed at once.
"""

# ruff: noqa: N805
# mypy: disable-error-code="no-any-return"

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar, overload
from weakref import ref

import numpy as np

from jitloom._engine.backends.base import LOCK
from jitloom._engine.errors import IndexSyntaxError, ShapeError
from jitloom._engine.ir.dtypes import BOOL, INT32
from jitloom._engine.ir.index_parser import Tree, parse
from jitloom._engine.ops import elementwise, indexing, manipulation, meta, sorting
from jitloom._engine.ops.indexing import (
    LOOKUP,
    WHOLE,
    Key,
    MaskOf,
    index_error,
    out_of_range,
    resolve,
)
from jitloom._engine.purity import pure
from jitloom._engine.tensor.base import TensorBase, apply
from jitloom._engine.tensor.host_indexing import masked_on_host, nonzero_on_host, take_on_host
from jitloom._jittor.arguments import DTypeLike, axis_in, check_fits, index_dtype, ints
from jitloom._jittor.methods.base import VarBase, VarLike, as_var, record, record_all
from jitloom._jittor.methods.elementwise import Elementwise
from jitloom._jittor.methods.reductions import Reductions, reduction_named

V = TypeVar("V", bound="Indexing[Any]")
RowOf: TypeAlias = "tuple[Callable[[], Any], int, int, int, RowOf | None]"
"""Where `x[i]` came from: `x` (weakly), its count of assignments, `i`, its rank, its own origin."""
_BASIC = frozenset((int, slice, type(None), type(...)))


def _array_subscript(item: Any) -> Any:
    """An int, or a Var or an ndarray of integers or booleans."""
    if isinstance(item, TensorBase):
        dtype = item._stored.type.dtype
        if dtype.is_float:
            raise index_error(f"a subscript must be integers or booleans, but got {dtype}")
        return item
    array = np.asarray(item)
    if isinstance(item, Sequence) and any(isinstance(each, TensorBase) for each in item):
        array = array[:, 0] if array.shape[1:] == (1,) else array  # these Vars stand for numbers
    if array.size == 0 and isinstance(item, Sequence):
        return array.astype(np.int64)
    if array.dtype.kind not in ("biu" if array.ndim else "iu"):
        raise index_error(f"a subscript must be integers, a slice or a mask, but got {item!r}")
    return array if array.ndim else int(array)


def _is_mask(item: Any) -> bool:
    is_var = isinstance(item, TensorBase)
    return item._storage.stored.type.dtype is BOOL if is_var else item.dtype.kind == "b"


def _positions(given: Any, axis: int, extent: int) -> Any:
    """An ndarray is on the host, so it is checked at once."""
    if isinstance(given, VarBase):
        return given
    for position in (int(given.min()), int(given.max())) if given.size else ():
        if not -extent <= position < extent:
            raise out_of_range(position, axis, extent)
    return VarBase._Var(given, "int64")


def _coordinates(x: V, dtype: DTypeLike = "int32") -> tuple[V, ...]:
    """For each axis, the coordinates of the elements that are not zero."""
    target = index_dtype("where", dtype, max(x._stored.type.shape))
    if (found := nonzero_on_host(VarBase._Var, x)) is not None:
        return tuple([VarBase._Var._from_numpy(row, target) for row in found])
    if len(shape := x._stored.type.shape) > 1:
        flat = _coordinates(x.flatten(), "int64")
        return record_all(sorting.coordinates_of, *flat, shape=shape, dtype=target)
    count = record(sorting.count_nonzero, x).item()
    return record_all(sorting.nonzero, x, count=count, dtype=target)


def _parse(x: V, subscript: Any) -> tuple[Key, Sequence[V]]:
    """The key, and the index operands that it refers to."""
    items = subscript if type(subscript) is tuple else (subscript,)
    shape = x._stored.type.shape
    if _BASIC.issuperset(map(type, items)):
        return resolve(items, shape), ()
    marks: list[Any] = []
    lookups: list[Any] = []
    for given in items:
        item = given if type(given) in _BASIC else _array_subscript(given)
        if type(item) in _BASIC:
            marks.append(item)
        elif _is_mask(item):
            marks.append(MaskOf(tuple(item.shape)))
            lookups += _coordinates(item) if isinstance(item, TensorBase) else item.nonzero()
        else:
            marks.append(LOOKUP)
            lookups.append(item)
    key = resolve(marks, shape)
    entries = [entry for entry in key if entry is not None]
    axes = [axis for axis, entry in enumerate(entries) if entry is LOOKUP]
    return key, [_positions(each, n, shape[n]) for each, n in zip(lookups, axes, strict=True)]


def _assignments(x: V) -> int:
    return x._storage.version - x._element_writes


def _written(who: str, x: V, value: Any) -> Any:
    """`value` as an operand that loses nothing on its way into `x`."""
    if type(value) is int:
        check_fits(who, value, value, x._stored.type.dtype)
    return value if isinstance(value, TensorBase | int | float) else VarBase._Var(value, x.dtype)


def _write_op(who: str, op: str) -> str:
    return "set" if op == "void" else reduction_named(who, op)


def _write(x: V, slices: Any, value: VarLike[V]) -> None:
    results = [(x, Indexing.setitem(x, slices, value))]
    origin = None if _assignments(x) else x._row_of
    path = slices if type(slices) is tuple else (slices,)
    while origin is not None:
        reference, assignments, position, rank, origin = origin
        if rank == 1:  # the element of a vector has an axis that the vector lacks
            path, value = (), results[0][1]
        path, parent = (position, *path), reference()
        if parent is not None:
            if _assignments(parent) != assignments:
                break
            results.append((parent, Indexing.setitem(parent, path, value)))
    for target, result in results:
        target._assign(result)
        target._element_writes += 1


def _along(who: str, x: V, dim: int, positions: Any) -> tuple[Any, ...]:
    return (slice(None),) * axis_in(who, x, dim) + (positions,)


def _parsed(who: str, x: V, strings: Sequence[str]) -> tuple[Tree, ...]:
    if isinstance(strings, str) or not all(isinstance(text, str | int) for text in strings):
        raise TypeError(f"{who} expects a list of index strings, but got {strings!r}.")
    try:
        return tuple([parse(str(text)) for text in strings])
    except IndexSyntaxError as error:
        raise IndexSyntaxError(f"{who} of shape {x.shape}: {error}") from None


def _reindex(
    x: VarLike[V],
    shape: Any,
    indexes: Sequence[str],
    overflow_value: float = 0,
    overflow_conditions: Sequence[str] = (),
    extras: Sequence[VarLike[V]] = (),
) -> V:
    x = as_var(x)
    return record(
        meta.reindex,
        x,
        None if overflow_value == 0 else overflow_value,
        *map(as_var, extras),
        shape=ints("reindex", shape),
        index=_parsed("reindex", x, indexes),
        overflow=_parsed("reindex", x, overflow_conditions),
    )


class Indexing(Reductions[V]):
    _row_of: RowOf | None = None

    def getitem(x: V, slices: Any) -> V:
        """`x[slices]`, with integers, slices, None, `...`, lists, arrays, index Vars and masks."""
        if type(slices) is int:
            shape = x._stored.type.shape
            if not -shape[0] <= slices < shape[0]:
                raise out_of_range(slices, 0, shape[0])
            position, assignments = slices % shape[0], _assignments(x)
            key: Key = (position,) + (WHOLE,) * (len(shape) - 1)
            row: V = apply(VarBase._Var, indexing.select, (x,), (("key", key),))
            origin = None if assignments else x._row_of
            row._row_of = ref(x), assignments, position, len(shape), origin
            return row
        if isinstance(slices, np.integer):
            return Indexing.getitem(x, int(slices))
        is_mask = isinstance(slices, TensorBase) and _is_mask(slices)
        if is_mask and (found := masked_on_host(VarBase._Var, x, slices)) is not None:
            return found
        key, lookups = _parse(x, slices)
        if lookups and (found := take_on_host(VarBase._Var, x, key, lookups)) is not None:
            return found
        return apply(VarBase._Var, indexing.select, (x, *lookups), (("key", key),))

    __getitem__ = slice_var = getitem

    def __iter__(self) -> Iterator[V]:
        return map(self.__getitem__, range(len(self)))

    def setitem(x: V, slices: Any, y: VarLike[V], op: str = "void") -> V:
        """A new Var: `x` with `y` at `slices`. An `op` such as "add" accumulates there."""
        y, op = _written("setitem", x, y), _write_op("setitem", op)
        is_mask = isinstance(slices, VarBase) and slices._stored.type.dtype is BOOL
        if is_mask and op == "set" and (not isinstance(y, TensorBase) or y._stored.type.size == 1):
            # One value for all needs no positions, so nothing has to be computed now.
            resolve([MaskOf(tuple(slices.shape))], x.shape)
            mask = slices.reshape(slices.shape + (1,) * (x.ndim - slices.ndim))
            return Indexing.masked_fill(x, mask, y.reshape(1) if isinstance(y, Indexing) else y)
        key, lookups = _parse(x, slices)
        return record(indexing.update, x, y, *lookups, key=key, op=op)

    @pure
    def __setitem__(x: V, slices: Any, value: VarLike[V]) -> None:
        """`x[slices] = value`. If `x` is `parent[i]`, the write reaches `parent` too."""
        with LOCK:
            _write(x, slices, value)

    def masked_fill(x: VarLike[V], mask: VarLike[V], value: VarLike[V]) -> V:
        """`value`, in the dtype of `x`, where `mask` is not zero; elsewhere `x`."""
        x = as_var(x)
        return record(indexing.masked_fill, x, as_var(mask), _written("masked_fill", x, value))

    def gather(x: VarLike[V], dim: int, index: VarLike[V]) -> V:
        """out[i, j] = x[i, index[i, j]] for `dim` 1, and likewise for other axes."""
        return record(indexing.gather, as_var(x), as_var(index), axis=operator.index(dim))

    def scatter(
        x: VarLike[V], dim: int, index: VarLike[V], src: VarLike[V], reduce: str = "void"
    ) -> V:
        """A new Var: `x`, with src[i, j] at [i, index[i, j]] for `dim` 1. `reduce` accumulates."""
        x = as_var(x)
        return record(
            indexing.scatter,
            x,
            as_var(index),
            _written("scatter", x, src),
            axis=operator.index(dim),
            op=_write_op("scatter", reduce),
        )

    def index_select(input: VarLike[V], dim: int, indices: VarLike[V]) -> V:
        """The slices along `dim` that `indices` lists."""
        x = as_var(input)
        return Indexing.getitem(x, _along("index_select", x, dim, indices))

    def index_fill(x: V, dim: int, indexs: VarLike[V], val: VarLike[V]) -> V:
        """`x` with `val` in the slices along `dim` that `indexs` lists."""
        return Indexing.setitem(x, _along("index_fill", x, dim, indexs), val)

    def index_add(x: V, dim: int, index: VarLike[V], tensor: VarLike[V]) -> V:
        """`x` with each slice of `tensor` along `dim` added to the one that `index` names."""
        return Indexing.setitem(x, _along("index_add", x, dim, index), tensor, "add")

    def where(
        cond: VarLike[V], x: Any = None, y: Any = None, *, dtype: DTypeLike | None = None
    ) -> Any:
        """`x` where `cond` is not zero, else `y`.

        Without `x` and `y`, a tuple with the coordinates of those elements on each axis.
        """
        if y is None and isinstance(x, str | type | np.dtype) and dtype is None:
            x, dtype = None, x
        if x is None and y is None:
            return tuple(_coordinates(as_var(cond), dtype or "int32"))
        if x is None or y is None or dtype is not None:
            raise TypeError("where takes a condition with either both x and y, or a dtype.")
        return Elementwise.ternary(cond, x, y)

    def nonzero(x: VarLike[V]) -> V:
        """The coordinates of the elements that are not zero, one row for each."""
        return record(manipulation.stack, *_coordinates(as_var(x)), axis=1)

    def unique(
        input: VarLike[V],
        return_inverse: bool = False,
        return_counts: bool = False,
        dim: int | None = None,
    ) -> Any:
        """The distinct elements, or slices along `dim`, in order.

        If asked for, also where each original went, and how often each result occurs.
        """
        x = as_var(input)
        slices, axis = (x.flatten(), 0) if dim is None else (x, axis_in("unique", x, dim))
        is_first, order = record_all(sorting.find_groups, slices, axis=axis, sorts=True)
        operands = slices, is_first, order, *_coordinates(is_first, "int64")
        values, groups, sizes = record_all(sorting.unique, *operands, axis=axis, dtype=INT32)
        inverse = groups.reshape(x.shape) if dim is None else groups
        extras = [inverse] * bool(return_inverse) + [sizes] * bool(return_counts)
        return (values, *extras) if extras else values

    @overload
    def reindex(
        x: VarLike[V],
        shape: Any,
        indexes: Sequence[str],
        overflow_value: float = 0,
        overflow_conditions: Sequence[str] = (),
        extras: Sequence[VarLike[V]] = (),
    ) -> V: ...
    @overload
    def reindex(
        x: VarLike[V],
        indexes: Sequence[V],
        overflow_value: float = 0,
        overflow_conditions: Sequence[str] = (),
    ) -> V: ...
    def reindex(  # type: ignore[misc]
        x: VarLike[V], shape: Any = None, *args: Any, **keywords: Any
    ) -> V:
        """out[i0, i1, ...] = x[indexes], or `overflow_value` where that falls outside `x`.

        Called as `reindex(x, shape, indexes, overflow_value=0, overflow_conditions=[], extras=[])`.
        `indexes` has one C expression for each axis of `x`, over the output's coordinates `i0`,
        `i1`, and so on. It may use `xshape0`, `yshape0`, and `@e0(...)`, an element of `extras[0]`.
        Where any of `overflow_conditions` is true, the output is `overflow_value` too.

        Given a list of Vars in place of `shape`, it is `reindex_var`.
        """
        if shape is None:
            return Indexing.reindex_var(x, *args, **keywords)
        if "indexes" not in keywords and not (args and isinstance(args[0], Sequence)):
            return Indexing.reindex_var(x, shape, *args, **keywords)
        return _reindex(x, shape, *args, **keywords)

    def reindex_var(
        x: VarLike[V],
        indexes: Sequence[V],
        overflow_value: float = 0,
        overflow_conditions: Sequence[str] = (),
    ) -> V:
        """out[i] = x[indexes[0][i], indexes[1][i], ...], with an index Var for each axis."""
        if not indexes or not all(isinstance(each, TensorBase) for each in indexes):
            raise TypeError(
                f"reindex needs a shape and index strings, or index Vars; got {indexes!r}."
            )
        shape = indexes[0].shape
        if any(each.shape != shape for each in indexes):
            shapes = [each.shape for each in indexes]
            raise ShapeError(f"reindex needs index Vars of one shape, but got shapes {shapes}.")
        point = ",".join(f"i{axis}" for axis in range(len(shape)))
        strings = [f"@e{number}({point})" for number in range(len(indexes))]
        return _reindex(x, shape, strings, overflow_value, overflow_conditions, indexes)

    def reindex_reduce(
        y: VarLike[V],
        op: str,
        shape: Any,
        indexes: Sequence[str],
        overflow_conditions: Sequence[str] = (),
        extras: Sequence[VarLike[V]] = (),
    ) -> V:
        """out[indexes] = op(out[indexes], y[i0, i1, ...]): the adjoint of `reindex`.

        Elements that fall outside `shape` or meet an overflow condition are dropped, and a position
        that receives none keeps the identity of `op`.
        """
        y = as_var(y)
        if op.startswith("logical"):
            y = y.bool()
        return record(
            meta.reindex_reduce,
            y,
            *map(as_var, extras),
            op=reduction_named("reindex_reduce", op),
            shape=ints("reindex_reduce", shape),
            index=_parsed("reindex_reduce", y, indexes),
            overflow=_parsed("reindex_reduce", y, overflow_conditions),
        )

    def stop_fuse(x: V) -> V:
        """Make `x` be written to memory, so that nothing is fused across it. Returns `x`."""
        x.assign(record(elementwise.stop_fuse, x))
        x._unfused_version = x._storage.version
        return x

    def is_stop_fuse(self) -> bool:
        """Whether `stop_fuse` was called since it was last assigned."""
        return self._unfused_version == self._storage.version
