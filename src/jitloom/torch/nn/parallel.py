"""`DataParallel`, for the one device that a process has, and `DistributedDataParallel`."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from jitloom import torch
from jitloom._engine.backends.world import WORLD
from jitloom.distributed._collectives import BUCKET_BYTES
from jitloom.torch._compat.absent import absent, unsupported
from jitloom.torch._compat.packages import alias_submodules
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.autograd._backward import DUE
from jitloom.torch.autograd._ddp import Replica
from jitloom.torch.distributed._groups import resolve_group
from jitloom.torch.distributed.utils import _broadcast, _sync_module_states
from jitloom.torch.nn.modules.module import Module

__all__ = ["DataParallel", "DistributedDataParallel"]

_IGNORED = "_ddp_params_and_buffers_to_ignore"
"""A module's list of the tensors that each rank keeps to itself."""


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
            raise unsupported("DataParallel over several device_ids")
        if self.device_ids:
            module.to(self.device_ids[0])

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if self.device_ids:
            inputs = tuple(x.to(self.device_ids[0]) if isinstance(x, Tensor) else x for x in inputs)
        return self.module(*inputs, **kwargs)


class DistributedDataParallel(Module):
    """Starts from rank 0's `module`, and averages its gradients over the ranks in `backward`.

    `bucket_cap_mb` sizes the buckets. `gradient_as_bucket_view` and `static_graph` change no
    result, and ask for savings that are always made. A rank has one device, so `output_device` and
    `dim` have nothing to choose, and PyTorch itself ignores `check_reduction`.
    """

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[Any] | None = None,
        output_device: Any = None,
        dim: int = 0,
        broadcast_buffers: bool = True,
        init_sync: bool = True,
        process_group: Any = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        check_reduction: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
    ) -> None:
        super().__init__()
        self.process_group = resolve_group(process_group)
        ignored = getattr(module, _IGNORED, ())
        trained = {
            n: x for n, x in module.named_parameters() if x.requires_grad and n not in ignored
        }
        if not trained:
            raise RuntimeError("DistributedDataParallel got a module with nothing to train.")
        if any(x.is_complex() for x in trained.values()):
            raise unsupported("complex parameters in DistributedDataParallel")
        if len(device_ids or ()) > 1:
            raise ValueError(f"A rank has one device, but device_ids is {device_ids}.")
        for each in device_ids or ():
            torch.cuda.set_device(each)
        self.module, self.device_ids, self.output_device = module, device_ids, output_device
        self.dim, self.broadcast_buffers = dim, broadcast_buffers
        self.find_unused_parameters, self.static_graph = find_unused_parameters, static_graph
        self.require_backward_grad_sync = True
        bucket_bytes = BUCKET_BYTES if bucket_cap_mb is None else int(bucket_cap_mb * (1 << 20))
        may_be_unused, ranks = find_unused_parameters or static_graph, self.process_group._ranks
        self._replica = Replica(trained, may_be_unused, bucket_bytes, ranks)
        self._has_trained = True
        """Whether the last call may have moved the buffers apart."""
        if init_sync:
            _sync_module_states(module, process_group, bucket_bytes, 0, ignored, broadcast_buffers)

    def _get_ddp_logging_data(self) -> dict[str, Any]:
        """Lightning looks in it for advice, of which there is none."""
        return {}

    @property
    def reducer(self) -> Replica:
        return self._replica

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if self.broadcast_buffers and self._has_trained:
            ignored = getattr(self.module, _IGNORED, ())
            buffers = [x for name, x in self.module.named_buffers() if name not in ignored]
            _broadcast(buffers, "buffers", self._replica.ranks)
        is_due = self._has_trained = torch.is_grad_enabled() and self.require_backward_grad_sync
        if torch.is_grad_enabled() and WORLD.is_active:
            DUE.mark(self._replica, is_due=is_due)
            self._replica.has_own_gradients |= not is_due
        return self.module(*inputs, **kwargs)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Gradients of the calls inside stay on each rank, until the next one outside."""
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before


__path__: list[str] = []
alias_submodules(
    __name__,
    sys.modules[__name__],
    data_parallel="DataParallel",
    distributed="DistributedDataParallel",
)
__getattr__ = absent(__name__)
