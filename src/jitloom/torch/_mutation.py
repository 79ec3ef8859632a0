"""In-place writes: which are allowed, how aliases see them, and their undo if a check fails."""

from __future__ import annotations

from typing import NamedTuple
from weakref import ref

from jitloom._engine.errors import GradientError, ShapeError
from jitloom._engine.ir.capture import CAPTURES
from jitloom._engine.purity import intrinsic
from jitloom._engine.runtime.checks import PENDING_CHECKS, UNDO_LOG
from jitloom._engine.runtime.value import LOCK, Value, next_serial
from jitloom._engine.tensor.mode import CONTEXT
from jitloom._engine.tensor.records import STOPPED, GradNode, Leaf
from jitloom._engine.tensor.slice_loop import before_write
from jitloom._engine.tensor.storage import adopt, write_into
from jitloom._engine.tensor.upkeep import LIVE_TENSORS
from jitloom.torch._aliasing import (
    StridedTensor,
    base_of,
    borrowed_view,
    is_borrowed,
    make_stale,
    point_at,
    set_grad_fn,
)
from jitloom.torch._layout import Layout
from jitloom.torch._steps import put_back


@intrinsic
def check_writable(x: StridedTensor) -> None:
    if CONTEXT.grad_enabled and Leaf in (type(x._grad_fn), type(base_of(x)._grad_fn)):
        what = "a leaf Variable" if type(x._grad_fn) is Leaf else "a view of a leaf Variable"
        raise GradientError(
            f"An in-place operation cannot change {what} that requires grad.",
            hint="Do it under torch.no_grad(), or on a clone().",
        )


@intrinsic
def check_no_overlap(x: StridedTensor) -> None:
    layout = x._layout
    if layout is not None and 0 in layout.strides and 0 not in layout.shape:
        pairs = zip(layout.shape, layout.strides, strict=True)
        if any(extent > 1 and stride == 0 for extent, stride in pairs):
            raise ShapeError(
                "An in-place operation cannot write to a tensor whose elements share memory.",
                hint="Use a clone() of the expanded tensor.",
            )


@intrinsic
def store(x: StridedTensor, new: StridedTensor, since: int = 0) -> None:
    """Write `new`, which has the type of `x`.

    The ops that were recorded before the serial `since` saw the old elements. 0 stands for now.
    """
    with LOCK:
        base = base_of(x)
        before_write(base._storage)
        is_tracked = CONTEXT.grad_enabled and not (new._grad_fn.stopped and base._grad_fn.stopped)
        array = None if is_tracked or base is x or not is_borrowed(x) else borrowed_view(x)
        if array is not None:
            write_into(array, new._storage.value)
            _mark_written(base, since)
            return
        if (saved := new._grad_fn.storages) and new._grad_fn.serial == since:
            # An in-place op has saved a copy of `x`, and its output now lies there.
            moves = {x._storage: None, new._storage: x._storage}
            new._grad_fn.storages = [moves.get(each, each) for each in saved]
        if x._view is not None:
            new = put_back(x._plain, base, x._view.ops, new)
        rebind(base, new._storage.value, since)
        if is_tracked:
            set_grad_fn(base, new._grad_fn)


@intrinsic
def rebind(base: StridedTensor, value: Value, since: int = 0) -> None:
    storage = base._storage
    before = None
    if PENDING_CHECKS and UNDO_LOG.is_logging:
        before = _Before(ref(base), base._grad_fn, storage.version, storage.written_at)
    if storage.backing is None or (adopt(storage) and storage.backing is None):
        old, storage.stored = storage.stored, value
    else:
        old, storage.value = storage.stored, value
    # The oldest base is the likeliest to outlive the write: `p`, rather than `p.data`.
    oldest = _mark_written(base, since)
    value.holder = holder = ref(oldest)
    LIVE_TENSORS.recent.append(holder)
    if before is not None:
        UNDO_LOG.log(_undo_write, oldest, value, old, before)


def _mark_written(base: StridedTensor, since: int) -> StridedTensor:
    """Count the write and invalidate the views. Returns the oldest base of the alias set."""
    storage = base._storage
    storage.touched_at = since or next_serial()
    if base._counts_writes:
        storage.version += 1
        storage.written_at = storage.touched_at
    if base._alias_set is None:
        return base
    members: list[StridedTensor] = base._alias_set.living()
    for member in members:
        if member._view is not None:
            make_stale(member)
    return base_of(members[0])


class _Before(NamedTuple):
    """What a write changes beside the elements."""

    base: ref[StridedTensor]
    grad_fn: GradNode
    version: int
    written_at: int


def _undo_write(x: StridedTensor, new: Value, old: Value, before: _Before) -> None:
    if x._stored is not new:
        return
    rebind(x, old)
    x._storage.version, x._storage.written_at = before.version, before.written_at
    if (base := before.base()) is not None and base._grad_fn is not before.grad_fn:
        set_grad_fn(base, before.grad_fn)


@intrinsic
def repoint(x: StridedTensor, source: StridedTensor) -> None:
    """`point_at`, for a tensor that has had elements, which the tape may have saved."""
    with LOCK:
        if PENDING_CHECKS and not CAPTURES:
            UNDO_LOG.log(_undo_repoint, x, base_of(source)._stored, x._storage.value, x._layout)
        x._storage.moved_tensor, base_of(x)._storage.touched_at = ref(x), next_serial()
        point_at(x, source)


def _undo_repoint(x: StridedTensor, new: Value, old: Value, layout: Layout | None) -> None:
    if base_of(x)._stored is new:
        point_at(x, x._plain._of(old, STOPPED))
        x._layout = layout
