"""The layers, by family. Each module path that PyTorch has for them can be imported."""

# ruff: noqa: F403
from jitloom.torch._compat import packages as _packages
from jitloom.torch._compat.absent import absent as _absent
from jitloom.torch.nn.modules import _reshaping, batchnorm, loss
from jitloom.torch.nn.modules._reshaping import *
from jitloom.torch.nn.modules.activation import *
from jitloom.torch.nn.modules.adaptive import *
from jitloom.torch.nn.modules.batchnorm import *
from jitloom.torch.nn.modules.container import *
from jitloom.torch.nn.modules.conv import *
from jitloom.torch.nn.modules.dropout import *
from jitloom.torch.nn.modules.linear import *
from jitloom.torch.nn.modules.loss import *
from jitloom.torch.nn.modules.module import Module as Module
from jitloom.torch.nn.modules.normalization import *
from jitloom.torch.nn.modules.padding import *
from jitloom.torch.nn.modules.pooling import *
from jitloom.torch.nn.modules.rnn import *
from jitloom.torch.nn.modules.sparse import *
from jitloom.torch.nn.modules.transformer import *

_packages.export_all(globals())
_packages.alias_submodules(
    __name__, batchnorm, instancenorm="InstanceNorm1d InstanceNorm2d InstanceNorm3d _InstanceNorm"
)
_packages.alias_submodules(
    __name__,
    loss,
    distance="CosineSimilarity PairwiseDistance",
    linear_cross_entropy_options="LinearCrossEntropyOptions",
)
_packages.alias_submodules(
    __name__,
    _reshaping,
    channelshuffle="ChannelShuffle",
    flatten="Flatten Unflatten",
    fold="Fold Unfold",
    pixelshuffle="PixelShuffle PixelUnshuffle",
    upsampling="Upsample UpsamplingBilinear2d UpsamplingNearest2d",
)
__getattr__ = _absent(__name__)
