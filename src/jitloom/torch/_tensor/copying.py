"""Copying, pickling and swapping tensors, and sharing their memory between processes.

`multiprocessing` sends the descriptor of a shared storage, not its bytes.
"""

from __future__ import annotations

import copy
import ctypes
import mmap
import os
import weakref
from multiprocessing import reduction
from typing import Any
from weakref import ref

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.backends.base import LOCK
from jitloom._engine.errors import GradientError
from jitloom._engine.ir.capture import refuse_capture
from jitloom._engine.ir.node import Shape
from jitloom._engine.purity import impure
from jitloom._engine.tensor import aliasing, layout
from jitloom._engine.tensor.storage import RawBytes, owner_of
from jitloom._engine.tensor.tape import STOPPED
from jitloom.torch._ops import creation
from jitloom.torch._ops.conversion import clone
from jitloom.torch._ops.dispatch import DisableTorchFunction
from jitloom.torch._ops.registry import method
from jitloom.torch._tensor import devices, exchange
from jitloom.torch._tensor.shared_bytes import SharedBytes, shared_bytes
from jitloom.torch._tensor.tensor import Tensor, is_internal

_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.mmap.restype = ctypes.c_ssize_t


class _Segment(RawBytes):
    """The base of arrays in a nameless file. Python's `mmap` would take a second descriptor."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor, size = descriptor, os.fstat(descriptor).st_size
        weakref.finalize(self, os.close, descriptor).atexit = False
        length, access = ctypes.c_size_t(size), mmap.PROT_READ | mmap.PROT_WRITE
        address = _LIBC.mmap(None, length, access, mmap.MAP_SHARED, descriptor, ctypes.c_long(0))
        if address == -1:
            raise OSError(ctypes.get_errno(), f"{size:,} bytes cannot be shared between processes")
        weakref.finalize(self, _LIBC.munmap, ctypes.c_void_p(address), length).atexit = False
        super().__init__(address, size)


def _new_segment(nbytes: int) -> _Segment:
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("jitloom")
    else:
        import tempfile  # noqa: PLC0415 - slow to import, and Linux does without

        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, max(nbytes, 1))
    return _Segment(descriptor)


def _segment_of(x: Tensor) -> _Segment | None:
    array = aliasing.borrowed_view(x._bases()[0])
    owner = None if array is None else owner_of(array)
    return owner if isinstance(owner, _Segment) else None


@method()
@impure
def is_shared(input: Tensor) -> bool:
    return _segment_of(input) is not None


@method()
@impure
def share_memory_(input: Tensor) -> Tensor:
    with LOCK:
        if _segment_of(input) is None and not input.is_meta:
            exchange.relocate(input, lambda nbytes: np.asarray(_new_segment(nbytes)))
    return input


class Elements:
    """In a pickle, a copy of a tensor's elements. Between processes, the elements themselves."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __reduce_ex__(self, protocol: Any) -> Any:
        x = self.tensor
        if x.is_meta:
            return Tensor._unpickled_meta, (tuple(x.shape), x.dtype)
        return np.array(exchange.elements(self.tensor)).__reduce_ex__(protocol)


def _sent(elements: Elements) -> Any:
    x = elements.tensor
    if not x.is_cpu or not x.numel() or aliasing.negations(x):
        return elements.__reduce_ex__(4)
    array = exchange.shared_array(share_memory_(x))
    segment = _segment_of(x)
    assert segment is not None
    place = array.shape, array.dtype, array.ctypes.data - segment.address, array.strides
    return _received, (reduction.DupFd(segment.descriptor), *place)


def _received(ticket: Any, shape: Any, dtype: Any, offset: int, strides: Any) -> Tensor:
    buffer: NDArray[Any] = np.asarray(_Segment(ticket.detach()))
    return creation.from_numpy(np.ndarray(shape, dtype, buffer, offset, strides))


reduction.ForkingPickler.register(Elements, _sent)


@impure
def own_attributes(x: Tensor) -> dict[str, Any]:
    state = x._instance_dict
    return {k: each for k, each in state.items() if k == "_is_on_host" or not is_internal(k)}


def _copied_base(base: Tensor, memo: dict[Any, Any]) -> Tensor:
    group, array = shared_bytes(base), base._storage.array
    if group is None or array is None:
        whole: Tensor = clone(aliasing.detached(base, Tensor))
    else:
        if group not in memo:
            memo[group] = (buffer := group.read().copy()), SharedBytes([buffer])
        buffer, copied = memo[group]
        whole = creation.from_numpy(group.same_view(array, buffer))
        copied.add(whole)
    whole._layout = base._layout
    return whole


