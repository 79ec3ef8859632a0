"""Collectives that have a gradient."""

from __future__ import annotations

from typing import Any

from jitloom.torch._compat.absent import publish_module
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.distributed._collectives import completed, from_all
from jitloom.torch.distributed._groups import resolve_group


def all_gather(tensor: Tensor, group: Any = None) -> tuple[Tensor, ...]:
    """Every rank's `tensor`. Its gradient is the sum of those that the ranks find for it."""
    rows = from_all("all_gather", tensor, resolve_group(group))
    completed(async_op=False)
    return tuple(rows)


publish_module(globals())
