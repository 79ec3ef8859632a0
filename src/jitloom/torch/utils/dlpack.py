"""DLPack's capsules, for libraries that predate `__dlpack__`."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np

from jitloom import torch
from jitloom.torch._compat.absent import publish_module
from jitloom.torch._tensor.tensor import Tensor


def to_dlpack(tensor: Tensor) -> Any:
    return tensor.detach().__dlpack__()


def from_dlpack(ext_tensor: Any) -> Tensor:
    """Of a capsule, or of an array that has `__dlpack__`."""
    if hasattr(ext_tensor, "__dlpack__"):
        return torch.from_dlpack(ext_tensor)
    host = np.empty(0).__dlpack_device__
    return torch.from_dlpack(
        SimpleNamespace(__dlpack__=lambda **_: ext_tensor, __dlpack_device__=host)
    )


publish_module(globals())
