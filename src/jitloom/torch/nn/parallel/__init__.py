"""Running a module on several devices."""

from jitloom.torch._compat.absent import absent as _absent
from jitloom.torch.nn.parallel.data_parallel import DataParallel
from jitloom.torch.nn.parallel.distributed import DistributedDataParallel

__all__ = ["DataParallel", "DistributedDataParallel"]

__getattr__ = _absent(__name__)
