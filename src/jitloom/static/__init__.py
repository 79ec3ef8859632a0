"""Turns a function into a program that replays without its Python. Use it through `jitloom.jit`."""

from jitloom.static._errors import ConversionError, RetraceWarning
from jitloom.static._spec import InputSpec

__all__ = ["ConversionError", "InputSpec", "RetraceWarning"]
