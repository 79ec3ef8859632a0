"""Data sets, samplers and the loader that makes batches of them."""

from jitloom.torch._compat.absent import absent as _absent
from jitloom.torch._compat.packages import export_all as _export_all
from jitloom.torch.utils.data.dataloader import *  # noqa: F403
from jitloom.torch.utils.data.dataset import *  # noqa: F403
from jitloom.torch.utils.data.distributed import *  # noqa: F403
from jitloom.torch.utils.data.sampler import *  # noqa: F403

_export_all(globals())
__getattr__ = _absent(__name__)
