"""Checkpoint files, read and written as NumPy arrays for any front end."""

from jitloom.checkpoint._errors import CheckpointError
from jitloom.checkpoint._placeholders import Placeholder

__all__ = ["CheckpointError", "Placeholder"]
