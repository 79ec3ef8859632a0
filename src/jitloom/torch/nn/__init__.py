"""Layers, losses and the `Module` that holds their parameters."""

from jitloom.torch._compat.absent import absent as _absent
from jitloom.torch.nn import functional, init, modules, parallel, parameter, utils
from jitloom.torch.nn.modules import *  # noqa: F403
from jitloom.torch.nn.parallel import DataParallel
from jitloom.torch.nn.parameter import (
    Buffer,
    Parameter,
    UninitializedBuffer,
    UninitializedParameter,
)

__all__ = [
    "Buffer",
    "DataParallel",
    "Parameter",
    "UninitializedBuffer",
    "UninitializedParameter",
    "functional",
    "init",
    "modules",
    "parallel",
    "parameter",
    "utils",
]
__all__ += modules.__all__

__getattr__ = _absent(__name__)
