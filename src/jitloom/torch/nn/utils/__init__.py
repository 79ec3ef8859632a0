"""Gradient clipping, packed sequences, and other ways to hold a module's weights."""

# ruff: noqa: F403
from jitloom._pickle_paths import set_public_module as _set_public_module
from jitloom.torch._compat import packages as _packages
from jitloom.torch._compat.absent import absent as _absent
from jitloom.torch.nn.utils import _conversion, _weight_norms
from jitloom.torch.nn.utils._conversion import *
from jitloom.torch.nn.utils._weight_norms import *
from jitloom.torch.nn.utils.clip_grad import *

_packages.export_all(globals())
_packages.alias_submodules(__name__, _conversion, convert_parameters="", fusion="", init="")
_packages.alias_submodules(
    __name__, _weight_norms, weight_norm="WeightNorm", spectral_norm="SpectralNorm"
)
_set_public_module(globals())
__getattr__ = _absent(__name__)
