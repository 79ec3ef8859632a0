"""Describe GPU arrays to other libraries, and read theirs: DLPack and the CUDA array interface."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from jitloom._engine.backends.base import LOCK
from jitloom._engine.backends.cuda.driver import driver
from jitloom._engine.errors import DTypeError
from jitloom._engine.ir.dtypes import BFLOAT16, DTYPES, DType, dtype_named

_DLPACK_CUDA = 2
_CODES = {"int": 0, "uint": 1, "float": 2, "bool": 6}


class _Tensor(ctypes.Structure):
    """DLTensor, with which an unversioned capsule's contents begin."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def dlpack_device() -> tuple[int, int]:
    """DLPack's type and number for this process's GPU."""
    return _DLPACK_CUDA, driver().ordinal


def _code(dtype: DType) -> int:
    return 4 if dtype is BFLOAT16 else _CODES[dtype.kind]


class DeviceArray(NamedTuple):
    """An array in GPU memory, which is valid while `owner` lives."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    """In elements; None for row-major."""
    dtype: DType
    owner: Any

    def interface(self, typestr: str) -> dict[str, Any]:
        return {
            "shape": self.shape,
            "typestr": typestr,
            "data": (self.address, False),
            "version": 3,
        }

    def capsule(self) -> Any:
        """NumPy makes it for an address that it never reads; then the real facts are patched in.

        Before 2.4, it refuses the null address that an empty array has.
        """
        interface = self._replace(address=256).interface(f"<u{self.dtype.itemsize}")
        capsule = np.asarray(SimpleNamespace(__array_interface__=interface, of=self)).__dlpack__()
        tensor = _Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))
        tensor.device_type, tensor.device_id = dlpack_device()
        tensor.data, tensor.code = self.address, _code(self.dtype)
        return capsule


def from_dlpack(source: Any) -> DeviceArray:
    with LOCK:
        capsule = source.__dlpack__(stream=int(driver().stream))
    tensor = _Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    kind = tensor.code, tensor.bits, tensor.lanes
    dtype = next((d for d in DTYPES.values() if (_code(d), 8 * d.itemsize, 1) == kind), None)
    if dtype is None:
        raise DTypeError(f"There is no dtype for DLPack's code {kind[0]} with {kind[1]} bits.")
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None
    address = (tensor.data or 0) + tensor.byte_offset
    return DeviceArray(address, tuple(tensor.shape[: tensor.ndim]), strides, dtype, capsule)


def from_array_interface(source: Any) -> DeviceArray:
    interface = source.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise DTypeError("A masked GPU array cannot become a Var.")
    dtype = dtype_named(np.dtype(interface["typestr"]).name)
    with LOCK:
        driver().cuCtxSynchronize()  # many producers name no stream, though they use one
    in_bytes = interface.get("strides")
    strides = None if in_bytes is None else tuple(step // dtype.itemsize for step in in_bytes)
    return DeviceArray(interface["data"][0], tuple(interface["shape"]), strides, dtype, source)
