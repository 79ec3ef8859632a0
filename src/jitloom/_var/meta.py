"""The meta-operators that take index strings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, overload

from jitloom._engine.errors import IndexSyntaxError, ShapeError
from jitloom._engine.ir.index_parser import Tree, parse
from jitloom._engine.ops import elementwise, meta
from jitloom._engine.tensor.handle import TensorBase
from jitloom._var.recording import VarLike, as_var, ints, record
from jitloom._var.reductions import reduction_named

if TYPE_CHECKING:
    from jitloom._var.tensor import Var


def _parsed(who: str, x: Var, strings: Sequence[str]) -> tuple[Tree, ...]:
    if isinstance(strings, str) or not all(isinstance(text, str | int) for text in strings):
        raise TypeError(f"{who} expects a list of index strings, but got {strings!r}.")
    try:
        return tuple([parse(str(text)) for text in strings])
    except IndexSyntaxError as error:
        raise IndexSyntaxError(f"{who} of shape {x.shape}: {error}") from None


def _fill(overflow_value: float) -> float | None:
    return None if overflow_value == 0 else overflow_value


@overload
def reindex(
    x: VarLike,
    shape: Any,
    indexes: Sequence[str],
    overflow_value: float = 0,
    overflow_conditions: Sequence[str] = (),
    extras: Sequence[VarLike] = (),
) -> Var: ...
@overload
def reindex(
    x: VarLike,
    indexes: Sequence[Var],
    overflow_value: float = 0,
    overflow_conditions: Sequence[str] = (),
) -> Var: ...
def reindex(  # type: ignore[misc]
    x: VarLike, shape: Any = None, *args: Any, **keywords: Any
) -> Var:
    """out[i0, i1, ...] = x[indexes], or `overflow_value` where that falls outside `x`.

    Called as `reindex(x, shape, indexes, overflow_value=0, overflow_conditions=[], extras=[])`.
    `indexes` has one C expression for each axis of `x`, over the output's coordinates `i0`, `i1`,
    and so on. It may use `xshape0`, `yshape0`, and `@e0(...)`, an element of `extras[0]`. Where
    any of `overflow_conditions` is true, the output is `overflow_value` too.

    Given a list of Vars in place of `shape`, it is `reindex_var`.
    """
    if shape is None:
        return reindex_var(x, *args, **keywords)
    if "indexes" not in keywords and not (args and isinstance(args[0], Sequence)):
        return reindex_var(x, shape, *args, **keywords)
    return _reindex(x, shape, *args, **keywords)


def _reindex(
    x: VarLike,
    shape: Any,
    indexes: Sequence[str],
    overflow_value: float = 0,
    overflow_conditions: Sequence[str] = (),
    extras: Sequence[VarLike] = (),
) -> Var:
    x = as_var(x)
    return record(
        meta.reindex,
        x,
        _fill(overflow_value),
        *map(as_var, extras),
        shape=ints("reindex", shape),
        index=_parsed("reindex", x, indexes),
        overflow=_parsed("reindex", x, overflow_conditions),
    )


def reindex_var(
    x: VarLike,
    indexes: Sequence[Var],
    overflow_value: float = 0,
    overflow_conditions: Sequence[str] = (),
) -> Var:
    """out[i] = x[indexes[0][i], indexes[1][i], ...], with one index Var for each axis of `x`."""
    if not indexes or not all(isinstance(each, TensorBase) for each in indexes):
        raise TypeError(f"reindex needs a shape and index strings, or index Vars; got {indexes!r}.")
    shape = indexes[0].shape
    if any(each.shape != shape for each in indexes):
        shapes = [each.shape for each in indexes]
        raise ShapeError(f"reindex needs index Vars of one shape, but got shapes {shapes}.")
    point = ",".join(f"i{axis}" for axis in range(len(shape)))
    strings = [f"@e{number}({point})" for number in range(len(indexes))]
    return _reindex(x, shape, strings, overflow_value, overflow_conditions, indexes)


def reindex_reduce(
    y: VarLike,
    op: str,
    shape: Any,
    indexes: Sequence[str],
    overflow_conditions: Sequence[str] = (),
    extras: Sequence[VarLike] = (),
) -> Var:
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


def stop_fuse(x: Var) -> Var:
    """Make `x` be written to memory, so that nothing is fused across it. Returns `x`."""
    x.assign(record(elementwise.stop_fuse, x))
    x._unfused_version = x._storage.version
    return x