def _on_copied_storage(x: Tensor, memo: dict[Any, Any]) -> Tensor:
    """`x` as a view of the copy of its storage, of which `memo` gets one."""
    if x._parts is not None:
        return Tensor._from_parts(*[_on_copied_storage(part, memo) for part in x._parts])
    base = aliasing.base_of(x)
    if (key := ("storage", id(base._storage))) not in memo:
        memo[key] = _copied_base(base, memo), base._storage  # which must outlive its key
    whole = memo[key][0]
    return whole if x._view is None else aliasing.same_view(x, whole)


@method()
@impure
def __deepcopy__(input: Tensor, memo: dict[int, Any]) -> Tensor:  # noqa: N807
    """As in PyTorch, a parameter gets storage of its own and no gradient."""
    if not input.is_leaf:
        raise GradientError("Only leaves can be deep-copied.", hint="Use detach() or clone().")
    is_parameter = getattr(input, "_is_param", False)
    data = clone(input.detach()) if is_parameter else _on_copied_storage(input, memo)
    data._label(input.device)
    made: Tensor = Tensor._make_subclass(type(input), data, input.requires_grad)
    memo[id(input)] = made
    if input.grad is not None and not is_parameter:
        made.grad = copy.deepcopy(input.grad.detach(), memo)
    made._instance_dict.update(copy.deepcopy(own_attributes(input), memo))
    return made


@method()
@impure
def __copy__(input: Tensor) -> Tensor:  # noqa: N807
    made: Tensor = Tensor._make_subclass(type(input), input, input.requires_grad)
    made._instance_dict.update(own_attributes(input))
    return made


@method()
@impure
def __reduce_ex__(input: Tensor, protocol: int) -> tuple[Any, ...]:  # noqa: N807
    shape, strides, *_ = input._strided()
    is_row_major = 0 in strides or layout.is_dense(shape, strides)
    order = None if is_row_major else layout.axis_order(strides)
    arguments = type(input), Elements(input), input.requires_grad, order
    return Tensor._unpickled, arguments, own_attributes(input) or None


def _unpickled(
    kind: type[Tensor], data: NDArray[Any] | Tensor, requires_grad: bool, order: Shape | None = None
) -> Any:
    if not isinstance(data, Tensor):
        data = creation.tensor(data, device=devices.current())
        for each in (data, *(data._parts or ())):
            each._layout = layout.dense(tuple(data.shape), True, order)
    return Tensor._make_subclass(kind, data, requires_grad)


def _unpickled_meta(shape: Shape, dtype: Any) -> Tensor:
    return creation.empty(shape, dtype=dtype, device="meta")


# Pickles name them by these paths, which must therefore stay.
for _function in (_unpickled, _unpickled_meta):
    _function.__module__, _function.__qualname__ = "jitloom.torch", f"Tensor.{_function.__name__}"
    setattr(Tensor, _function.__name__, staticmethod(_function))


_SHARING = "_view", "_alias_set", "_layout"
"""The attributes that `share_storage` sets."""


def _move(target: Tensor, source: Tensor) -> None:
    """`target` becomes all that `source` is. Its own views stay with its old elements."""
    node = source._grad_node()
    aliasing.share_storage(target, source if source._parts is None else source._parts[0])
    attributes = {name: x for name, x in source._instance_dict.items() if name not in _SHARING}
    if source._parts is None:
        attributes |= {name: getattr(target, name) for name in _SHARING}
    else:
        target._storage, attributes["_layout"], node = source._storage, source._layout, STOPPED
    target._instance_dict = attributes
    aliasing.set_grad_fn(target, node)
    if target._leaf is not None:
        target._leaf.owner = ref(target)


def swap_tensors(t1: Tensor, t2: Tensor) -> None:
    """Exchange their elements, `grad_fn`s, gradients, classes and attributes."""
    refuse_capture("it swaps two tensors")
    if not (isinstance(t1, Tensor) and isinstance(t2, Tensor)):
        kinds = f"{type(t1).__name__} and {type(t2).__name__}"
        raise TypeError(f"swap_tensors takes two Tensors, but got {kinds}.")
    if any(getattr(x, "__slots__", ()) != Tensor.__slots__ for x in (t1, t2)):
        raise RuntimeError("swap_tensors cannot swap a tensor whose class has slots of its own.")
    with LOCK, DisableTorchFunction():
        spare = object.__new__(Tensor)
        _move(spare, t1)
        _move(t1, t2)
        _move(t2, spare)
        t1.__class__, t2.__class__ = type(t2), type(t1)
