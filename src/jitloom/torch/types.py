"""Names for annotations."""

import os
from typing import IO, TypeAlias

from jitloom.torch._tensor.devices import device as _device
from jitloom.torch._tensor.dtypes import dtype as _dtype  # noqa: F401
from jitloom.torch._tensor.size import Size
from jitloom.torch._tensor.tensor import Tensor

__all__ = ["Device", "FileLike", "Number", "Tensor"]

Number: TypeAlias = int | float | bool
Device: TypeAlias = _device | str | int | None
FileLike: TypeAlias = str | os.PathLike[str] | IO[bytes]
_size: TypeAlias = Size | list[int] | tuple[int, ...]
_int, _float, _bool = int, float, bool
