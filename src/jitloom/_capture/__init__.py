"""Turns a function into a program that replays without its Python. Use it through `jitloom.jit`."""

from jitloom._capture.errors import ConversionError, RetraceWarning
from jitloom._capture.spec import InputSpec

__all__ = ["ConversionError", "InputSpec", "RetraceWarning"]
