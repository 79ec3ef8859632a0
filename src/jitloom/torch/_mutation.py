"""Writing to a tensor: who may, who must be told, and how it is undone if a check fails."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple
from weakref import ref

from jitloom._engine.errors import GradientError, ShapeError
from jitloom._engine.ir.capture import CAPTURES
from jitloom._engine.runtime.faults import UNDO_LOG
from jitloom._engine.runtime.lock import LOCK
from jitloom._engine.runtime.value import PENDING_CHECKS, Value, next_serial
from jitloom._engine.tensor.mode import CONTEXT
from jitloom._engine.tensor.records import STOPPED, GradNode, Leaf
from jitloom._engine.tensor.slice_loop import SliceLoop, before_write
from jitloom._engine.tensor.storage import Storage, adopt, write_into
from jitloom._engine.tensor.upkeep import LIVE_TENSORS
from jitloom.torch import _tensor
from jitloom.torch._aliasing import (
    base_of,
    borrowed_view,
    is_borrowed,
    make_stale,
    point_at,
    set_grad_fn,
)
from jitloom.torch._layout import Layout
from jitloom.torch._steps import put_back

if TYPE_CHECKING:
    from jitloom.torch._tensor import Tensor


def give_history(x: Tensor, source: Tensor) -> None:
    """`x` has been given the elements of `source` already."""
    if x._view is None:
        set_grad_fn(x, source._grad_fn)
    else:
        store(x, source, 0)


def check_writable(x: Tensor) -> None:
    if CONTEXT.grad_enabled and Leaf in (type(x._grad_fn), type(base_of(x)._grad_fn)):
        what = "a leaf Variable" if type(x._grad_fn) is Leaf else "a view of a leaf Variable"
        raise GradientError(
            f"An in-place operation cannot change {what} that requires grad.",
            hint="Do it under torch.no_grad(), or on a clone().",
        )


def check_no_overlap(x: Tensor) -> None:
    layout = x._layout
    if layout is not None and 0 in layout.strides and 0 not in layout.shape:
        pairs = zip(layout.shape, layout.strides, strict=True)
        if any(extent > 1 and stride == 0 for extent, stride in pairs):
            raise ShapeError(
                "An in-place operation cannot write to a tensor whose elements share memory.",
                hint="Use a clone() of the expanded tensor.",
            )


def store(x: Tensor, new: Tensor, since: int) -> None:
    """Write `new`, which has the type of `x`.

    The ops that were recorded before the serial `since` saw the old elements. 0 stands for now.
    """
    with LOCK:
        _store(x, new, since)


def _store(x: Tensor, new: Tensor, since: int) -> None:
    root = base_of(x)
    before_write(root._storage)
    is_tracked = CONTEXT.grad_enabled and not (new._grad_fn.stopped and root._grad_fn.stopped)
    array = None if is_tracked or root is x or not is_borrowed(x) else borrowed_view(x)
    if array is not None:
        write_into(array, new._storage.value)
        _changed(root, since)
        return
    if x._view is not None:
        new = put_back(_tensor.Tensor, root, x._view.ops, new)
    rebind(root, new._storage.value, since)
    if is_tracked:
        set_grad_fn(root, new._grad_fn)


def rebind(root: Tensor, value: Value, since: int) -> None:
    cell = root._storage
    if type(cell) is not Storage:
        adopt(cell)
    old, cell.value = cell.stored, value
    before = _Before.of(root) if PENDING_CHECKS and UNDO_LOG.is_logging else None
    # The oldest root is the likeliest to outlive the write: `p`, rather than `p.data`.
    oldest = _changed(root, since)
    value.holder = holder = ref(oldest)
    LIVE_TENSORS.recent.append(holder)
    if before is not None:
        UNDO_LOG.log(_undo_write, oldest, value, old, before)


class _Before(NamedTuple):
    """What a write changes beside the elements."""

    root: ref[Tensor]
    record: GradNode
    version: int
    overwritten: list[tuple[GradNode, int]]

    @classmethod
    def of(cls, root: Tensor) -> _Before:
        records = [x._grad_fn for x in (root._alias_set.living() if root._alias_set else (root,))]
        marks = [(record, record.overwritten) for record in records]
        return cls(ref(root), root._grad_fn, root._storage.version, marks)


def _undo_write(x: Tensor, new: Value, old: Value, before: _Before) -> None:
    if x._stored is not new:
        return
    rebind(x, old, 0)
    x._storage.version = before.version
    for record, serial in before.overwritten:
        record.overwritten = serial
    if (root := before.root()) is not None and root._grad_fn is not before.record:
        set_grad_fn(root, before.record)


def _undo_pointing(x: Tensor, new: Value, old: Value, layout: Layout | None) -> None:
    if base_of(x)._stored is new:
        point_at(x, _tensor.Tensor._of(old, STOPPED))
        x._layout = layout


def repoint(x: Tensor, source: Tensor) -> None:
    """`point_at`, for a tensor that has had elements."""
    with LOCK:
        if PENDING_CHECKS and not CAPTURES:
            UNDO_LOG.log(_undo_pointing, x, base_of(source)._stored, x._storage.value, x._layout)
        point_at(x, source)


def _changed(root: Tensor, since: int) -> Tensor:
    """Tell everyone who shares the root's cell, and return the oldest of its roots."""
    root._storage.version += root._counts_writes
    members = [root] if root._alias_set is None else root._alias_set.living()
    for member in members:
        view = member._view
        is_current = view is None or view.base_serial == view.base._grad_fn.serial
        if root._counts_writes and is_current and member._grad_fn is not STOPPED:
            member._grad_fn.overwritten = since or next_serial()
        if view is not None:
            make_stale(member)
    return base_of(members[0])


def slice_loop(randomness: str, mapped: list[Tensor]) -> SliceLoop:
    return SliceLoop(randomness, [root._storage for x in mapped for root in x._bases()])
