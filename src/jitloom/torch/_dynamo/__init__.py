"""Private in PyTorch too, but programs reach `torch.compiler` and its settings by this name."""

from types import SimpleNamespace
from typing import Any

from jitloom.torch._compat.absent import absent
from jitloom.torch.compiler import (
    allow_in_graph,
    assume_constant_result,
    disable,
    is_compiling,
    reset,
)

config = SimpleNamespace(suppress_errors=False, cache_size_limit=8, capture_scalar_outputs=False)
"""The settings of PyTorch's tracer. Any can be set, and none steers the converter."""


def mark_static_address(t: Any, guard: bool | None = None) -> None:
    """No trace depends on an address."""


def mark_dynamic(t: Any, index: Any, *, min: int | None = None, max: int | None = None) -> None:
    """An extent becomes dynamic as soon as it varies."""


__getattr__ = absent(__name__)
