"""PyTorch's storages and tensors, as its pickles ask for them.

Unless a dialect has its own, quantised and sparse tensors are read as their dense values.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitloom.checkpoint._context import Context
from jitloom.checkpoint._errors import CheckpointError, damaged
from jitloom.checkpoint._placeholders import Placeholder
from jitloom.checkpoint._source import Record
from jitloom.checkpoint._tensor import DTYPES, FileTensor, View, checked_shape, counts, numpy_dtype


class StorageType(str):
    """A storage class, which is the name of its elements' dtype."""

    __slots__ = ()


_QUANTISED = {"QInt8Storage": "int8", "QUInt8Storage": "uint8", "QInt32Storage": "int32"}
_STORAGES = {spelling.storage: name for name, spelling in DTYPES.items() if spelling.storage}
_OTHER_NAMES = (
    *("complex32", "float4_e2m1fn_x2", "qint8", "quint8", "qint32", "quint4x2", "quint2x4"),
    *("per_tensor_affine", "per_channel_affine", "per_channel_affine_float_qparams"),
)

CONSTANTS: dict[str, Any] = {
    **{f"torch.{name}": name for name in (*DTYPES, *_OTHER_NAMES)},
    **{
        f"{module}.{kind}": StorageType(name)
        for kind, name in (_STORAGES | _QUANTISED).items()
        for module in ("torch", "torch.cuda")
    },
    "torch.storage.UntypedStorage": StorageType("uint8"),
    "torch.UntypedStorage": StorageType("uint8"),
}


@dataclass(frozen=True)
class Storage:
    record: Record
    dtype: np.dtype[Any]
    start: int
    nbytes: int
    swapped: bool
    location: str


def storage_fields(saved: Any) -> tuple[str, np.dtype[Any], int, str]:
    """The key, the dtype, the size in bytes and the device that a persistent id gives."""
    if not (type(saved) is tuple and len(saved) >= 5 and type(saved[0]) is str):
        raise damaged("its pickle refers to something outside it that is not a storage")
    _, kind, key, location, length = saved[:5]
    if type(kind) is not StorageType:
        name = kind.name if isinstance(kind, Placeholder) else type(kind).__name__
        raise CheckpointError(f"It has a storage of the unsupported type {name!a}.")
    if type(key) not in (str, int):
        raise damaged("a storage has no usable key")
    dtype = numpy_dtype(kind)
    nbytes = counts("the length of a storage", [length])[0] * dtype.itemsize
    return str(key), dtype, nbytes, location if type(location) is str else "cpu"


def _view(
    storage: Storage, dtype: np.dtype[Any], offset: Any, shape: Any, strides: Any
) -> FileTensor:
    shape, strides = checked_shape(shape), counts("strides", strides)
    (offset,) = counts("an offset", [offset])
    if len(shape) != len(strides):
        raise damaged(f"a tensor has the shape {list(shape)} but the strides {list(strides)}")
    if not math.prod(shape):
        return FileTensor.of(np.empty(shape, dtype))
    axes = list(zip(shape, strides, strict=True))
    last = offset + sum((n - 1) * step for n, step in axes)
    length = storage.nbytes // dtype.itemsize
    if last >= length:
        raise damaged(
            f"a tensor of shape {list(shape)} reaches element {last}, "
            f"past the end of its storage of {length}"
        )
    start = storage.start + offset * dtype.itemsize
    return storage.record.tensor(dtype, shape, start, strides, swapped=storage.swapped)


def _with_flags(tensor: FileTensor, flags: Any) -> FileTensor:
    """PyTorch conjugates and negates lazily, and saves such a tensor as it is."""
    if not flags:
        return tensor
    if type(flags) is not dict or not set(flags) <= {"conj", "neg"}:
        raise CheckpointError("A tensor has metadata of an unknown meaning.")
    conjugated = bool(flags.get("conj")) and tensor.dtype.kind == "c"
    negated = bool(flags.get("neg")) and tensor.dtype.kind != "b"

    def read() -> NDArray[Any]:
        elements = np.conj(tensor.read()) if conjugated else tensor.read()
        return np.asarray(-elements if negated else elements)

    return FileTensor(tensor.dtype, tensor.shape, read)


