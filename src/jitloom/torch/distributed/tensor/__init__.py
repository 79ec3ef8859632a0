"""Distributed tensors are absent, but libraries describe their layouts as they are imported."""

from jitloom.torch._compat.absent import absent as _absent
from jitloom.torch.distributed.tensor.placement_types import Partial, Placement, Replicate, Shard

__getattr__ = _absent(__name__)
