"""The `jitloom` command."""

from jitloom._pickle_paths import set_public_module as _set_public_module
from jitloom.cli._main import main

__all__ = ["main"]
_set_public_module(globals())
