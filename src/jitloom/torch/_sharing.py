"""Storage that other processes map too. `multiprocessing` sends its descriptor, not its bytes."""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref
from multiprocessing import reduction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.purity import impure
from jitloom._engine.runtime.value import LOCK
from jitloom._engine.tensor.storage import RawBytes, owner_of
from jitloom.torch import _aliasing, _exchange
from jitloom.torch._ops import creation
from jitloom.torch._ops.registry import method
from jitloom.torch._tensor import Tensor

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
    array = _aliasing.borrowed_view(x._bases()[0])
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
            _exchange.relocate(input, lambda nbytes: np.asarray(_new_segment(nbytes)))
    return input


class Elements:
    """In a pickle, a copy of a tensor's elements. Between processes, the elements themselves."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __reduce_ex__(self, protocol: Any) -> Any:
        x = self.tensor
        if x.is_meta:
            return Tensor._unpickled_meta, (tuple(x.shape), x.dtype)
        return np.array(_exchange.elements(self.tensor)).__reduce_ex__(protocol)


def _sent(elements: Elements) -> Any:
    x = elements.tensor
    if not x.is_cpu or not x.numel() or _aliasing.negations(x):
        return elements.__reduce_ex__(4)
    array = _exchange.shared_array(share_memory_(x))
    segment = _segment_of(x)
    assert segment is not None
    place = array.shape, array.dtype, array.ctypes.data - segment.address, array.strides
    return _received, (reduction.DupFd(segment.descriptor), *place)


def _received(ticket: Any, shape: Any, dtype: Any, offset: int, strides: Any) -> Tensor:
    buffer: NDArray[Any] = np.asarray(_Segment(ticket.detach()))
    return creation.from_numpy(np.ndarray(shape, dtype, buffer, offset, strides))


reduction.ForkingPickler.register(Elements, _sent)
