"""The layers, each family in the module where PyTorch has it."""

from jitloom.torch._absent import absent as _absent
from jitloom.torch.nn.modules.activation import *  # noqa: F403
from jitloom.torch.nn.modules.batchnorm import *  # noqa: F403
from jitloom.torch.nn.modules.channelshuffle import *  # noqa: F403
from jitloom.torch.nn.modules.container import *  # noqa: F403
from jitloom.torch.nn.modules.conv import *  # noqa: F403
from jitloom.torch.nn.modules.distance import *  # noqa: F403
from jitloom.torch.nn.modules.dropout import *  # noqa: F403
from jitloom.torch.nn.modules.flatten import *  # noqa: F403
from jitloom.torch.nn.modules.fold import *  # noqa: F403
from jitloom.torch.nn.modules.instancenorm import *  # noqa: F403
from jitloom.torch.nn.modules.linear import *  # noqa: F403
from jitloom.torch.nn.modules.loss import *  # noqa: F403
from jitloom.torch.nn.modules.module import Module
from jitloom.torch.nn.modules.normalization import *  # noqa: F403
from jitloom.torch.nn.modules.padding import *  # noqa: F403
from jitloom.torch.nn.modules.pixelshuffle import *  # noqa: F403
from jitloom.torch.nn.modules.pooling import *  # noqa: F403
from jitloom.torch.nn.modules.rnn import *  # noqa: F403
from jitloom.torch.nn.modules.sparse import *  # noqa: F403
from jitloom.torch.nn.modules.transformer import *  # noqa: F403
from jitloom.torch.nn.modules.upsampling import *  # noqa: F403

__getattr__ = _absent(__name__)
