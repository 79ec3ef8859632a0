"""Tensors that change between the forward and the backward pass.

Values are immutable, so the tape always has the forward pass's elements, where PyTorch's has the
tensors' memory. To give PyTorch's gradient or an error, a backward pass looks at their storages:

- After an in-place op, PyTorch raises. So does this where it is sure that PyTorch would.
- After a write that PyTorch does not count (through `.data`, NumPy, `data_ptr` or another process),
  PyTorch uses the new elements. So does this where its formula is the same, and raises otherwise.

Each op declares which of these applies to it, as its `Saves`.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any

from jitloom._engine.backends.base import META
from jitloom._engine.errors import GradientError
from jitloom._engine.ir.call import Call, call_for
from jitloom._engine.ir.capture import capturing, refuse_capture
from jitloom._engine.ops.traits import NO, OTHER, SAME, SAVES, Saved, Saves
from jitloom._engine.purity import impure, intrinsic
from jitloom._engine.runtime.pending import record
from jitloom._engine.runtime.value import Value, elements_of, from_numpy
from jitloom._engine.tensor.aliasing import S, StridedTensor
from jitloom._engine.tensor.context import CONTEXT, PLACEMENT
from jitloom._engine.tensor.flushing import compute
from jitloom._engine.tensor.numpy_views import ViewOp, numpy_view
from jitloom._engine.tensor.storage import Storage, is_copied_alone, same_bytes
from jitloom._engine.tensor.tape import STOPPED, GradNode, ancestry

_UNDECLARED = Saves()


def modified_in_place(who: str) -> GradientError:
    return GradientError(
        f"A tensor that the gradient of {who} needs has been modified by an inplace operation.",
        hint="Change a clone() of it, or use the operation that returns a new tensor.",
    )


def _as_view_of(view: Storage, storage: Storage, *ops: ViewOp) -> Storage:
    view.base, view.view_ops = storage.base or storage, (*storage.view_ops, *ops)
    return view


@impure
class Pinned(Storage):
    """The value that the function `who` saved, as a view of the storage that had it, if known."""

    def __init__(self, who: str, value: Value) -> None:
        super().__init__(value)
        self.who = who


@intrinsic
def saving(who: str, result: S, *tensors: StridedTensor) -> S:
    """`result`, for whose gradient PyTorch saves `tensors` rather than what its last op would."""
    for each in result._parts or (result,):
        if (node := each._grad_fn).step is not None:
            storages = [part._storage for x in tensors for part in x._parts or (x,)]
            node.storages = [_as_view_of(Pinned(who, x.value), x) for x in storages]
            if recorder := capturing():
                recorder.saved(who, node, [x.stored for x in node.storages])
    return result


@impure
class _Replayed(Storage):
    """Stands for the storages of all the nodes of one replay, which get theirs only if need be."""

    touched_at: Any = math.inf

    def __init__(self, known: dict[Value, Storage], oldest: int) -> None:
        self.known, self.oldest = known, oldest

    def bind(self, output: GradNode) -> bool:
        bases = [storage.base or storage for storage in self.known.values()]
        if not any(each.touched_at > output.serial or each.backing for each in bases):
            return False
        for node in ancestry([output], self.oldest):
            pinned = [each for each in node.storages if type(each) is Pinned]
            node.storages = pinned or [*map(self._find, (*(node.inputs or ()), *node.outputs))]
            for each in pinned:
                if storage := self._find(each.stored):
                    _as_view_of(each, storage)
        return True

    def _find(self, value: Any) -> Storage | None:
        if value is None or value in self.known or (call := _view_call(value)) is None:
            return self.known.get(value)
        whole = self._find(value.args[0])
        return whole and _as_view_of(Storage(value), whole, (call.op, call.attributes))


def note_replay(
    inputs: list[Any], values: list[Value], parents: list[GradNode], nodes: list[GradNode]
) -> None:
    """A compiled function has read `inputs`, with these values and nodes, and given out `nodes`."""
    oldest = max([parent.serial for parent in parents], default=0) + 1
    made = [node for node in nodes if node.serial >= oldest and node.step is not None]
    outputs = [x for node in made if (x := node.owner()) is not None]
    storages, values = [x._storage for x in inputs + outputs], values + [x._stored for x in outputs]
    if made:  # what the function itself has changed in place, it has accounted for
        pairs = zip(values, storages, strict=True)
        known = {v: x for v, x in pairs if (x.base or x).written_at < made[0].serial}
        for node in made:
            node.storages = (_Replayed(known, oldest), *node.storages)


def check_saved(path: Sequence[GradNode], active: Collection[GradNode]) -> None:
    """Before a backward pass crosses `path`: raise, or give its nodes the new elements."""
    is_taped = CONTEXT.grad_enabled  # then `_check` must drop the storages that do not count
    for node in reversed(path):
        for storage in node.storages:
            if storage is not None:
                base = storage.base or storage
                if base.touched_at > node.serial or base.backing is not None or is_taped:
                    _check(node, active)
                    break


def _check(node: GradNode, active: Collection[GradNode]) -> None:
    if type(replayed := node.storages[0]) is _Replayed and not replayed.bind(node):
        return
    call, count = node.step, len(node.parents)
    values = [*(node.inputs or ()), *node.outputs]
    for n, storage in enumerate(node.storages):
        if storage is None:
            continue
        base = storage.base or storage
        is_counted = base.written_at > node.serial  # then PyTorch raises, or has saved a copy
        is_touched = base.touched_at > node.serial or base.backing is not None
        if type(storage) is Pinned:
            if is_touched and base.written_at < node.serial:
                _require_same(storage.who, _current(storage), storage.stored)
        elif type(call) is not Call or (saved := _saved_as(call, n)) is NO:
            node.storages[n] = None
        elif is_counted:
            is_sure = (
                saved is SAME and not _may_copy(call, n) and n in positions_read(call, node, active)
            )
            if is_sure and (n >= count or not node.parents[n].stopped):
                raise modified_in_place(call.op.name)
        elif is_touched and _is_read(node, call, n, active):
            values[n] = _updated(node, call, n, values[n], saved)
            node.inputs, node.outputs = values[:count], values[count:]


def _saves(call: Call) -> Saves:
    return SAVES.get(call.op, _UNDECLARED)


def _saved_as(call: Call, position: int) -> Saved:
    saves, count = _saves(call), len(call.operands)
    if position >= count:
        own = call.outputs[position - count]
        return saves.output if position == count else OTHER if own and own.dtype.is_integer else NO
    own = call.operands[position]
    if own and own.dtype.is_float and (first := call.outputs[0]) and first.dtype is not own.dtype:
        return NO  # PyTorch saves a cast of it
    saved = saves.operands[min(position, len(saves.operands) - 1)]
    is_doubtful = saved is SAME and _may_copy(call, position) and own and len(own.shape) > 2
    return OTHER if is_doubtful else saved


def _may_copy(call: Call, position: int) -> bool:
    """A batched product reshapes its factors, which for some strides makes a copy."""
    ranks = [len(type.extents) for type in call.operands if type]
    return _saves(call).reshapes and position < len(call.operands) and max(ranks) > 2


def positions_read(call: Call, node: GradNode, active: Collection[GradNode]) -> tuple[int, ...]:
    """The positions, among its operands and then its outputs, of what the gradient reads."""
    wanted = tuple([parent in active for parent in node.parents])
    seeded = tuple([type is not None and type.dtype.is_float for type in call.outputs])
    return call.derivative(wanted, seeded).used


def _is_read(node: GradNode, call: Call, position: int, active: Collection[GradNode]) -> bool:
    """Where this gradient reads the output, PyTorch's may read an operand instead."""
    count, reads = len(node.parents), positions_read(call, node, active)
    if position in reads or position >= count:
        return True
    return count in reads and not node.parents[position].stopped


