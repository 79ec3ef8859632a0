"""Aliasing and in-place writes, on top of immutable values.

A *base* owns a storage, and `detach` makes further bases of the same one. A *view* is a base and
the view ops that lead from it. All of these form an *alias set*. A write to any of them rebinds the
storage to a new value, and leaves the views *stale*: each applies its ops again when it is next
read. The views of borrowed memory are always stale. A write is undone if a pending check fails.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from math import prod
from typing import Any, ClassVar, NamedTuple, NoReturn, Self, TypeVar
from weakref import ref

from numpy.typing import NDArray

from jitloom._engine.backends.base import LOCK
from jitloom._engine.errors import GradientError, ShapeError
from jitloom._engine.ir.call import CALLS
from jitloom._engine.ir.capture import CAPTURES
from jitloom._engine.ir.dtypes import DType
from jitloom._engine.ir.node import ArrayType, Shape, concrete_type
from jitloom._engine.ops.indexing import select
from jitloom._engine.ops.shapes import reshape
from jitloom._engine.purity import intrinsic
from jitloom._engine.runtime.batched import TRANSFORMS, check_write
from jitloom._engine.runtime.checks import PENDING_CHECKS, UNDO_LOG
from jitloom._engine.runtime.value import Value, from_numpy, host_array, is_on_host, next_serial
from jitloom._engine.tensor.base import TensorBase
from jitloom._engine.tensor.context import CONTEXT, PLACEMENT, carries_tangent
from jitloom._engine.tensor.flushing import LIVE_TENSORS
from jitloom._engine.tensor.layout import Layout, dense, is_dense
from jitloom._engine.tensor.numpy_views import ViewOp, numpy_view
from jitloom._engine.tensor.read_only import ReadOnly
from jitloom._engine.tensor.storage import (
    Borrowed,
    Storage,
    adopt,
    is_copied_alone,
    placeholder_value,
    references,
    reshape_in_place,
    write_into,
)
from jitloom._engine.tensor.tape import STOPPED, GradNode, Leaf
from jitloom._engine.tensor.view_ops import (
    NEGATION,
    ViewSpec,
    apply_view,
    apply_views,
    write_back,
)

_new = object.__new__
_new_tuple = tuple.__new__  # three times as quick as a named tuple's own constructor
_LONGEST_RUN = 1 << 16
_LARGEST_PART = 1 << 10


class View(NamedTuple):
    base: Any
    ops: tuple[ViewOp, ...]
    base_serial: int
    """The serial of the base's `grad_fn` that the view's own stems from."""


class ComplexOperandError(NotImplementedError):
    """Raised by reading a complex tensor as a real one. Ops that take both catch it."""


class _ComplexParts:
    """The backing of a complex tensor, whose elements are in its parts."""

    def read(self, *_: object) -> NoReturn:
        raise ComplexOperandError("jitloom does not have this operation for complex tensors yet.")

    write = read


@intrinsic
class StridedTensor(TensorBase):
    """A tensor that has strides, and may share its storage with others."""

    _plain: ClassVar[Any]
    """The front end's class for new tensors, which is not a user's subclass."""

    _instance_dict: dict[str, Any]
    """The real `__dict__`, since a front end may show only the user's part under that name."""

    # Most tensors keep these defaults, and so never pay for setting them.
    _view: View | None = None
    _alias_set: AliasSet | None = None
    _layout: Layout | None = None
    _parts: tuple[Self, Self] | None = None
    """Of a complex tensor: the real and the imaginary part, which hold all of its state."""
    _counts_writes = True
    """False for an alias whose writes do not count in the storage's version."""

    @classmethod
    def _from_parts(cls, real: Any, imaginary: Any) -> Self:
        self = _new(cls)
        self._storage = Storage(placeholder_value(real._stored.type), _ComplexParts())
        self._grad_fn, self._parts, self._layout = STOPPED, (real, imaginary), real._layout
        return self

    def _strided(self) -> Layout:
        return self._layout or dense(self._storage.stored.type.shape, False)

    def _grad_node(self) -> GradNode:
        """`_grad_fn`, which for a view must first follow what has been written to its base."""
        view = self._view
        if view is not None and view.base._grad_fn.serial != view.base_serial:
            return self._tracked()[1]
        return self._grad_fn if self._parts is None else self._parts[0]._grad_node()

    def _on_host(self) -> NDArray[Any] | None:
        return host_view(self)

    def _bases(self) -> list[Self]:
        """One for each part."""
        return [base_of(self)] if self._parts is None else [*map(base_of, self._parts)]


