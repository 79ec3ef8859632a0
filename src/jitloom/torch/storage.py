"""What `safetensors` needs of storages: reading a file, and telling which tensors share one."""

from __future__ import annotations

import os
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from jitloom.torch._absent import absent, lacks
from jitloom.torch._addresses import storage_address
from jitloom.torch._tensor import Tensor

__all__ = ["UntypedStorage"]


class UntypedStorage:
    """The bytes of a file. A slice is a copy of some, for `torch.asarray`."""

    _bytes: NDArray[np.uint8]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise lacks("storages, other than UntypedStorage.from_file,")

    @classmethod
    def from_file(
        cls, filename: str | os.PathLike[str], shared: bool = False, nbytes: int = 0
    ) -> Self:
        if shared:
            raise lacks("shared=True in UntypedStorage.from_file")
        self = object.__new__(cls)
        self._bytes = (
            np.memmap(filename, mode="r", shape=nbytes) if nbytes else np.empty(0, np.uint8)
        )
        return self

    def untyped(self) -> Self:
        return self

    def nbytes(self) -> int:
        return len(self._bytes)

    size = __len__ = nbytes

    def __getitem__(self, index: int | slice) -> Any:
        return np.array(self._bytes[index]) if isinstance(index, slice) else int(self._bytes[index])


class _OfTensor(UntypedStorage):
    """Libraries compare these to find the tensors that share elements."""

    def __init__(self, root: Tensor) -> None:
        self._root, self.device = root, root.device

    def data_ptr(self) -> int:
        return storage_address(self._root)

    def nbytes(self) -> int:
        return self._root.nbytes

    size = __len__ = nbytes

    def __getitem__(self, index: int | slice) -> Any:
        raise lacks("reading the storage of a tensor")


def untyped_storage(input: Tensor) -> UntypedStorage:
    return _OfTensor(input if input._base is None else input._base)


__getattr__ = absent(__name__)
