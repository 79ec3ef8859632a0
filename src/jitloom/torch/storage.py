"""Storages, as the bytes that a tensor and its views share."""

from __future__ import annotations

import mmap
import os
from collections.abc import Sequence
from typing import Any, Self
from weakref import WeakValueDictionary

import numpy as np

from jitloom._engine.purity import impure
from jitloom._engine.tensor.layout import span
from jitloom._engine.tensor.storage import aligned_bytes, owner_of
from jitloom.checkpoint._export import ForeignGlobal, Reduce
from jitloom.torch._compat.absent import absent, declare_absent
from jitloom.torch._ops import creation
from jitloom.torch._tensor import copying, devices, exchange, storages
from jitloom.torch._tensor.dtypes import NAMED
from jitloom.torch._tensor.tensor import Tensor

__all__ = ["UntypedStorage"]

_BYTE = NAMED["uint8"]


class UntypedStorage:
    _root: Tensor
    """A tensor over the whole of it, in any dtype and shape. Pickles hold this name."""

    def __init__(self, size: int | Sequence[int] = 0, *, device: Any = None) -> None:
        make: Any = creation.zeros if isinstance(size, int) else creation.tensor
        self._root = make(size, dtype=_BYTE, device=device)

    @classmethod
    def _of(cls, base: Tensor) -> Self:
        self = object.__new__(cls)
        self._root = base
        return self

    @staticmethod
    def from_file(
        filename: str | os.PathLike[str], shared: bool = False, nbytes: int = 0
    ) -> UntypedStorage:
        if not nbytes:
            return UntypedStorage()
        base = creation.from_numpy(np.memmap(filename, mode="r+" if shared else "c", shape=nbytes))
        return (UntypedStorage if shared else _PrivateFile)._of(base)

    @staticmethod
    def _new_shared(size: int, *, device: Any = "cpu") -> UntypedStorage:
        """For a worker to collate into. Its batch is copied out anyway, so this is not shared."""
        return UntypedStorage(size, device=device)

    def _bytes(self) -> Tensor:
        vector: Tensor = storages.flat(self._root).view(_BYTE)
        return vector

    @property
    def device(self) -> Any:
        return self._root.device

    @property
    def _cdata(self) -> int:
        return id(self)

    def untyped(self) -> Self:
        return self

    def data_ptr(self) -> int:
        return exchange.data_ptr(self._root)

    def element_size(self) -> int:
        return 1

    def nbytes(self) -> int:
        bases = {id(x._storage): x for x in self._root._bases()}
        return sum(span(*x._strided()[:2]) * x.itemsize for x in bases.values())

    size = __len__ = nbytes

    def __getitem__(self, index: int | slice) -> Any:
        part = exchange.shared_array(self._bytes())[index]
        return UntypedStorage._of(creation.from_numpy(part)) if part.ndim else int(part)

    def __setitem__(self, index: int | slice, value: int) -> None:
        self._bytes()[index] = value

    def tolist(self) -> list[int]:
        return self._bytes().tolist()  # type: ignore[no-any-return]

    def fill_(self, value: int) -> Self:
        self._bytes().fill_(value)
        return self

    def copy_(self, source: UntypedStorage, non_blocking: bool = False) -> Self:
        if len(source) != len(self):
            raise RuntimeError(f"A storage of {len(self)} bytes cannot take {len(source)}.")
        self._bytes().copy_(source._bytes())
        return self

    def clone(self) -> UntypedStorage:
        return UntypedStorage._of(storages.flat(self._root).clone())

    def to(self, *, device: Any, non_blocking: bool = False) -> UntypedStorage:
        if devices.use(device) is self.device:
            return self
        return UntypedStorage._of(storages.flat(self._root).to(device))

    def cpu(self) -> UntypedStorage:
        return self.to(device="cpu")

    def cuda(self, device: Any = None, non_blocking: bool = False) -> UntypedStorage:
        return self.to(device="cuda" if device is None else device)

    def is_shared(self) -> bool:
        return copying.is_shared(self._root)

    def share_memory_(self) -> Self:
        copying.share_memory_(self._root)
        return self


_OfTensor = UntypedStorage  # as earlier pickles name it


class _PrivateFile(UntypedStorage):
    """A slice is a copy, so the tensors that `safetensors` cuts out owe nothing to the file."""

    def __getitem__(self, index: int | slice) -> Any:
        part = exchange.shared_array(self._root)[index]
        if not part.ndim:
            return int(part)
        copy = aligned_bytes(len(part))
        copy[...] = part
        root = self._root
        if root._alias_set is None and not (root._storage.version or root._storage.has_address):
            # Nobody has written to these pages, which would count as memory until the load ends.
            owner_of(part).madvise(mmap.MADV_DONTNEED)
        return UntypedStorage._of(creation.from_numpy(copy))


_BY_STORAGE: WeakValueDictionary[int, UntypedStorage] = WeakValueDictionary()
"""Each keeps its storage alive, and so its key."""


@impure
def untyped_storage(input: Tensor) -> UntypedStorage:
    """The same object for all the tensors that share it."""
    bases = input._bases()
    known = _BY_STORAGE.get(id(bases[0]._storage))
    if known is not None and known._root._bases()[0]._storage is bases[0]._storage:
        return known
    is_planar = bases[0]._storage is not bases[-1]._storage
    whole = Tensor._from_parts(*bases) if is_planar else bases[0]
    storage = UntypedStorage._of(Tensor._make_subclass(Tensor, whole))
    _BY_STORAGE[id(bases[0]._storage)] = storage
    if input.is_meta or input._is_on_host:
        storage._root._label(input.device)
    return storage


def is_storage(obj: object) -> bool:
    return isinstance(obj, UntypedStorage)


def _load_from_bytes(data: bytes) -> Reduce:
    """`pickle.load` passes the result on to `_utils._rebuild_tensor_v2`, which reads it."""
    return Reduce(ForeignGlobal("torch.storage", "_load_from_bytes"), (data,))


declare_absent(UntypedStorage, "byteswap from_buffer pin_memory resize_")
__getattr__ = absent(__name__)