class TorchObjects:
    def __init__(self, context: Context) -> None:
        self.context = context
        self._views: dict[Any, Any] = {}
        self._storages: dict[Any, FileTensor] = {}
        self._stored: dict[int, FileTensor] = {}
        """By the id of the front end's object."""

    def functions(self) -> dict[str, Callable[..., Any]]:
        utilities: dict[str, Callable[..., Any]] = {
            "tensor": self._typed,
            "tensor_v2": self._typed,
            "tensor_v3": self._untyped,
            "parameter": self._parameter,
            "qtensor": self._quantised,
            "sparse_tensor": self._sparse,
            "device_tensor_from_numpy": lambda x, dtype, *_: self._cast(FileTensor.of(x), dtype),
            "device_tensor_from_cpu_tensor": lambda x, to, *_: self._cast(self._part(x), to),
            "meta_tensor_no_storage": lambda *args: Placeholder("torch.Tensor (meta)", args),
        }
        return {
            **{f"torch._utils._rebuild_{name}": build for name, build in utilities.items()},
            "torch.nn.parameter.Parameter": self._parameter,
            "torch.Size": _size,
            "torch.device": _device,
            "torch.serialization._get_layout": lambda name: name.removeprefix("torch."),
            "torch.nn.backends.thnn._get_thnn_function_backend": lambda: None,
        }

    def _typed(self, storage: Any, offset: Any, shape: Any, strides: Any, *rest: Any) -> Any:
        flags = rest[2] if len(rest) > 2 else None
        return self._tensor(storage, _storage(storage).dtype, (offset, shape, strides), flags, rest)

    def _untyped(self, storage: Any, offset: Any, shape: Any, strides: Any, *rest: Any) -> Any:
        flags = rest[3] if len(rest) > 3 else None
        return self._tensor(storage, self._dtype(rest[2]), (offset, shape, strides), flags, rest)

    def _tensor(self, storage: Any, dtype: Any, place: Any, flags: Any, rest: Any) -> Any:
        tensor = _with_flags(_view(_storage(storage), dtype, *place), flags)
        requires_grad = bool(rest) and rest[0] is True
        tensor = replace(tensor, requires_grad=requires_grad, location=storage.location)
        offset, _, strides = place
        if flags or not tensor.nbytes:
            return self._make_stored(tensor)
        if self.context.dialect.has_storages:
            offset += storage.start // dtype.itemsize
            view = View(self._flat(storage, dtype), offset, tuple(strides))
            return self._make_stored(replace(tensor, view=view))
        key = storage, dtype, offset, tensor.shape, tuple(strides)
        if key not in self._views:
            self._views[key] = self._make_stored(tensor)
        return self._views[key]

    def _make_stored(self, tensor: FileTensor) -> Any:
        made = self.context.make(tensor)
        self._stored[id(made)] = tensor
        return made

    def _flat(self, storage: Storage, dtype: np.dtype[Any]) -> FileTensor:
        """All of a record, in the dtype of its first tensor."""
        record = storage.record
        key = record, storage.swapped and dtype  # each dtype swaps the bytes in its own way
        if key not in self._storages:
            self.context.budget.spend(record.nbytes, "a storage")
            if record.nbytes % dtype.itemsize and not storage.swapped:
                dtype = np.dtype(np.uint8)
            shape = (record.nbytes // dtype.itemsize,)
            self._storages[key] = record.tensor(dtype, shape, swapped=storage.swapped)
        return self._storages[key]

    def _part(self, made: Any) -> FileTensor:
        """A tensor that another is derived from. It is not derived itself, so chains end."""
        if id(made) not in self._stored:
            raise damaged("a part of a tensor is not a stored tensor")
        self.context.budget.spend(self._stored[id(made)].nbytes, "the parts of a tensor")
        return self._stored[id(made)]

    def _dtype(self, name: Any) -> np.dtype[Any]:
        own = self.context.dialect.constants.items()
        name = next((whole.removeprefix("torch.") for whole, x in own if x is name), name)
        if type(name) is not str:
            raise CheckpointError("It has a tensor of an unknown dtype.")
        return numpy_dtype(name)

    def _parameter(self, data: Any, *_: Any) -> Any:
        return data

    def _cast(self, tensor: FileTensor, name: Any) -> Any:
        dtype = self._dtype(name)
        if tensor.dtype.kind == "c" and dtype.kind != "c":
            raise damaged("a real tensor is stored as complex numbers")

        def read() -> NDArray[Any]:
            with np.errstate(all="ignore"):
                return tensor.read().astype(dtype, copy=False)

        return self.context.make(FileTensor(dtype, tensor.shape, read))

    def _quantised(
        self, storage: Any, offset: Any, shape: Any, strides: Any, scheme: Any, *_: Any
    ) -> Any:
        codes = _view(_storage(storage), storage.dtype, offset, shape, strides)
        return self.context.make(dequantised(codes, scheme, self._part))

    def _sparse(self, layout: Any, parts: Any) -> Any:
        return self.context.make(densified(layout, parts, self._part))


def _storage(storage: Any) -> Storage:
    if type(storage) is not Storage:
        raise damaged("a tensor has no storage")
    return storage


def _size(extents: Any) -> tuple[Any, ...]:
    if not isinstance(extents, tuple | list):
        raise damaged("a torch.Size has no extents")
    return tuple(extents)


def _device(kind: Any, index: Any = None) -> str:
    return f"{kind:s}" if index is None else f"{kind:s}:{index:d}"


def dequantised(codes: FileTensor, scheme: Any, part: Callable[[Any], FileTensor]) -> FileTensor:
    kind, scale, zero, *axis = scheme
    along = [1] * len(codes.shape)
    if kind == "per_tensor_affine":
        scale, zero = (FileTensor.of(np.array([float(x)])) for x in (scale, zero))
    elif kind in ("per_channel_affine", "per_channel_affine_float_qparams"):
        scale, zero = part(scale), part(zero)
        along[axis[0]] = codes.shape[axis[0]]
        if not scale.shape == zero.shape == (codes.shape[axis[0]],):
            raise damaged("a quantised tensor does not have one scale for each channel")
    else:
        raise CheckpointError("It has a tensor that is quantised by an unknown scheme.")
    if codes.dtype.kind not in "iu" or not {scale.dtype.kind, zero.dtype.kind} <= set("iuf"):
        raise damaged("a quantised tensor has parts of the wrong dtypes")

    def read() -> NDArray[Any]:
        with np.errstate(all="ignore"):
            steps = np.subtract(codes.read(), zero.read().reshape(along), dtype=np.float32)
            scales = scale.read().reshape(along)  # PyTorch multiplies by one scale in float32
            return np.asarray(steps * (scales if axis else np.float32(scales)), np.float32)

    return FileTensor(np.dtype(np.float32), codes.shape, read)


def densified(layout: Any, parts: Any, part: Callable[[Any], FileTensor]) -> FileTensor:
    if type(layout) is not str or layout not in ("sparse_coo", "sparse_csr", "sparse_csc"):
        raise CheckpointError("It has a sparse tensor in a layout other than COO, CSR or CSC.")
    count = 1 if layout == "sparse_coo" else 2
    *indices, values = map(part, parts[: count + 1])
    shape = checked_shape(parts[count + 1])
    if any(index.dtype.kind != "i" or len(index.shape) != 3 - count for index in indices):
        raise CheckpointError("It has a sparse tensor whose indices are batched or damaged.")

    def coordinates() -> tuple[NDArray[Any], ...]:
        axes = list(indices[0].read()) if count == 1 else _expanded(layout, *indices)
        stored = values.shape[:1]
        fits = 0 < len(axes) <= len(shape) and values.shape[1:] == shape[len(axes) :]
        if not fits or any(
            at.shape != stored or ((at < 0) | (at >= extent)).any()
            for at, extent in zip(axes, shape, strict=False)
        ):
            raise damaged("the indices of a sparse tensor do not fit its shape")
        return tuple(axes)

    def read() -> NDArray[Any]:
        dense = np.zeros(shape, values.dtype)
        with np.errstate(all="ignore"):
            np.add.at(dense, coordinates(), values.read())
        return dense

    if count == 1 and indices[0].shape[0] > len(shape):
        raise damaged("a sparse tensor has more indices than axes")
    coordinates()  # which checks them
    return FileTensor(values.dtype, shape, read)


def _expanded(layout: str, starts: FileTensor, inner: FileTensor) -> list[NDArray[Any]]:
    bounds = starts.read()
    if not len(bounds) or bounds[0] or bounds[-1] != inner.shape[0]:
        raise damaged("the row pointers of a sparse tensor do not span its values")
    if (bounds[1:] < bounds[:-1]).any():
        raise damaged("the row pointers of a sparse tensor are out of order")
    outer = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
    return [outer, inner.read()] if layout == "sparse_csr" else [inner.read(), outer]
