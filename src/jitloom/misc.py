"""An older home of the functions on Vars, which are all in `jitloom` too."""

from jitloom._jittor.arguments import ntuple as _ntuple
from jitloom._jittor.functions import *  # noqa: F403
from jitloom._jittor.nn.losses import CTCLoss as CTCLoss
from jitloom._jittor.nn.losses import ctc_loss as ctc_loss

_single, _pair, _triple, _quadruple = _ntuple(1), _ntuple(2), _ntuple(3), _ntuple(4)