def _updated(node: GradNode, call: Call, position: int, old: Value, saved: Saved) -> Value:
    """The value that the gradient must read in the place of `old`."""
    refuse_capture("a gradient reads a tensor that has been written through .data")
    storage = node.storages[position]
    x = storage.moved_tensor and storage.moved_tensor()
    is_saved_as_view = position in _saves(call).as_views or _may_copy(call, position)
    if x is not None and position < len(node.parents) and not is_saved_as_view:
        parent = node.parents[position]
        # PyTorch saves the tensor itself, and so follows `x.data = ...`, unless it got an alias.
        may_be_alias = parent is STOPPED and 0 < storage.detached_at < node.serial
        storage = x._storage if x._grad_fn is parent and not may_be_alias else storage
    new = _current(storage)
    if saved is SAME and new.type is old.type:
        return old if _is_same(new, old) else new
    _require_same(call.op.name, new, old)
    return old


def _current(storage: Storage) -> Value:
    """Its present value, even if it is of a view that no longer lives."""
    base, type = storage.base or storage, storage.stored.type
    if base.array is not None and storage.view_ops and is_copied_alone(type, base.stored.type):
        part = numpy_view(base.array, storage.view_ops)
        if part is not None:
            return from_numpy(part, type.dtype, PLACEMENT.device)
    value = base.value
    for op, attributes in storage.view_ops:
        call = call_for(op, (value.type,), attributes)
        (value,) = record(call, [value], PLACEMENT.device, value.site)
    return value


def _view_call(value: Value) -> Call | None:
    call = value.call
    return call if type(call) is Call and call.kind == "view" and len(call.operands) == 1 else None


def _is_same(new: Value, old: Value) -> bool:
    """As far as that can be told without a flush."""
    while new is not old and _view_call(new) and new.call is old.call and new.args:
        new, old = new.args[0], old.args[0]
    if new is old or META in (new.device, old.device):
        return True
    is_computed = new.call is None and old.call is None and new.type is old.type
    return is_computed and same_bytes(elements_of(new), elements_of(old))


def _require_same(who: str, new: Value, old: Value) -> None:
    if not _is_same(new, old):
        compute([new, old])
        if not _is_same(new, old):
            raise modified_in_place(who)


def saves_nothing(node: GradNode) -> bool:
    """Whether any number of backward passes may cross it."""
    call = node.step
    if type(call) is not Call or not call.is_linear:
        return False
    return call.kind == "view" or _saves(call).nothing_if_linear
