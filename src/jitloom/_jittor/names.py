"""The functions and classes at the top level of `jitloom`."""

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
from jitloom._jittor.autograd import Function, tape, tape_together
from jitloom._jittor.creation import get_rng_state, set_rng_state
from jitloom._jittor.custom_ops import code, compile_custom_op, compile_custom_ops, numpy_code
from jitloom._jittor.execution import cleanup, dirty_fix_pytorch_runtime_error, fetch, fetch_sync
from jitloom._jittor.files import load, safepickle, safeunpickle, save
from jitloom._jittor.flags import (
    enable_grad,
    flag_scope,
    flags,
    get_device_count,
    log_capture_scope,
    no_grad,
    profile_scope,
)
from jitloom._jittor.functions import *  # noqa: F403
from jitloom._jittor.log import LOG
from jitloom._jittor.loops import scan
from jitloom._jittor.memory import (
    clean_graph,
    display_max_memory_info,
    display_memory_info,
    gc,
    get_max_memory_info,
    get_mem_info,
    liveness_info,
    number_of_hold_vars,
    number_of_lived_ops,
    number_of_lived_vars,
)
from jitloom._jittor.methods.base import NanoString, NanoVector
from jitloom._jittor.methods.base import NanoString as dtype  # noqa: N813
from jitloom._jittor.mpi import mpi, rank, single_process_scope, world_size
from jitloom._jittor.profiler import profile_mark, profiler
from jitloom._jittor.scopes import clean, find_vars, make_var, var_scope
from jitloom._jittor.transforms import hessian, jacobian, jvp, vjp, vmap
from jitloom._jittor.var import Var
from jitloom._pickle_paths import set_public_module as _set_public_module
from jitloom.checkpoint import CheckpointError
from jitloom.insight import NanError, detect_nan, explain, profile, profile_memory, stats

register_hook = Var.register_hook

_set_public_module(globals(), "jitloom")
