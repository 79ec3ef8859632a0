"""Passing arrays to and from other libraries, and PyTorch's ways to name a dtype or device."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

import numpy as np

from jitloom._var import tensor
from jitloom._var.flags import flags

if TYPE_CHECKING:
    from jitloom._var.tensor import Var

__all__ = ["cpu", "cuda", "from_dlpack", "from_torch", "to"]

_HOST = (1, 0)
"""DLPack's device type and number for ordinary memory."""

_DEVICE = re.compile(r"(cpu|cuda)(:0)?")


def dlpack_device(x: Var) -> tuple[int, int]:
    return _HOST


def to_dlpack(x: Var, **options: Any) -> Any:
    """A capsule of host memory. As with `.data`, the Var sees writes to it until it is assigned."""
    if x.dtype == "bfloat16":
        raise BufferError("A Var of bfloat16 cannot be exported. Cast it to float32 first.")
    must_copy = options.pop("copy", None)
    given = {name: value for name, value in options.items() if value is not None}
    return (x.numpy() if must_copy else x.data).__dlpack__(**given)


def from_dlpack(x: Any) -> Var:
    """A copy, in its own dtype, of an array in host memory that has `__dlpack__`."""
    if isinstance(x, tensor.Var):
        return x.detach()
    if not hasattr(x, "__dlpack__"):
        raise TypeError(f"from_dlpack takes an array with __dlpack__, but got {type(x).__name__}.")
    array = np.from_dlpack(x)
    return tensor.Var(array, array.dtype)


def from_torch(x: Any) -> Var:
    """A copy of a PyTorch tensor, narrowed as by `array`."""
    x = x.detach().cpu()
    if str(x.dtype) == "torch.bfloat16":
        return tensor.Var(x.float().numpy(), "bfloat16")
    return tensor.Var(x.numpy())


def cpu(x: Var) -> Var:
    """A clone: a Var has no device of its own."""
    return x.clone()


def cuda(x: Var) -> Var:
    """Set `flags.use_cuda`, which holds for all Vars, and return `x`."""
    flags.use_cuda = 1
    return x


def to(x: Var, *args: Any, **keywords: Any) -> Var:
    """Cast to a dtype, or to that of a Var. A device of "cuda" sets `flags.use_cuda`."""
    if unknown := keywords.keys() - {"dtype", "device", "other", "non_blocking", "copy"}:
        raise TypeError(f"to got the unknown keyword {min(unknown)!r}.")
    result, devices = x.clone(), []
    for given in (*args, *keywords.values()):
        if given is None or isinstance(given, bool):  # non_blocking and copy: both always hold
            continue
        if isinstance(given, tensor.Var):
            result = x.cast(given.dtype)
        elif device := _DEVICE.fullmatch(str(given)):
            devices.append(device[1])
        elif str(given).startswith("cuda"):
            raise ValueError(f"to got {given!r}, but a process uses one GPU, which is 'cuda'.")
        else:
            result = x.cast(given)
    return cuda(result) if "cuda" in devices else result
