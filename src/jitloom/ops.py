"""Jittor's name for the native ops. Here they are the functions of `jitloom` itself."""

from jitloom._var.functions import *  # noqa: F403
