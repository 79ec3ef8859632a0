"""Reading and writing by subscript, and by a Var of positions."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias
from weakref import ref

import numpy as np

from jitloom._engine.ir.dtypes import BOOL
from jitloom._engine.ops import indexing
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
from jitloom._engine.runtime.lock import LOCK
from jitloom._engine.tensor.handle import TensorBase, apply
from jitloom._var import tensor
from jitloom._var.creation import check_fits
from jitloom._var.recording import VarLike, as_var, axis_in, record
from jitloom._var.reductions import reduction_named
from jitloom._var.searching import coordinates_of

if TYPE_CHECKING:
    from jitloom._var.tensor import Var


RowOf: TypeAlias = "tuple[Callable[[], Var | None], int, int, int, RowOf | None]"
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


def _positions(given: Any, axis: int, extent: int) -> Var:
    """An ndarray is at hand, so it is checked at once."""
    if isinstance(given, tensor.Var):
        return given
    for position in (int(given.min()), int(given.max())) if given.size else ():
        if not -extent <= position < extent:
            raise out_of_range(position, axis, extent)
    return tensor.Var(given, "int64")


def _parse(x: Var, subscript: Any) -> tuple[Key, Sequence[Var]]:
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
        elif item.dtype == "bool":
            marks.append(MaskOf(tuple(item.shape)))
            lookups += coordinates_of(item) if isinstance(item, TensorBase) else item.nonzero()  # type: ignore[arg-type]
        else:
            marks.append(LOOKUP)
            lookups.append(item)
    key = resolve(marks, shape)
    entries = [entry for entry in key if entry is not None]
    axes = [axis for axis, entry in enumerate(entries) if entry is LOOKUP]
    return key, [_positions(each, n, shape[n]) for each, n in zip(lookups, axes, strict=True)]


def _assignments(x: Var) -> int:
    return x._storage.version - x._element_writes


def getitem(x: Var, slices: Any) -> Var:
    """`x[slices]`, with integers, slices, None, `...`, lists, arrays, index Vars and masks."""
    if type(slices) is int:
        shape = x._stored.type.shape
        if not -shape[0] <= slices < shape[0]:
            raise out_of_range(slices, 0, shape[0])
        position, assignments = slices % shape[0], _assignments(x)
        key: Key = (position,) + (WHOLE,) * (len(shape) - 1)
        row: Var = apply(tensor.Var, indexing.select, (x,), (("key", key),))
        row._row_of = ref(x), assignments, position, len(shape), None if assignments else x._row_of
        return row
    if isinstance(slices, np.integer):
        return getitem(x, int(slices))
    key, lookups = _parse(x, slices)
    result: Var = apply(tensor.Var, indexing.select, (x, *lookups), (("key", key),))
    return result


def _written(who: str, x: Var, value: Any) -> Any:
    """`value` as an operand that loses nothing on its way into `x`."""
    if type(value) is int:
        check_fits(who, value, value, x._stored.type.dtype)
    return value if isinstance(value, TensorBase | int | float) else tensor.Var(value, x.dtype)


def _write_op(who: str, op: str) -> str:
    return "set" if op == "void" else reduction_named(who, op)


def setitem(x: Var, slices: Any, y: VarLike, op: str = "void") -> Var:
    """A new Var: `x` with `y` at `slices`. An `op` such as "add" combines instead of replacing."""
    y, op = _written("setitem", x, y), _write_op("setitem", op)
    is_mask = isinstance(slices, tensor.Var) and slices._stored.type.dtype is BOOL
    if is_mask and op == "set" and (not isinstance(y, TensorBase) or y._stored.type.size == 1):
        # One value for all needs no positions, so nothing has to be computed now.
        resolve([MaskOf(tuple(slices.shape))], x.shape)
        mask = slices.reshape(slices.shape + (1,) * (x.ndim - slices.ndim))
        return masked_fill(x, mask, y.reshape(1) if isinstance(y, tensor.Var) else y)
    key, lookups = _parse(x, slices)
    return record(indexing.update, x, y, *lookups, key=key, op=op)


@pure
def write(x: Var, slices: Any, value: VarLike) -> None:
    """`x[slices] = value`. If `x` is `parent[i]`, the write reaches `parent` too."""
    with LOCK:
        _write(x, slices, value)


def _write(x: Var, slices: Any, value: VarLike) -> None:
    results = [(x, setitem(x, slices, value))]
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
            results.append((parent, setitem(parent, path, value)))
    for target, result in results:
        target._assign(result)
        target._element_writes += 1


def masked_fill(x: VarLike, mask: VarLike, value: VarLike) -> Var:
    """`value`, in the dtype of `x`, where `mask` is not zero; elsewhere `x`."""
    x = as_var(x)
    return record(indexing.masked_fill, x, as_var(mask), _written("masked_fill", x, value))


def gather(x: VarLike, dim: int, index: VarLike) -> Var:
    """out[i, j] = x[i, index[i, j]] for `dim` 1, and likewise for other axes."""
    return record(indexing.gather, as_var(x), as_var(index), axis=operator.index(dim))


def scatter(x: VarLike, dim: int, index: VarLike, src: VarLike, reduce: str = "void") -> Var:
    """A new Var: `x`, with src[i, j] at [i, index[i, j]] for `dim` 1. `reduce` combines them."""
    x = as_var(x)
    return record(
        indexing.scatter,
        x,
        as_var(index),
        _written("scatter", x, src),
        axis=operator.index(dim),
        op=_write_op("scatter", reduce),
    )


def _along(who: str, x: Var, dim: int, positions: Any) -> tuple[Any, ...]:
    return (slice(None),) * axis_in(who, x, dim) + (positions,)


def index_select(input: VarLike, dim: int, indices: VarLike) -> Var:
    """The slices along `dim` that `indices` lists."""
    x = as_var(input)
    return getitem(x, _along("index_select", x, dim, indices))


def index_fill(x: Var, dim: int, indexs: VarLike, val: VarLike) -> Var:
    """`x` with `val` in the slices along `dim` that `indexs` lists."""
    return setitem(x, _along("index_fill", x, dim, indexs), val)


def index_add(x: Var, dim: int, index: VarLike, tensor: VarLike) -> Var:
    """`x` with each slice of `tensor` along `dim` added to the one that `index` names."""
    return setitem(x, _along("index_add", x, dim, index), tensor, "add")
