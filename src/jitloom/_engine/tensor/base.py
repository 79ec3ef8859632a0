"""The base class of tensors, which pairs a storage with a `grad_fn`, and the recording of an op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self, TypeVar
from weakref import ref

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.backends.base import LOCK
from jitloom._engine.backends.memory import HOST_POOL
from jitloom._engine.ir.call import CALLS, call_for
from jitloom._engine.ir.capture import CAPTURES, SymbolicNumber, capturing, refuse_capture
from jitloom._engine.ir.composite import Attributes
from jitloom._engine.ir.dtypes import DType
from jitloom._engine.ops.shapes import at_least_1d, identity
from jitloom._engine.ops.traits import Op
from jitloom._engine.purity import intrinsic
from jitloom._engine.runtime.batched import TRANSFORMS, Batched, check_write
from jitloom._engine.runtime.call_sites import user_site
from jitloom._engine.runtime.checks import PENDING_CHECKS, UNDO_LOG, Undo
from jitloom._engine.runtime.pending import record, tie_outputs
from jitloom._engine.runtime.value import (
    Value,
    elements_of,
    from_numpy,
    host_array,
    is_held,
    is_on_host,
    is_virtual,
    next_serial,
    number,
    type_only,
)
from jitloom._engine.tensor.context import CONTEXT, PLACEMENT, carries_tangent
from jitloom._engine.tensor.flushing import LIVE_TENSORS, compute
from jitloom._engine.tensor.numpy_views import numpy_selection, selection_source
from jitloom._engine.tensor.storage import Storage, lend
from jitloom._engine.tensor.tape import PACKING, STOPPED, GradNode, Tracked, taped, without_floats


@intrinsic
class TensorBase:
    """The base of each front end's tensor class. Its members are the engine's, not the user's."""

    __slots__ = ("__weakref__", "_grad_fn", "_storage")

    _storage: Storage
    _grad_fn: GradNode
    _has_no_0d: ClassVar[bool] = False
    """Whether a 0-d result is given shape [1]."""
    _tracks_by_default: ClassVar[bool] = True
    """Whether a float result that is made from no float array is differentiable."""
    _saves_storages: ClassVar[bool] = False
    """Whether its autograd nodes get `storages`."""
    _on_new_grad_fn: Callable[[GradNode], None] | None = None
    """Sees each node that the tensor takes from now on."""

    @classmethod
    def _of(cls, value: Value, node: GradNode) -> Self:
        self = _new(cls)
        self._storage = storage = _new(Storage)
        storage.stored, storage.backing, storage.version = value, None, 0
        self._grad_fn = node
        reference = ref(self)
        value.holder = reference
        if node is not STOPPED:
            node.owner = reference
        _recent.append(reference)
        return self

    @classmethod
    def _from_numpy(cls, array: NDArray[Any], dtype: DType) -> Self:
        node = fresh_leaf(dtype) if cls._tracks_by_default else STOPPED
        return cls._of(from_numpy(array, dtype, PLACEMENT.device), node)

    @classmethod
    def _operand(cls, operand: Any) -> Any:
        """A tensor or a Python number for whatever else the front end accepts as an operand."""
        raise NotImplementedError

    @property
    def _stored(self) -> Value:
        """The value or a placeholder, without reading a backing: good for its type and device."""
        return self._storage.stored

    def _holds(self, value: Value) -> bool:
        return self._storage.stored is value

    def _grad_node(self) -> GradNode:
        return self._grad_fn

    def _tracked(self) -> Tracked:
        storage = self._storage
        return storage.stored if storage.backing is None else storage.value, self._grad_fn

    def _rebind(self, value: Value, node: GradNode) -> None:
        """`node` must belong to no other tensor."""
        if TRANSFORMS:
            check_write(self._storage, value, allows_local=True)
        if CAPTURES and (recorder := capturing()):
            recorder.rebinding(self, value)
        if PENDING_CHECKS and UNDO_LOG.is_logging:
            UNDO_LOG.log(TensorBase._undo, self, value, self._storage.value, self._grad_fn)
        storage = self._storage
        if storage.backing is None:
            storage.stored = value
        else:
            storage.value = value
        storage.version += 1
        self._grad_fn = node
        reference = ref(self)
        value.holder = reference
        if node is not STOPPED:
            node.owner = reference
            if self._on_new_grad_fn is not None:
                self._on_new_grad_fn(node)
        _recent.append(reference)

    def _undo(self, new: Value, old: Value, node: GradNode) -> None:
        if self._stored is new:
            self._rebind(old, node)

    def _assign(self, source: TensorBase, *, keep_grad_fn: bool = True) -> None:
        """Take `source`'s value. A float tensor that is stopped stays so."""
        value, node = source._tracked()
        is_stopped = self._grad_fn.stopped and self._stored.type.dtype.is_float
        if is_stopped or not value.type.dtype.is_float:
            node = STOPPED
        elif node.stopped or not keep_grad_fn or not CONTEXT.grad_enabled:
            node = GradNode()
        else:
            (node,) = taped(call_for(identity, (value.type,), ()), [node], [value], [value])
        self._rebind(value, node)

    def _stop_gradient(self) -> None:
        """Also in the graphs that have already been recorded."""
        self._grad_fn.stopped = True
        self._grad_fn.cut()

    def _start_gradient(self) -> None:
        """Become a leaf."""
        self._grad_fn = GradNode() if self._storage.stored.type.dtype.is_float else STOPPED
        if self._grad_fn is not STOPPED:
            self._grad_fn.owner = ref(self)
            if self._on_new_grad_fn is not None:
                self._on_new_grad_fn(self._grad_fn)

    def _on_host(self) -> NDArray[Any] | None:
        """The elements, if that takes no flush and no transfer: to read while `LOCK` is held."""
        storage = self._storage
        if storage.backing is not None:
            return storage.array
        return host_array(storage.stored) if is_on_host(storage.stored) else None

    def _read(self, convert: Callable[[NDArray[Any]], Any] = np.ndarray.copy) -> Any:
        """`convert(elements)`, which must not keep or change them."""
        if CAPTURES:
            refuse_capture("it reads the elements of an array")
        with LOCK:
            value = self._storage.value
            if value.call is not None:
                if (found := _selected(value)) is not None:
                    return convert(found)
                compute([value])
            elif type(value) is Batched:
                return convert(value.level.read(value))
            return convert(elements_of(value))

    def _share(self) -> NDArray[Any]:
        """An array whose writes this tensor sees, until the tensor is rebound."""
        with LOCK:
            return lend(self._storage, writes_through=False).view()


