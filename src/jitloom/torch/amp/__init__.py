"""Mixed precision."""

from jitloom.torch._compat.absent import absent as _absent
from jitloom.torch._compat.packages import export_all as _export_all
from jitloom.torch.amp.autocast_mode import *  # noqa: F403
from jitloom.torch.amp.grad_scaler import GradScaler as GradScaler

_export_all(globals())
__getattr__ = _absent(__name__)
