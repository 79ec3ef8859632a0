"""Jittor's name for its native module: the types, the flags and the ops."""

# ruff: noqa: F403
from jitloom import ops as ops
from jitloom._jittor.memory import clean_graph as clean_graph
from jitloom._jittor.memory import display_memory_info as display_memory_info
from jitloom._jittor.memory import gc as gc
from jitloom._jittor.memory import number_of_hold_vars as number_of_hold_vars
from jitloom._jittor.memory import number_of_lived_ops as number_of_lived_ops
from jitloom._jittor.memory import number_of_lived_vars as number_of_lived_vars
from jitloom._jittor.profiler import profiler as profiler
from jitloom._var.dtypes import NanoString as NanoString
from jitloom._var.fetching import fetch_sync as fetch_sync
from jitloom._var.flags import flags as flags
from jitloom._var.function import tape_together as tape_together
from jitloom._var.functions import *
from jitloom._var.housekeeping import cleanup as cleanup
from jitloom._var.nano_vector import NanoVector as NanoVector
from jitloom._var.placement import get_device_count as get_device_count
from jitloom._var.tensor import Var as Var
