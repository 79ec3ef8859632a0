"""Top-level names that come from `nn`."""

from jitloom import pool
from jitloom.nn._module import make_module

__all__ = ["make_module", "pool"]
