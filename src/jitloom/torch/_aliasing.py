"""Mutable storage with views, made of immutable values.

A *root* owns a cell; `detach` makes further roots of the same cell. A *view* is a root and some
steps. Writing to any of them points the cell at a new value, and leaves the views stale: each takes
its steps again when it is next used. The views of NumPy's memory are always stale.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from math import prod
from sys import getrefcount
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import ref

from numpy.typing import NDArray

from jitloom._engine.ir.call import CALLS
from jitloom._engine.ir.capture import CAPTURES
from jitloom._engine.ir.dtypes import DType
from jitloom._engine.ir.node import ArrayType
from jitloom._engine.ops.indexing import select
from jitloom._engine.ops.shapes import reshape
from jitloom._engine.runtime.host import host_array, is_on_host
from jitloom._engine.runtime.lock import LOCK
from jitloom._engine.runtime.transfer import from_numpy
from jitloom._engine.runtime.value import Value
from jitloom._engine.tensor import storage
from jitloom._engine.tensor.mode import CONTEXT, PLACEMENT
from jitloom._engine.tensor.records import STOPPED, GradNode, Leaf
from jitloom._engine.tensor.storage import BorrowedCell, Storage, adopt, stand_in
from jitloom._engine.tensor.upkeep import LIVE_TENSORS
from jitloom.torch import _tensor
from jitloom.torch._layout import Layout
from jitloom.torch._steps import NEGATION, ViewOp, follow, follow_on_host, take

if TYPE_CHECKING:
    from jitloom.torch._tensor import Tensor
    from jitloom.torch._view_plans import ViewSpec


class View(NamedTuple):
    base: Tensor
    ops: tuple[ViewOp, ...]
    base_serial: int
    """The serial of the root's record that the view's own record stems from."""


_new_tuple = tuple.__new__  # three times as quick as a named tuple's own constructor
_array_type = lru_cache(maxsize=1024)(ArrayType)
_ONLY_IN_THE_VIEW = getrefcount([object()][0]) + 1
_LONGEST_RUN = 1 << 16


class AliasSet:
    """The tensors of one cell, held weakly."""

    __slots__ = ("limit", "members")

    def __init__(self, first: Tensor) -> None:
        self.members: list[Callable[[], Tensor | None]] = [ref(first)]
        self.limit = 32

    def living(self) -> list[Tensor]:
        """Oldest first. Those that have since been given other storage are left out."""
        with LOCK:  # others may append meanwhile, without it
            count = len(self.members)
            found = [x for member in self.members[:count] if (x := member()) is not None]
            found = [x for x in found if base_of(x)._alias_set is self]
            self.members[:count], self.limit = [ref(x) for x in found], 2 * len(found) + 32
        return found


def base_of(x: Tensor) -> Tensor:
    return x if x._view is None else x._view.base


def negations(x: Tensor) -> int:
    """How often a view negates its root's elements, or their imaginary parts."""
    view = (x._parts[1] if x._parts else x)._view
    return 0 if view is None else view.ops.count(NEGATION)


def has_aliases(x: Tensor) -> bool:
    if x._view is not None or type(x._storage) is not Storage:
        return True
    return x._alias_set is not None and len(x._alias_set.living()) > 1


def _join(root: Tensor, newcomer: Tensor) -> AliasSet:
    family = root._alias_set
    if family is None:
        made = AliasSet(root)
        family = root._alias_set = root._alias_set or made  # another thread may have been quicker
    elif len(family.members) > family.limit and LOCK.acquire(blocking=False):
        try:  # a thread that only slices must not wait for another's flush
            family.living()
        finally:
            LOCK.release()
    family.members.append(ref(newcomer))
    return family


