"""Data sets, samplers and the loader that makes batches of them."""

from jitloom.torch._compat.absent import absent as _absent
from jitloom.torch.utils.data import dataloader, dataset, distributed, sampler
from jitloom.torch.utils.data.dataloader import *  # noqa: F403
from jitloom.torch.utils.data.dataset import *  # noqa: F403
from jitloom.torch.utils.data.distributed import *  # noqa: F403
from jitloom.torch.utils.data.sampler import *  # noqa: F403

__all__: list[str] = []
__all__ += dataloader.__all__
__all__ += dataset.__all__
__all__ += distributed.__all__
__all__ += sampler.__all__

__getattr__ = _absent(__name__)
