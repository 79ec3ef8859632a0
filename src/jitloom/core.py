"""Jittor's name for its native module: the types, the flags and the ops."""

from jitloom import ops  # noqa: F401
from jitloom._var.dtypes import NanoString  # noqa: F401
from jitloom._var.flags import flags  # noqa: F401
from jitloom._var.functions import *  # noqa: F403
from jitloom._var.nano_vector import NanoVector  # noqa: F401
from jitloom._var.tensor import Var  # noqa: F401