StridedTensor._instance_dict = vars(StridedTensor)["__dict__"]


def dict_attribute(obj: object) -> str:
    """The name under which any object has the dict that holds all of its attributes."""
    return "_instance_dict" if issubclass(type(obj), StridedTensor) else "__dict__"


def instance_dict(obj: object) -> dict[str, Any]:
    found: dict[str, Any] = object.__getattribute__(obj, dict_attribute(obj))
    return found


S = TypeVar("S", bound=StridedTensor)


@intrinsic
def set_grad_fn(x: StridedTensor, node: GradNode) -> None:
    x._grad_fn = node
    if node is not STOPPED:
        node.owner = ref(x)
        if x._on_new_grad_fn is not None:
            x._on_new_grad_fn(node)


# Alias sets


@intrinsic
class AliasSet:
    """The bases of one storage and their views, held weakly."""

    __slots__ = ("has_views", "limit", "members")

    def __init__(self, first: StridedTensor) -> None:
        self.members: list[Callable[[], Any]] = [ref(first)]
        self.limit = 32
        self.has_views = False
        """Whether any view has ever joined."""

    def living(self) -> list[Any]:
        """Oldest first. Those that have since been given other storage are left out."""
        with LOCK:  # others may append meanwhile, without it
            count = len(self.members)
            found = [
                x
                for member in self.members[:count]
                if (x := member()) is not None and base_of(x)._alias_set is self
            ]
            self.members[:count], self.limit = [*map(ref, found)], 2 * len(found) + 32
        return found


@intrinsic
def base_of(x: S) -> S:
    return x if x._view is None else x._view.base


@intrinsic
def aliases(x: S) -> list[S]:
    """The living members of its alias set, itself included."""
    base = base_of(x)
    return [base] if base._alias_set is None else base._alias_set.living()


@intrinsic
def has_aliases(x: StridedTensor) -> bool:
    if x._view is not None or x._storage.backing is not None:
        return True
    return x._alias_set is not None and len(x._alias_set.living()) > 1


@intrinsic
def negations(x: StridedTensor) -> int:
    """How often a view negates its base's elements, or their imaginary parts."""
    view = (x._parts[1] if x._parts else x)._view
    return 0 if view is None else view.ops.count(NEGATION)


def _join(base: StridedTensor, newcomer: StridedTensor) -> AliasSet:
    found = base._alias_set
    if found is None:
        made = AliasSet(base)
        found = base._alias_set = base._alias_set or made  # another thread may have been quicker
    elif len(found.members) > found.limit and LOCK.acquire(blocking=False):
        try:  # a thread that only slices must not wait for another's flush
            found.living()
        finally:
            LOCK.release()
    found.members.append(ref(newcomer))
    return found


# Stale views


class _StaleView:
    """The backing of a view whose ops are still to be applied, or are to be applied again."""

    __slots__ = ("tensor",)

    def __init__(self, x: StridedTensor) -> None:
        self.tensor: Callable[[], Any] = ref(x)

    def read(self, storage: Storage) -> Value:
        with LOCK:
            return _refresh(self.tensor(), storage) if storage.backing is self else storage.value

    def write(self, storage: Storage, value: Value) -> None:
        self.tensor()._rebind(value, STOPPED)


def make_stale(x: StridedTensor) -> None:
    storage = x._storage
    if storage.backing is None:  # dropping the old value lets its memory be reused
        storage.backing, storage.stored = _StaleView(x), placeholder_value(storage.stored.type)


