"""Converting functions and modules into compiled graphs, and saving those. See docs/static.md."""

from jitloom._capture import ConversionError, InputSpec, RetraceWarning
from jitloom._capture.marks import (
    enable_check,
    enable_to_static,
    ignore_module,
    mark_dynamic,
    not_to_static,
)
from jitloom.jit._api import to_static
from jitloom.jit._saving import SavedModule, load, save

__all__ = [
    "ConversionError",
    "InputSpec",
    "RetraceWarning",
    "SavedModule",
    "enable_check",
    "enable_to_static",
    "ignore_module",
    "load",
    "mark_dynamic",
    "not_to_static",
    "save",
    "to_static",
]
