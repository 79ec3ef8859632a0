"""Passing arrays to and from other libraries, and PyTorch's ways to name a dtype or device."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

import numpy as np

from jitloom._engine.purity import impure
from jitloom._var import tensor
from jitloom._var.flags import flags

# All that concerns the GPU is imported on first use.
# ruff: noqa: PLC0415
if TYPE_CHECKING:
    from jitloom._engine.backends.cuda.exchange import DeviceArray
    from jitloom._var.tensor import Var


_HOST = 1, 0
"""DLPack's device type and number for ordinary memory."""
_GPU_TYPE = 2

_DEVICE = re.compile(r"(cpu|cuda)(:0)?")


def _is_on_gpu(x: Var) -> bool:
    return x._stored.device.name == "cuda"


def _exported(x: Var) -> DeviceArray:
    from jitloom._engine.tensor.gpu_exchange import exported

    shared = exported(x, vars(x).get("_export"))
    vars(x)["_export"] = shared.owner  # the CUDA array interface has no other way to keep it alive
    return shared


def dlpack_device(x: Var) -> tuple[int, int]:
    if not _is_on_gpu(x):
        return _HOST
    from jitloom._engine.backends.cuda import exchange

    return exchange.dlpack_device()


def to_dlpack(x: Var, **options: Any) -> Any:
    """A capsule of the Var's memory, whose writes the Var sees until it is assigned."""
    must_copy, wanted = options.pop("copy", None), options.get("dl_device")
    if wanted not in (None, _HOST, own := dlpack_device(x)):
        raise BufferError(f"A Var on the DLPack device {own} cannot be exported to {wanted}.")
    if _is_on_gpu(x) and wanted != _HOST:
        return _exported(x.detach() if must_copy else x).capsule()  # it is ready for any stream
    if x.dtype == "bfloat16":
        raise BufferError("A Var of bfloat16 cannot be exported. Cast it to float32 first.")
    given = {name: value for name, value in options.items() if value is not None}
    return (x.numpy() if must_copy else x.data).__dlpack__(**given)


def cuda_array_interface(x: Var) -> dict[str, Any]:
    """Describes the Var's GPU memory, whose writes the Var sees until it is assigned."""
    if not _is_on_gpu(x) or x.dtype == "bfloat16":
        raise AttributeError("Only a Var on the GPU, not of bfloat16, has a CUDA array interface.")
    shared = _exported(x)
    return shared.interface(shared.dtype.numpy.str)


@impure
def from_dlpack(x: Any) -> Var:
    """A copy, in its own dtype, of an array with `__dlpack__` or `__cuda_array_interface__`."""
    if isinstance(x, tensor.Var):
        return x.detach()
    has_dlpack = hasattr(x, "__dlpack__")
    if has_dlpack and x.__dlpack_device__()[0] != _GPU_TYPE:
        array = np.from_dlpack(x)
        return tensor.Var(array, array.dtype)
    if not has_dlpack and not hasattr(x, "__cuda_array_interface__"):
        raise TypeError(f"from_dlpack takes an array with __dlpack__, but got {type(x).__name__}.")
    from jitloom._engine.tensor.gpu_exchange import imported

    return imported(tensor.Var, x)


@impure
def from_torch(x: Any) -> Var:
    """A copy of a PyTorch tensor, narrowed as by `array`."""
    x = x.detach().cpu()
    if str(x.dtype) == "torch.bfloat16":
        return tensor.Var(x.float().numpy(), "bfloat16")
    return tensor.Var(x.numpy())


@impure
def cpu(x: Var) -> Var:
    """A clone: a Var has no device of its own."""
    return x.clone()


@impure
def cuda(x: Var) -> Var:
    """Set `flags.use_cuda`, which holds for all Vars, and return `x`."""
    flags.use_cuda = 1
    return x


@impure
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