@intrinsic
def invalidate_views(base: StridedTensor) -> None:
    """Before others get at the base's memory: its views must not keep a value of their own."""
    if base._alias_set is not None and base._alias_set.has_views:
        for member in base._alias_set.living():
            if member._view is not None:
                make_stale(member)


def _refresh(x: Any, storage: Storage) -> Value:
    base = x._view.base
    type, whole = storage.stored.type, base._storage.stored.type
    is_large = 2 * type.size >= whole.size
    is_plain = base._storage.backing is None or adopt(base._storage, may_copy=is_large)
    del base  # whose references are counted next
    if is_plain and type.size == whole.size and _take_over_storage(x):
        return storage.stored
    base, ops, base_serial = x._view
    has_new_grad_fn = base._grad_fn.serial != base_serial
    if is_plain:
        is_copied = _is_cheap_to_copy(base._storage.stored, type.size)
    else:
        is_copied = is_copied_alone(type, whole)
    array = host_view(x) if is_copied and not has_new_grad_fn else None
    if array is not None:
        value = from_numpy(array, type.dtype, PLACEMENT.device, base._storage.stored.site)
    else:
        enabled, CONTEXT.grad_enabled = CONTEXT.grad_enabled, has_new_grad_fn
        try:
            value, node = apply_views(x._plain, base, ops)._tracked()
        finally:
            CONTEXT.grad_enabled = enabled
        if has_new_grad_fn:
            x._view = View(base, ops, base._grad_fn.serial)
            set_grad_fn(x, node)
    if base._storage.backing is None:
        storage.stored, storage.backing = value, None
    return value


def _take_over_storage(x: Any) -> bool:
    """Make a base of a view that only reshapes a storage that nothing else has: a loaded weight."""
    if CAPTURES or references([x._view.base]) > 1:
        return False
    (base, ops, _), own = x._view, x._storage
    is_reshaped = all(op in (reshape, select) for op, _ in ops) and is_dense(*base._strided()[:2])
    is_only_user = base._grad_fn.stopped and len(aliases(base)) == 2
    is_unsaved = references([base._storage]) == 2  # by `base` and `own`, and not by the tape
    if not (is_reshaped and is_only_user and is_unsaved):
        return False
    if not reshape_in_place(base._storage, own.stored.type):
        return False
    x._storage, x._counts_writes = base._storage, base._counts_writes
    x._view = x._alias_set = None
    own.stored, own.backing, own.view_ops = x._stored, None, ()  # for whoever still reads it
    return True


# Making views


def _unrecorded(kind: type[S], type: ArrayType) -> S:
    x = _new(kind)
    x._storage, x._grad_fn = Storage(placeholder_value(type)), STOPPED
    return x


@intrinsic
def attach_view(x: StridedTensor, base: StridedTensor, ops: tuple[ViewOp, ...]) -> None:
    """Make `x`, which has the right value and `grad_fn` already, a view of `base`."""
    x._view = _new_tuple(View, (base, ops, base._grad_fn.serial))
    own, shared = x._storage, base._storage
    own.base, own.view_ops = shared, ops
    _join(base, x).has_views = True
    if shared.backing is not None:
        make_stale(x)


def _is_cheap_to_copy(whole: Value, size: Any) -> bool:
    """Whether a view is a small part of an array on the host, or a run of positions or tokens.

    Its copy is an input like any other, so neither a call nor a plan depends on where it lay.
    """
    if whole.call is not None or CAPTURES:
        return False
    type: Any = whole.type
    if type.dtype.is_integer and len(type.shape) == 1:
        return size < type.size and size <= _LONGEST_RUN and is_on_host(whole)
    return size <= _LARGEST_PART and 4 * size <= type.size and is_on_host(whole)


def _can_defer(x: StridedTensor, whole: Value, spec: ViewSpec) -> bool:
    """Whether to put off recording a view of `x`, which may then be read on the host instead.

    Recording a position that the engine has not seen takes ten times as long, and a data set's
    rows are all at such positions.
    """
    if whole.call is not None or CAPTURES:
        return False
    (op, attributes), layout = spec
    is_stale = x._storage.backing is not None
    if is_stale or (op is select and (op, attributes, x._storage.stored.type) not in CALLS):
        return is_on_host(whole)
    return op is select and _is_cheap_to_copy(whole, prod(layout.shape))


