"""Jittor's name for the native ops. Here they are the functions of `jitloom` itself."""

# ruff: noqa: F403
from jitloom._var.custom_code import code as code
from jitloom._var.fetching import fetch_list as _fetch_list
from jitloom._var.function import tape as tape
from jitloom._var.functions import *
from jitloom._var.numpy_code import numpy_code as numpy_code

fetch = _fetch_list
