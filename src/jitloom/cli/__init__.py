"""The `jitloom` command."""

from jitloom.cli._main import main

__all__ = ["main"]