@intrinsic
def make_view(x: S, spec: ViewSpec) -> S:
    """The view of `x` that one more view op leads to."""
    kind: type[S] = x._plain
    if x._parts is not None:
        return kind._from_parts(*[make_view(part, spec) for part in x._parts])
    op, layout = spec
    base, ops = (x, (op,)) if x._view is None else (x._view.base, (*x._view.ops, op))
    is_untracked, storage = x._grad_fn.stopped and base._grad_fn.stopped, base._storage
    if is_untracked and (storage.backing is not None or _can_defer(x, storage.stored, spec)):
        result = _unrecorded(kind, concrete_type(layout.shape, storage.stored.type.dtype))
        result._storage.backing = _StaleView(result)
    else:
        result = apply_view(kind, x, op)
    result._layout = layout
    attach_view(result, base, ops)
    return result


@intrinsic
def same_view(x: S, base: S) -> S:
    """What the view `x` is of its own base, of another that does not require grad."""
    assert x._view is not None
    result: S = _unrecorded(x._plain, x._stored.type)
    result._layout = x._layout
    attach_view(result, base, x._view.ops)
    make_stale(result)
    return result


def _new_base(x: S, node: GradNode) -> S:
    """An alias that takes over the views of `x`, which is about to leave its storage."""
    base: S = detached(x, x._plain)
    base._grad_fn = node
    for member in aliases(base):
        if member._view is not None and member._view.base is x:
            member._view = View(base, member._view.ops, node.serial)
    return base


def _copy_view(x: StridedTensor, source: StridedTensor, base: StridedTensor) -> None:
    assert source._view is not None
    x._storage, x._alias_set, x._layout = Storage(source._stored), None, source._layout
    attach_view(x, base, source._view.ops)
    if source._storage.backing is not None:
        make_stale(x)


@intrinsic
def share_storage(x: StridedTensor, source: StridedTensor) -> None:
    """Make `x` another name for the elements of `source`, but not for its `grad_fn`."""
    if x._alias_set is not None:
        _new_base(x, STOPPED)
    if source._view is not None:
        _copy_view(x, source, detached(source._view.base, x._plain))
        return
    x._storage, x._layout, x._view, x._alias_set = source._storage, source._layout, None, None
    x._alias_set = _join(source, x)
    if x._storage.stored.call is not None:
        LIVE_TENSORS.recent.append(ref(x))
        if type(x) is not x._plain:  # a Parameter outlives what it is made of
            x._stored.holder = ref(x)


@intrinsic
def become_view(x: S, view_of: Callable[[S], S]) -> None:
    """Turn `x` into a view of its former self, as `unsqueeze_` does."""
    _, node = x._tracked()
    result = view_of(x if x._view else _new_base(x, STOPPED if type(node) is Leaf else node))
    _copy_view(x, result, base_of(result))
    if CONTEXT.grad_enabled:
        set_grad_fn(x, result._grad_fn)


@intrinsic
def retyped(x: StridedTensor, kind: type[S]) -> S:
    """A tensor of the class `kind` that takes the place of `x`, which nobody else may hold."""
    result, node = _new(kind), x._grad_node()
    result._instance_dict.update(x._instance_dict, _alias_set=None)
    if x._parts is not None:
        result._storage, node = x._storage, STOPPED
    elif x._view is None:
        share_storage(result, x)
    else:
        _copy_view(result, x, x._view.base)
        LIVE_TENSORS.recent.append(ref(result))
    set_grad_fn(result, node)
    return result


@intrinsic
def detached(x: StridedTensor, kind: type[S]) -> S:
    result = _new(kind)
    result._grad_fn = STOPPED
    share_storage(result, x)
    return result