class _StaleCell(Storage):
    """The cell of a view whose steps are still to be taken, or are to be taken again."""

    __slots__ = ()

    def _owner(self) -> Tensor:
        """A cell that changes class cannot gain a slot, so `shared` holds a weak reference."""
        return self.shared()  # type: ignore[operator,no-any-return]

    @property
    def value(self) -> Value:
        with LOCK:
            return self._refreshed() if type(self) is _StaleCell else self.stored

    @value.setter
    def value(self, value: Value) -> None:
        self._owner()._rebind(value, STOPPED)

    def _refreshed(self) -> Value:
        x = self._owner()
        assert x._view is not None
        root, steps, history = x._view
        has_new_history = root._grad_fn.serial != history
        type, whole = x._stored.type, root._stored.type
        is_small = 2 * type.size < whole.size  # type: ignore[operator]
        is_plain = adopt(root._storage, may_copy=not is_small)
        del root
        if is_plain and type.size == whole.size and _take_over_storage(x):
            return self.stored
        root = x._view.base
        is_copied = _is_short_run(root._stored, x._strided()) if is_plain else is_small
        array = host_view(x) if is_copied else None
        if array is not None and not has_new_history:
            value = from_numpy(array, x._stored.type.dtype, PLACEMENT.device)
        else:
            del array  # or the root would seem to share its elements still
            enabled, CONTEXT.grad_enabled = CONTEXT.grad_enabled, has_new_history
            try:
                value, record = follow(_tensor.Tensor, root, steps)._tracked()
            finally:
                CONTEXT.grad_enabled = enabled
        if has_new_history:
            x._view = View(root, steps, root._grad_fn.serial)
            set_grad_fn(x, record)
        if root._storage.__class__ is Storage:
            self.__class__ = Storage  # type: ignore[assignment]
            self.value = value
        return value


def _take_over_storage(x: Tensor) -> bool:
    """Make a root of a view that only reshapes storage that nothing else has: a loaded weight."""
    assert x._view is not None
    if CAPTURES or getrefcount(x._view.base) > _ONLY_IN_THE_VIEW:
        return False
    root, steps, _ = x._view
    family, old, cell = root._alias_set, root._storage, x._storage
    is_reshaped = all(op in (reshape, select) for op, _ in steps) and root.is_contiguous()
    is_only_user = root._grad_fn.stopped and family is not None and len(family.living()) == 2
    if not (is_reshaped and is_only_user and storage.reshape_in_place(old, cell.stored.type)):
        return False
    x._storage, x._view, x._alias_set, x._counts_writes = old, None, None, root._counts_writes
    cell.stored, cell.__class__ = old.stored, Storage  # for whoever is waiting to read it
    return True


def make_stale(x: Tensor) -> None:
    cell = x._storage
    if type(cell) is Storage:
        _await_read(x)  # first, since another thread may be reading it
        cell.stored = stand_in(cell.stored.type)  # the old value's memory can now be reused


def _await_read(x: Tensor) -> None:
    x._storage.shared, x._storage.__class__ = ref(x), _StaleCell  # type: ignore[assignment]


def set_grad_fn(x: Tensor, record: GradNode) -> None:
    x._grad_fn = record
    if record is not STOPPED:
        record.owner = ref(x)
        if x._retains_grad:
            x.retain_grad()


def _placeholder(type: ArrayType) -> Tensor:
    x = object.__new__(_tensor.Tensor)
    x._storage = cell = Storage()
    cell.value, cell.version, x._grad_fn = stand_in(type), 0, STOPPED
    return x


def _is_short_run(whole: Value, layout: Layout) -> bool:
    """Whether a view is of a few positions or tokens that are cheaper to copy than to record."""
    is_vector = len(whole.type.shape) == 1 and whole.type.dtype.is_integer
    return is_vector and is_on_host(whole) and prod(layout.shape) <= _LONGEST_RUN and not CAPTURES


def _can_wait(x: Tensor, whole: Value, plan: ViewSpec) -> bool:
    """Whether to put off recording a view of `x`, which may then be read on the host instead.

    Recording a position that the engine has not seen takes ten times as long, and a data set's
    rows are all at such positions.
    """
    (op, attributes), layout = plan
    is_waiting = type(x._storage) is not Storage
    if is_waiting or (op is select and (op, attributes, x._storage.value.type) not in CALLS):
        return is_on_host(whole) and not CAPTURES
    return _is_short_run(whole, layout)


def viewed(x: Tensor, plan: ViewSpec) -> Tensor:
    """The view of `x` that one more step leads to."""
    if x._parts is not None:
        return _tensor.Tensor._from_parts(*[viewed(part, plan) for part in x._parts])
    step, layout = plan
    if x._view is None:
        root = x
        steps: tuple[ViewOp, ...] = (step,)
    else:
        root, steps = x._view.base, (*x._view.ops, step)
    is_shared = type(root._storage) is not Storage
    is_untracked = x._grad_fn.stopped and root._grad_fn.stopped
    waits = is_untracked and (is_shared or _can_wait(x, root._storage.value, plan))
    if waits:
        result = _placeholder(_array_type(layout.shape, x._stored.type.dtype))
    else:
        result = take(_tensor.Tensor, x, step)
    result._view = _new_tuple(View, (root, steps, root._grad_fn.serial))
    result._layout = layout
    _join(root, result)
    if waits:
        _await_read(result)
    elif is_shared:
        make_stale(result)
    return result


