"""A just-in-time deep-learning framework: array code, differentiated, fused and compiled."""

from jitloom import init, nn, optim
from jitloom._engine.errors import (
    AxisError,
    CompileError,
    DeviceError,
    DTypeError,
    GradientError,
    IndexSyntaxError,
    JitloomError,
    OutOfMemoryError,
    ShapeError,
)
from jitloom._exports_custom import *  # noqa: F403
from jitloom._exports_data import *  # noqa: F403
from jitloom._exports_files import *  # noqa: F403
from jitloom._exports_nn import *  # noqa: F403
from jitloom._on_demand import attribute as __getattr__
from jitloom._var.dtypes import NanoString
from jitloom._var.dtypes import NanoString as dtype  # noqa: N813
from jitloom._var.flags import enable_grad, flag_scope, flags, no_grad
from jitloom._var.functions import *  # noqa: F403
from jitloom._var.nano_vector import NanoVector
from jitloom._var.tensor import Var
from jitloom._version import __version__
from jitloom.insight import explain, stats
from jitloom.nn import Module