@intrinsic
def with_grad_fn(x: S, node: GradNode) -> S:
    """A tensor with the elements of `x`, and a `grad_fn` that is not that of `x` or its base."""
    kind: type[S] = x._plain
    if x._view is not None:
        return kind._of(x._storage.value, node)
    result = detached(x, kind)
    set_grad_fn(result, node)
    return result


# Elements on the host


@intrinsic
def borrowing(kind: type[S], array: NDArray[Any], dtype: DType) -> S:
    """A tensor whose elements are those of `array`."""
    x = _unrecorded(kind, concrete_type(array.shape, dtype))
    x._storage.backing = Borrowed(array, writes_through=True)
    x._layout = _numpy_layout(array.shape, array.strides, array.itemsize)
    return x


@lru_cache(maxsize=1024)
def _numpy_layout(shape: Shape, byte_strides: Shape, itemsize: int) -> Layout:
    return Layout(shape, tuple([stride // itemsize for stride in byte_strides]), 0, True)


@intrinsic
def is_borrowed(x: StridedTensor) -> bool:
    """Whether others reach its memory, so that a write must be made at once."""
    storage = base_of(x)._storage
    return storage.backing is not None and not adopt(storage)


@intrinsic
def borrowed_view(x: StridedTensor) -> NDArray[Any] | None:
    """The elements of `x` within the NumPy array that its base borrows, if it does."""
    base, ops, _ = x._view or (x, (), 0)
    backing = base._storage.backing
    return numpy_view(backing.array.view(), ops) if type(backing) is Borrowed else None


@intrinsic
def host_view(x: StridedTensor) -> NDArray[Any] | None:
    """The elements of a real tensor, to read at once, if that takes no flush and no transfer."""
    if CAPTURES:
        return None
    base, ops, _ = x._view or (x, (), 0)
    if type(backing := base._storage.backing) is Borrowed:
        whole = backing.array
    elif is_on_host(value := base._storage.stored):
        whole = host_array(value)
    else:
        return None
    return numpy_view(whole, ops) if ops else whole


# In-place writes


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
        is_tracked = CONTEXT.grad_enabled and not (new._grad_fn.stopped and base._grad_fn.stopped)
        if TRANSFORMS:
            check_write(base._storage, new._storage.value)
            if not is_tracked and type(base._grad_fn) is not Leaf:
                is_tracked = carries_tangent([new._grad_fn, base._grad_fn])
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
            new = write_back(x._plain, base, x._view.ops, new)
        rebind(base, new._storage.value, since)
        if is_tracked:
            set_grad_fn(base, new._grad_fn)


@intrinsic
def rebind(base: StridedTensor, value: Value, since: int = 0) -> None:
    storage = base._storage
    if TRANSFORMS:
        check_write(storage, value)
    before = None
    if PENDING_CHECKS and UNDO_LOG.is_logging:
        before = ref(base), base._grad_fn, storage.version, storage.written_at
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


def _undo_write(x: StridedTensor, new: Value, old: Value, before: tuple[Any, ...]) -> None:
    """`before` has what the write changed beside the elements."""
    if x._stored is new:
        rebind(x, old)
        written, grad_fn, x._storage.version, x._storage.written_at = before
        if (base := written()) is not None and base._grad_fn is not grad_fn:
            set_grad_fn(base, grad_fn)


@intrinsic
def set_data(x: StridedTensor, source: StridedTensor) -> None:
    """`share_storage`, for a tensor that has had elements, which the tape may have saved."""
    if TRANSFORMS:
        check_write(base_of(x)._storage, source._storage.value)
    if type(x._storage.backing) is ReadOnly:
        x._storage.value = source._stored  # which raises
    with LOCK:
        if PENDING_CHECKS and not CAPTURES:
            UNDO_LOG.log(_undo_set_data, x, base_of(source)._stored, x._storage.value, x._layout)
        x._storage.moved_tensor, base_of(x)._storage.touched_at = ref(x), next_serial()
        share_storage(x, source)


def _undo_set_data(x: StridedTensor, new: Value, old: Value, layout: Layout | None) -> None:
    if base_of(x)._stored is new:
        share_storage(x, x._plain._of(old, STOPPED))
        x._layout = layout
