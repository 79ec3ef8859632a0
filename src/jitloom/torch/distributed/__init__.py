"""Collectives among the ranks that an MPI launcher has started. There is one group, the world."""

from jitloom.torch._absent import absent as _absent
from jitloom.torch.distributed._collectives import *  # noqa: F403
from jitloom.torch.distributed._group import *  # noqa: F403

__getattr__ = _absent(__name__)
