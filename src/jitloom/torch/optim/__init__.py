"""Optimisers and learning-rate schedules."""

from jitloom.torch._compat.absent import absent as _absent
from jitloom.torch.optim import lr_scheduler
from jitloom.torch.optim.adadelta import Adadelta
from jitloom.torch.optim.adagrad import Adagrad
from jitloom.torch.optim.adam import Adam
from jitloom.torch.optim.adamax import Adamax
from jitloom.torch.optim.adamw import AdamW
from jitloom.torch.optim.asgd import ASGD
from jitloom.torch.optim.lbfgs import LBFGS
from jitloom.torch.optim.muon import Muon
from jitloom.torch.optim.nadam import NAdam
from jitloom.torch.optim.optimizer import Optimizer
from jitloom.torch.optim.radam import RAdam
from jitloom.torch.optim.rmsprop import RMSprop
from jitloom.torch.optim.rprop import Rprop
from jitloom.torch.optim.sgd import SGD
from jitloom.torch.optim.sparse_adam import SparseAdam

__all__ = [
    "ASGD",
    "LBFGS",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Muon",
    "NAdam",
    "Optimizer",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SparseAdam",
    "lr_scheduler",
]

__getattr__ = _absent(__name__)
