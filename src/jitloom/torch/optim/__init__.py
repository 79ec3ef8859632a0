"""Optimisers and learning-rate schedules."""

from jitloom._pickle_paths import set_public_module as _set_public_module
from jitloom.torch._compat import packages as _packages
from jitloom.torch._compat.absent import absent as _absent
from jitloom.torch.optim import _algorithms, lr_scheduler
from jitloom.torch.optim._algorithms import *  # noqa: F403
from jitloom.torch.optim.lbfgs import LBFGS as LBFGS
from jitloom.torch.optim.optimizer import Optimizer as Optimizer

_packages.export_all(globals(), "lr_scheduler")
_NAMES = vars(_algorithms)["__all__"]
_PATHS = {name.lower(): name for name in _NAMES if name not in ("SparseAdam", "Muon", "Adafactor")}
_packages.alias_submodules(
    __name__, _algorithms, **_PATHS, sparse_adam="SparseAdam", muon="", _adafactor=""
)
_set_public_module(globals())
__getattr__ = _absent(__name__)
