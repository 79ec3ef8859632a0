"""Every function on Vars, for the modules that offer them all."""
# ruff: noqa: F401, F403

from jitloom._var.adopting import *
from jitloom._var.arithmetic import *
from jitloom._var.assigning import *
from jitloom._var.creation import *
from jitloom._var.dtypes import (
    bfloat16,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from jitloom._var.dtypes import bool_ as bool
from jitloom._var.dtypes import float16 as half
from jitloom._var.dtypes import float32 as float
from jitloom._var.dtypes import float64 as double
from jitloom._var.dtypes import int32 as int
from jitloom._var.exchange import *
from jitloom._var.execution import *
from jitloom._var.gradients import *
from jitloom._var.images import *
from jitloom._var.indexing import *
from jitloom._var.inspection import *
from jitloom._var.joining import *
from jitloom._var.matrices import *
from jitloom._var.meta import *
from jitloom._var.ordering import *
from jitloom._var.points import *
from jitloom._var.rearranging import *
from jitloom._var.reductions import *
from jitloom._var.sampling import *
from jitloom._var.searching import *
from jitloom._var.shaping import *
from jitloom._var.special import *

# Older names.
from jitloom._var.creation import index as index_var  # isort: skip
from jitloom._var.ordering import cumprod as numpy_cumprod  # isort: skip
from jitloom._var.ordering import cumsum as numpy_cumsum  # isort: skip
