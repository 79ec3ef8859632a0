"""Jittor's name for its native module: the types, the flags and the ops."""

# ruff: noqa: F403
from jitloom import ops as ops
from jitloom._jittor.autograd import tape_together as tape_together
from jitloom._jittor.execution import cleanup as cleanup
from jitloom._jittor.execution import fetch_sync as fetch_sync
from jitloom._jittor.flags import flags as flags
from jitloom._jittor.flags import get_device_count as get_device_count
from jitloom._jittor.functions import *
from jitloom._jittor.memory import clean_graph as clean_graph
from jitloom._jittor.memory import display_memory_info as display_memory_info
from jitloom._jittor.memory import gc as gc
from jitloom._jittor.memory import number_of_hold_vars as number_of_hold_vars
from jitloom._jittor.memory import number_of_lived_ops as number_of_lived_ops
from jitloom._jittor.memory import number_of_lived_vars as number_of_lived_vars
from jitloom._jittor.methods.base import NanoString as NanoString
from jitloom._jittor.methods.base import NanoVector as NanoVector
from jitloom._jittor.profiler import profiler as profiler
from jitloom._jittor.var import Var as Var
