"""The layers and losses as functions."""

from jitloom.torch._absent import absent as _absent
from jitloom.torch.nn.functional._activations import *  # noqa: F403
from jitloom.torch.nn.functional._attention import *  # noqa: F403
from jitloom.torch.nn.functional._convolution import *  # noqa: F403
from jitloom.torch.nn.functional._dropout import *  # noqa: F403
from jitloom.torch.nn.functional._embedding import *  # noqa: F403
from jitloom.torch.nn.functional._losses import *  # noqa: F403
from jitloom.torch.nn.functional._normalization import *  # noqa: F403
from jitloom.torch.nn.functional._pooling import *  # noqa: F403
from jitloom.torch.nn.functional._resampling import *  # noqa: F403

__getattr__ = _absent(__name__)
