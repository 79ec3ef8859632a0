"""Jittor's name for the native ops. Here they are the functions of `jitloom` itself."""

# ruff: noqa: F401, F403
from jitloom._var.custom_code import code
from jitloom._var.fetching import fetch_list as fetch
from jitloom._var.function import tape
from jitloom._var.functions import *
from jitloom._var.numpy_code import numpy_code
