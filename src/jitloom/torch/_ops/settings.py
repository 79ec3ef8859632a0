"""PyTorch's process-wide settings, and its assertions."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from jitloom._engine.backends.settings import SETTINGS
from jitloom._engine.purity import impure
from jitloom.torch._ops.registry import function


class _Requested:
    """Settings that are satisfied whatever their value, kept so that they can be read back."""

    warn_only = False
    matmul_precision = "high"


@function()
@impure
def set_float32_matmul_precision(precision: str) -> None:
    if precision not in ("highest", "high", "medium"):
        raise ValueError(f"precision is 'highest', 'high' or 'medium', but got {precision!r}.")
    SETTINGS.allow_tf32 = precision != "highest"
    if SETTINGS.allow_tf32:
        _Requested.matmul_precision = precision


@function()
@impure
def get_float32_matmul_precision() -> str:
    return _Requested.matmul_precision if SETTINGS.allow_tf32 else "highest"


@function()
@impure
def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """CPU kernels always are. Every op has a deterministic form, so none has to warn."""
    SETTINGS.deterministic, _Requested.warn_only = bool(mode), bool(warn_only)


@function()
@impure
def are_deterministic_algorithms_enabled() -> bool:
    return SETTINGS.deterministic


@function()
@impure
def is_deterministic_algorithms_warn_only_enabled() -> bool:
    return _Requested.warn_only


def _thread_count() -> Any:
    from jitloom._engine.backends.cpu.host import thread_count  # noqa: PLC0415 - slow to import

    return thread_count


@function()
@impure
def set_num_threads(count: int) -> None:
    """For the graphs that are planned from now on."""
    if count < 1:
        raise RuntimeError(f"set_num_threads needs at least one thread, but got {count}.")
    os.environ["OMP_NUM_THREADS"] = f"{count:d}"
    _thread_count().cache_clear()


@function()
@impure
def get_num_threads() -> int:
    return int(_thread_count()())


@function()
@impure
def set_num_interop_threads(count: int) -> None:
    """Graphs run one after another, so any count is enough."""
    if count < 1:
        raise RuntimeError(f"set_num_interop_threads needs at least one thread, but got {count}.")


@function()
@impure
def get_num_interop_threads() -> int:
    return 1


@function()
@impure
def set_flush_denormal(mode: bool) -> bool:
    """False, which is how PyTorch says that denormal numbers cannot be flushed."""
    return False


@function()
@impure
def _check(cond: Any, message: Callable[[], str] | None = None) -> None:
    if not cond:
        raise RuntimeError(message() if message else "The condition of torch._check is false.")


@function()
@impure
def _assert(condition: Any, message: str) -> None:
    if not condition:
        raise AssertionError(message)
