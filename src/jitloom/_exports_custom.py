"""Top-level names: custom ops, scopes, and looking inside."""

# ruff: noqa: F401
from jitloom._var.custom_code import code
from jitloom._var.custom_ops import compile_custom_op, compile_custom_ops
from jitloom._var.fetching import fetch, fetch_sync
from jitloom._var.flags import log_capture_scope, profile_scope
from jitloom._var.function import Function, register_hook, tape, tape_together
from jitloom._var.housekeeping import clean, cleanup, dirty_fix_pytorch_runtime_error
from jitloom._var.numpy_code import numpy_code
from jitloom._var.placement import get_device_count
from jitloom._var.single_process import in_mpi, mpi, rank, single_process_scope, world_size
from jitloom.insight._log import LOG
from jitloom.insight._memory import (
    clean_graph,
    display_memory_info,
    gc,
    liveness_info,
    number_of_hold_vars,
    number_of_lived_ops,
    number_of_lived_vars,
)
from jitloom.insight._profiler import profiler
