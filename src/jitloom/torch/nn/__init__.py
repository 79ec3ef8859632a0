"""Layers, losses and the `Module` that holds their parameters."""

from jitloom.torch._compat import packages as _packages
from jitloom.torch._compat.absent import absent as _absent
from jitloom.torch.nn import functional, init, modules, parallel, parameter, utils
from jitloom.torch.nn.modules import *  # noqa: F403
from jitloom.torch.nn.parallel import DataParallel as DataParallel
from jitloom.torch.nn.parameter import Buffer as Buffer
from jitloom.torch.nn.parameter import Parameter as Parameter
from jitloom.torch.nn.parameter import UninitializedBuffer as UninitializedBuffer
from jitloom.torch.nn.parameter import UninitializedParameter as UninitializedParameter

_packages.export_all(globals(), "functional", "init", "modules", "parallel", "parameter", "utils")
__getattr__ = _absent(__name__)
