"""`DataParallel`, for the one device that a process has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jitloom import torch
from jitloom.torch._compat.absent import lacks
from jitloom.torch._tensor import Tensor
from jitloom.torch.nn.modules.module import Module

__all__ = ["DataParallel"]


class DataParallel(Module):
    """Runs `module` on the GPU if there is one. Its keys begin with "module.", as PyTorch's do."""

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[Any] | None = None,
        output_device: Any = None,
        dim: int = 0,
    ) -> None:
        super().__init__()
        self.module, self.dim, self.output_device = module, dim, output_device
        self.device_ids = list(device_ids or [0]) if torch.cuda.is_available() else []
        if len(self.device_ids) > 1:
            raise lacks("DataParallel over several device_ids")
        if self.device_ids:
            module.to(self.device_ids[0])

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if self.device_ids:
            inputs = tuple(x.to(self.device_ids[0]) if isinstance(x, Tensor) else x for x in inputs)
        return self.module(*inputs, **kwargs)
