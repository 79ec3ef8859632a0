"""The functions and classes at the top level of `jitloom`."""

from jitloom._alias import alias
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
from jitloom._jittor.log import LOG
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
from jitloom._jittor.profiler import profile_mark, profiler
from jitloom._var.custom_code import code
from jitloom._var.custom_ops import compile_custom_op, compile_custom_ops
from jitloom._var.dtypes import NanoString
from jitloom._var.dtypes import NanoString as dtype  # noqa: N813
from jitloom._var.fetching import fetch, fetch_sync
from jitloom._var.files import load, safepickle, safeunpickle, save
from jitloom._var.flags import (
    enable_grad,
    flag_scope,
    flags,
    log_capture_scope,
    no_grad,
    profile_scope,
)
from jitloom._var.function import Function, tape, tape_together
from jitloom._var.functions import *  # noqa: F403
from jitloom._var.hooks import register_hook
from jitloom._var.housekeeping import clean, cleanup, dirty_fix_pytorch_runtime_error
from jitloom._var.mpi import mpi, rank, single_process_scope, world_size
from jitloom._var.nano_vector import NanoVector
from jitloom._var.numpy_code import numpy_code
from jitloom._var.placement import get_device_count
from jitloom._var.random_state import get_rng_state, set_rng_state
from jitloom._var.scopes import find_vars, make_var, var_scope
from jitloom._var.tensor import Var
from jitloom.checkpoint import CheckpointError
from jitloom.insight import NanError, detect_nan, explain, profile, profile_memory, stats
