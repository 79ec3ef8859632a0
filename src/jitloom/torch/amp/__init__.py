"""Mixed precision."""

from jitloom.torch._absent import absent as _absent
from jitloom.torch.amp.autocast_mode import *  # noqa: F403
from jitloom.torch.amp.grad_scaler import GradScaler

__getattr__ = _absent(__name__)
