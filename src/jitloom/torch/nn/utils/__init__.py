"""Gradient clipping, packed sequences, and other ways to hold a module's weights."""

from jitloom.torch._absent import absent as _absent
from jitloom.torch.nn.utils.clip_grad import *  # noqa: F403
from jitloom.torch.nn.utils.convert_parameters import *  # noqa: F403
from jitloom.torch.nn.utils.fusion import *  # noqa: F403
from jitloom.torch.nn.utils.init import skip_init
from jitloom.torch.nn.utils.spectral_norm import remove_spectral_norm, spectral_norm
from jitloom.torch.nn.utils.weight_norm import remove_weight_norm, weight_norm

__getattr__ = _absent(__name__)
