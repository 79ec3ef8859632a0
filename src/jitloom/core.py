"""Jittor's name for its native module: the types, the flags and the ops."""

# ruff: noqa: F401, F403
from jitloom import ops
from jitloom._var.dtypes import NanoString
from jitloom._var.fetching import fetch_sync
from jitloom._var.flags import flags
from jitloom._var.function import tape_together
from jitloom._var.functions import *
from jitloom._var.housekeeping import cleanup
from jitloom._var.nano_vector import NanoVector
from jitloom._var.placement import get_device_count
from jitloom._var.tensor import Var
from jitloom.insight._memory import (
    clean_graph,
    display_memory_info,
    gc,
    number_of_hold_vars,
    number_of_lived_ops,
    number_of_lived_vars,
)
from jitloom.insight._profiler import profiler
