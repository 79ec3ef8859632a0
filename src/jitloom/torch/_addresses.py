"""Addresses for `data_ptr`, which libraries compare to find aliases, and read to save tensors.

Values move, so the address is that of a mirror: a copy on the host that all aliases share. Its
pages take no memory until it is filled.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from jitloom.torch._aliasing import Family, root_of
from jitloom.torch._exchange import elements
from jitloom.torch._host import HostCell
from jitloom.torch._publishing import method
from jitloom.torch._tensor import Tensor


def _family_with_mirror(root: Tensor) -> tuple[Family, NDArray[np.uint8]]:
    family = root._family = root._family or Family(root)
    if family.mirror is None:
        shape, strides, *_ = root._strided()
        reach = sum(max(extent - 1, 0) * step for extent, step in zip(shape, strides, strict=True))
        family.mirror = np.empty((reach + 1) * root.itemsize, np.uint8)
    return family, family.mirror


def storage_address(x: Tensor) -> int:
    return _family_with_mirror(root_of(x))[1].ctypes.data


@method()
def data_ptr(input: Tensor) -> int:
    """Where the elements, as they are now, can be read. Writing there changes nothing."""
    root = root_of(input)
    family, mirror = _family_with_mirror(root)
    if family.mirrored != root._stored.serial or type(root._cell) is HostCell or root._parts:
        strides = [step * root.itemsize for step in root._strided().strides]
        np.ndarray(root.shape, root.dtype._numpy, mirror, strides=strides)[...] = elements(root)
        family.mirrored = root._stored.serial
    offset = 0 if root is input else input._strided().offset
    return mirror.ctypes.data + offset * root.itemsize
