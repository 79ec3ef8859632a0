"""Collectives that have a gradient."""

from jitloom.torch._compat.absent import absent as _absent
from jitloom.torch.distributed.nn.functional import all_gather

__getattr__ = _absent(__name__)
