"""Data sets, samplers and the loader that makes batches of them."""

from jitloom.torch._absent import absent as _absent
from jitloom.torch.utils.data.dataloader import *  # noqa: F403
from jitloom.torch.utils.data.dataset import *  # noqa: F403
from jitloom.torch.utils.data.distributed import DistributedSampler
from jitloom.torch.utils.data.sampler import *  # noqa: F403

__getattr__ = _absent(__name__)
