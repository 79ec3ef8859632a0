"""Collectives and messages among the ranks that an MPI launcher has started."""

from jitloom.torch._compat.absent import absent as _absent
from jitloom.torch.distributed.distributed_c10d import *  # noqa: F403

__getattr__ = _absent(__name__)
