"""Giving every rank the tensors of one."""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import TYPE_CHECKING, Any

from jitloom._engine.ir.collective import Ranks
from jitloom.distributed._blocking import flush_collectives
from jitloom.distributed._collectives import broadcasts
from jitloom.torch._compat.absent import absent as _absent
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.distributed._groups import resolve_group

if TYPE_CHECKING:
    from jitloom.torch.nn.modules.module import Module


def _broadcast(tensors: Iterable[Tensor], subject: str, ranks: Ranks, root: int = 0) -> None:
    parts = [part.detach() for x in tensors for part in x._parts or (x,)]
    for part, value in broadcasts(Tensor, parts, root, subject, ranks):
        part._rebind(*value._tracked())


def _sync_module_states(
    module: Module,
    process_group: Any,
    broadcast_bucket_size: int,
    src: int,
    params_and_buffers_to_ignore: Container[str],
    broadcast_buffers: bool = True,
) -> None:
    """Lightning calls it by this name. The size of a bucket changes no result."""
    named = [*module.named_parameters(), *(module.named_buffers() if broadcast_buffers else ())]
    tensors = [x for name, x in named if name not in params_and_buffers_to_ignore]
    _broadcast(tensors, "parameters and buffers", resolve_group(process_group)._ranks, src)
    flush_collectives()


__getattr__ = _absent(__name__)
