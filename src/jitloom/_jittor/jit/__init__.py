"""`jitloom.jit`: `to_static` for Vars and Jittor's modules, and saved graphs."""

from jitloom._capture.directives import (
    enable_check,
    enable_to_static,
    ignore_module,
    mark_dynamic,
    not_to_static,
)
from jitloom._capture.function import ConversionError, FallbackWarning, RetraceWarning
from jitloom._capture.spec import InputSpec
from jitloom._jittor.jit.front_end import to_static
from jitloom._jittor.jit.saving import SavedModule, export, load, save