TensorT = TypeVar("TensorT", bound=TensorBase)

_new = object.__new__
new_tensor = TensorBase._of.__func__  # type: ignore[attr-defined]
"""Outside inference mode, a front end's own `_of` adds nothing for an op's result."""
_recent = LIVE_TENSORS.recent
_NUMBERS = frozenset((bool, int, float))


def _selected(value: Value) -> NDArray[Any] | None:
    """The elements of a pending slice of an array that is stored anyway: no plan per position."""
    source, keys = selection_source(value)
    if not keys or source.device.pool is not HOST_POOL:
        return None
    if source.call is not None and is_held(source) and not is_virtual(source):
        compute([source])
    if not is_on_host(source) or value.call is None:
        return None
    return numpy_selection(host_array(source), keys).reshape(value.type.shape)


@intrinsic
def fresh_leaf(dtype: DType) -> GradNode:
    return GradNode() if dtype.is_float and CONTEXT.grad_enabled else STOPPED


@intrinsic
def log_binding(undo: Undo, owner: object, tensor: TensorBase, detail: Any) -> None:
    """`owner` has been given `tensor`. If a check that it depends on fails, `undo` runs."""
    if PENDING_CHECKS:
        UNDO_LOG.log(undo, owner, tensor._stored, tensor._stored, detail)


@intrinsic
def apply(kind: type[TensorT], op: Op, operands: Sequence[Any], attributes: Attributes = ()) -> Any:
    """Record `op`, and return a tensor of `kind`, or a tuple of them if the op returns a tuple.

    Every op of every program passes through here, so it is written for speed.
    """
    if len(_recent) > LIVE_TENSORS.deadline:
        LIVE_TENSORS.auto_flush_at((op, attributes, user_site()))
    if CONTEXT.autocast is not None:
        op = CONTEXT.autocast(op)
    device = PLACEMENT.device
    key: list[Any] = [op, attributes]
    values: list[Any] = []
    parents = []
    storages: Any = []
    is_tracked = False
    for operand in operands:
        if (given := type(operand)) is not kind:
            is_array = operand is not None and given not in _NUMBERS
            if is_array and not isinstance(operand, TensorBase):
                operand = operand if isinstance(operand, SymbolicNumber) else kind._operand(operand)
                is_array = isinstance(operand, TensorBase)
            if not is_array:
                value = None if operand is None else number(operand, device)
                key.append(value and value.type)
                values.append(value)
                parents.append(STOPPED)
                storages.append(None)
                continue
        storages.append(storage := operand._storage)
        value = storage.stored if storage.backing is None else storage.value
        key.append(value.type)
        values.append(value)
        parents.append(parent := operand._grad_fn)
        if not parent.stopped:
            is_tracked = True

    call = CALLS.get(tuple(key)) or call_for(op, tuple(key[2:]), attributes)
    if call.has_0d_output and kind._has_no_0d:
        call = call_for(at_least_1d(op), call.operands, attributes)
    outputs = record(call, values, device, user_site(2))
    nodes: Any = None
    if is_tracked and (CONTEXT.grad_enabled or (TRANSFORMS and carries_tangent(parents))):
        if not kind._saves_storages or (call.is_linear and not call.has_indices):
            storages = ()
        elif call.is_linear:  # whose gradient reads no float
            storages = [None if not x or x.stored.type.dtype.is_float else x for x in storages]
        if call.returns_tuple or CAPTURES or PACKING or TRANSFORMS:
            nodes = taped(call, parents, values, outputs, storages)
        elif outputs[0].type.dtype.is_float:  # `taped` and the node's constructor, inlined
            node, value = _new(GradNode), outputs[0]
            if call.is_linear:
                node.inputs, outputs = without_floats(call, values), [type_only(value)]
            else:
                node.inputs = values
            node.step, node.parents = call, parents
            node.outputs, node.storages, node.hook = outputs, storages, None
            node.serial, node.stopped = next_serial(), False
            result = new_tensor(kind, value, node)
            if storages and not call.is_linear:
                storages.append(result._storage)
            return result
    elif kind._tracks_by_default and not call.has_floats:  # from no float array, so a new leaf
        nodes = [x and fresh_leaf(x.type.dtype) for x in outputs]
    if call.returns_tuple:
        if call.kind == "other":
            tie_outputs(outputs)
        made = [x and kind._of(x, nodes[n] if nodes else STOPPED) for n, x in enumerate(outputs)]
    elif nodes:
        made = [new_tensor(kind, outputs[0], nodes[0])]
    elif CONTEXT.inference:
        return kind._of(outputs[0], STOPPED)
    else:
        return new_tensor(kind, outputs[0], STOPPED)
    if nodes and storages and not call.is_linear:
        storages += [None if each is None else each._storage for each in made]
    return tuple(made) if call.returns_tuple else made[0]
