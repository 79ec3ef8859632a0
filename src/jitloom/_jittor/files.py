"""Loading and saving Vars."""

from __future__ import annotations

import os
import warnings
from functools import partial
from typing import IO, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.errors import DTypeError
from jitloom._engine.ir.dtypes import DTYPES
from jitloom._engine.ir.node import ArrayType
from jitloom._engine.purity import impure
from jitloom._jittor.arguments import DTypeLike, engine_dtype
from jitloom._jittor.execution import sync
from jitloom._jittor.methods.base import NanoString, NanoVector
from jitloom._jittor.var import Var
from jitloom.checkpoint._file_values import Loader
from jitloom.checkpoint._tensor import FileTensor
from jitloom.distributed._blocking import once_on_this_host
from jitloom.quantization._tensor import QuantizedTensor

File: TypeAlias = "str | os.PathLike[str] | IO[bytes]"


class StoredTensor:
    """A tensor of a dtype that no Var has, complex or float8. It can be read, cast and saved."""

    def __init__(self, tensor: FileTensor) -> None:
        self._tensor = tensor
        self.shape = NanoVector(tensor.shape)
        self.dtype = tensor.dtype.name

    def __repr__(self) -> str:
        return f"StoredTensor(shape={self.shape}, dtype={self.dtype})"

    def __reduce__(self) -> tuple[Any, ...]:
        return self.numpy().__reduce__()  # type: ignore[return-value]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("A StoredTensor cannot be read without a copy.")
        return np.array(self._tensor.read(), dtype, order="C")

    def numpy(self) -> NDArray[Any]:
        """A copy of the elements; float8 has the dtype that ml_dtypes gives it."""
        return self.__array__()

    def cast(self, dtype: DTypeLike) -> Var:
        if self._tensor.dtype.kind == "c":
            raise DTypeError(
                f"Casting {self.dtype} to {dtype} would lose the imaginary part.",
                hint="Use `real` and `imag`.",
            )
        target, read = engine_dtype(dtype), self._tensor.read
        return _var_of(read().astype(np.float32).astype(target.numpy))

    astype = cast

    def float32(self) -> Var:
        return self.cast("float32")

    float = float32

    @property
    def real(self) -> Var:
        return self._part(np.real)

    @property
    def imag(self) -> Var:
        return self._part(np.imag)

    def _part(self, take: Any) -> Var:
        if self._tensor.dtype.kind != "c":
            raise DTypeError(f"A tensor of {self.dtype} is not complex.", hint="Use `cast`.")
        return _var_of(take(self._tensor.read()))


def _var_of(array: NDArray[Any]) -> Var:
    return Var(np.atleast_1d(array), array.dtype.name)


def _construct(loader: Loader, is_lazy: bool, tensor: FileTensor) -> Any:
    if tensor.quantized is not None:
        codes, scales = (_construct(loader, is_lazy, x).stop_grad() for x in tensor.quantized)
        return QuantizedTensor(codes, scales, tensor.shape)
    dtype = DTYPES.get(tensor.dtype.name)
    if dtype is None:
        return StoredTensor(tensor if is_lazy else FileTensor.of(tensor.read()))
    value = loader.value(tensor.read_into, ArrayType(tensor.shape or (1,), dtype))
    return Var._of(value, Var._new_leaf(dtype))


def _export(node: Any) -> Any:
    if isinstance(node, Var):
        return FileTensor(engine_dtype(node.dtype).numpy, tuple(node.shape), node.numpy)
    if isinstance(node, QuantizedTensor):
        return FileTensor(np.dtype(np.float32), node.shape, node.numpy)
    if isinstance(node, StoredTensor):
        return node._tensor
    if isinstance(node, NanoVector):
        return tuple(node)
    return str.__str__(node) if isinstance(node, NanoString) else node


def load(path: File, *, weights_only: bool = True, mmap: bool = False) -> Any:
    """What a checkpoint holds, with a Var of the stored dtype for each tensor.

    `path` is a path, a binary file or "hf://owner/name/file", in one of PyTorch's formats,
    safetensors, an index of shards, Jittor's .pkl, NumPy's .npz or GGUF, whose Q8_0 and Q4_0 stay
    quantised, each as a `quantization.QuantizedTensor`. None of the file's code runs
    unless `weights_only` is False. With `mmap=True`, each tensor at a path is read only when it is
    first used, and the file must not be overwritten in place until then.
    """
    from jitloom.checkpoint._reader import read  # noqa: PLC0415 - keeps `import jitloom` quick
    from jitloom.checkpoint._source import is_path  # noqa: PLC0415

    if not isinstance(weights_only, bool):  # or None, meant as "the default", would trust the file
        raise TypeError(f"load expects True or False for weights_only, but got {weights_only!r}.")
    loader, is_lazy = Loader(), mmap and is_path(path)
    content, warning = read(path, partial(_construct, loader, is_lazy), trusted=not weights_only)
    if not is_lazy:
        loader.read_all()
    if warning:
        warnings.warn(warning, stacklevel=2)
    return content


@impure
def save(params_dict: Any, path: File, *, format: str | None = None) -> None:
    """Write Vars, and the containers and numbers around them, all or nothing.

    The extension picks the format unless `format` does: "safetensors" (the one to prefer), "pth"
    for PyTorch, or Jittor's "pkl", which a path with an unknown extension also gets. If several
    ranks on a host save to one path, one writes and the others wait for it.
    """
    from jitloom.checkpoint._context import Survey  # noqa: PLC0415 - keeps `import jitloom` quick
    from jitloom.checkpoint._writer import write  # noqa: PLC0415

    sync([leaf for leaf in Survey(params_dict).leaves if isinstance(leaf, Var)])
    writing = partial(write, params_dict, path, _export, format)
    if isinstance(path, str | bytes | os.PathLike):
        once_on_this_host(os.path.realpath(path), writing)
    else:
        writing()


def safepickle(obj: Any, path: File) -> None:
    """`save` in Jittor's format, whatever the extension."""
    save(obj, path, format="pkl")


def safeunpickle(path: File) -> Any:
    """Jittor's other name for `load`."""
    return load(path)
