"""Jittor's name for the native ops. Here they are the functions of `jitloom` itself."""

# ruff: noqa: F403
from jitloom._jittor.autograd import tape as tape
from jitloom._jittor.custom_ops import code as code
from jitloom._jittor.custom_ops import numpy_code as numpy_code
from jitloom._jittor.execution import fetch_list as _fetch_list
from jitloom._jittor.functions import *

fetch = _fetch_list
