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
from jitloom._submodules import submodule as __getattr__
from jitloom._var.arithmetic import (
    abs,
    acos,
    acosh,
    add,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    bitwise_and,
    bitwise_not,
    bitwise_or,
    bitwise_xor,
    cast,
    ceil,
    clamp,
    cos,
    cosh,
    divide,
    equal,
    erf,
    exp,
    floor,
    floor_divide,
    greater,
    greater_equal,
    left_shift,
    less,
    less_equal,
    log,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    matmul,
    maximum,
    minimum,
    mod,
    multiply,
    negative,
    not_equal,
    pow,
    right_shift,
    sigmoid,
    sign,
    sin,
    sinh,
    sqr,
    sqrt,
    subtract,
    tan,
    tanh,
    ternary,
)
from jitloom._var.creation import (
    arange,
    array,
    full,
    full_like,
    index,
    ones,
    ones_like,
    rand,
    randn,
    random,
    seed,
    set_global_seed,
    zeros,
    zeros_like,
)
from jitloom._var.dtypes import (
    NanoString,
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
from jitloom._var.execution import sync, sync_all
from jitloom._var.flags import enable_grad, flag_scope, flags, no_grad
from jitloom._var.gradients import detach, grad
from jitloom._var.indexing import gather, getitem, index_select, masked_fill, scatter, setitem
from jitloom._var.joining import cat, chunk, concat, split, stack, unbind
from jitloom._var.meta import reindex, reindex_reduce, reindex_var
from jitloom._var.nano_vector import NanoVector
from jitloom._var.reductions import (
    arg_reduce,
    argmax,
    argmin,
    max,
    mean,
    min,
    prod,
    reduce,
    std,
    sum,
    var,
)
from jitloom._var.searching import nonzero, where
from jitloom._var.shaping import broadcast, flatten, reshape, squeeze, transpose, unsqueeze
from jitloom._var.shaping import broadcast as broadcast_var
from jitloom._var.shaping import reshape as view
from jitloom._var.shaping import transpose as permute
from jitloom._var.tensor import Var
from jitloom._version import __version__
from jitloom.insight import explain, stats
from jitloom.nn import Module
