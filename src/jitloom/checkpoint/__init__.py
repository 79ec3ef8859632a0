"""Checkpoint files, read and written as NumPy arrays for any front end."""

from jitloom._pickle_paths import set_public_module as _set_public_module
from jitloom.checkpoint._errors import CheckpointError
from jitloom.checkpoint._placeholders import ModulePlaceholder, Placeholder

__all__ = ["CheckpointError", "ModulePlaceholder", "Placeholder"]
_set_public_module(globals())
