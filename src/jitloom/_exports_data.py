"""Top-level names: data."""

from jitloom import lr_scheduler

__all__ = ["lr_scheduler"]