def same_view(x: Tensor, root: Tensor) -> Tensor:
    """What the view `x` is of its own root, of another that has no history."""
    assert x._view is not None
    result = _placeholder(x._stored.type)
    result._view, result._layout = View(root, x._view.ops, STOPPED.serial), x._layout
    _join(root, result)
    _await_read(result)
    return result


def point_at(x: Tensor, source: Tensor) -> None:
    """Make `x` another name for the elements of `source`, but not for their history."""
    if x._alias_set is not None:  # its views stay with the old elements
        heir = detached(x, _tensor.Tensor)
        for member in x._alias_set.living():
            if member._view is not None and member._view.base is x:
                member._view = View(heir, member._view.ops, STOPPED.serial)
    x._layout = source._layout
    if source._view is None:
        x._storage, x._view, x._alias_set = source._storage, None, None
        x._alias_set = _join(source, x)
        if x._stored.call is not None:
            LIVE_TENSORS.recent.append(ref(x))
            if type(x) is not _tensor.Tensor:  # a Parameter outlives what it is made of
                x._stored.holder = ref(x)
        return
    root = detached(source._view.base, _tensor.Tensor)
    x._storage, x._alias_set = Storage(), None
    x._storage.value, x._storage.version = source._stored, 0
    x._view = View(root, source._view.ops, STOPPED.serial)
    _join(root, x)
    if type(source._storage) is not Storage:
        make_stale(x)


def become(x: Tensor, make_view: Callable[[Tensor], Tensor]) -> None:
    """Turn `x` into a view of its former self, as `unsqueeze_` does."""
    _, record = x._tracked()
    former = x
    if x._view is None:
        former = detached(x, _tensor.Tensor)
        former._grad_fn = STOPPED if type(record) is Leaf else record
        for member in former._alias_set.living() if former._alias_set else ():
            if member._view is not None and member._view.base is x:
                member._view = View(former, member._view.ops, former._grad_fn.serial)
    result = make_view(former)
    x._storage, x._alias_set = Storage(), None
    x._storage.value, x._storage.version = result._stored, 0
    x._view, x._layout = result._view, result._layout
    if CONTEXT.grad_enabled:
        set_grad_fn(x, result._grad_fn)
    if former is not x:
        _join(former, x)
    if type(result._storage) is not Storage:
        make_stale(x)


def detached(x: Tensor, kind: type[Tensor]) -> Tensor:
    result = object.__new__(kind)
    result._grad_fn = STOPPED
    point_at(result, x)
    return result


def with_grad_fn(x: Tensor, record: GradNode) -> Tensor:
    """A tensor with the elements of `x` and a history that is not that of `x` or its root."""
    if x._view is not None:
        return _tensor.Tensor._of(x._storage.value, record)
    result = detached(x, _tensor.Tensor)
    set_grad_fn(result, record)
    return result


def is_borrowed(x: Tensor) -> bool:
    """Whether others reach its memory, so that a write must be made at once."""
    cell = base_of(x)._storage
    return type(cell) is BorrowedCell and not adopt(cell)


def borrowed_view(x: Tensor) -> NDArray[Any] | None:
    """The elements of `x` within the NumPy array that its root shares, if it does."""
    cell = base_of(x)._storage
    if type(cell) is not BorrowedCell:
        return None
    return cell.shared.view() if x._view is None else follow_on_host(cell.shared, x._view.ops)


def host_view(x: Tensor) -> NDArray[Any] | None:
    """The elements of a real tensor, to read at once, if that takes no flush and no transfer."""
    if CAPTURES:
        return None
    root, steps, _ = x._view or (x, (), 0)
    if type(root._storage) is BorrowedCell:
        return follow_on_host(root._storage.shared, steps)
    value = root._stored
    return follow_on_host(host_array(value), steps) if is_on_host(value) else None


def release_views(root: Tensor) -> None:
    """Before others get at the root's memory: its views must not keep a value of their own."""
    for member in root._alias_set.living() if root._alias_set else ():
        if member._view is not None:
            make_stale(member)


def borrowing(array: NDArray[Any], dtype: DType) -> Tensor:
    """A tensor whose elements are those of `array`."""
    x = _placeholder(_array_type(array.shape, dtype))
    storage.borrow(x._storage, array)
    strides = tuple([stride // array.itemsize for stride in array.strides])
    x._layout = _new_tuple(Layout, (array.shape, strides, 0, True))
    return x
