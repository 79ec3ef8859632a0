"""PyTorch's process-wide settings, and its assertions."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, TypeAlias

from jitloom._engine.backends.settings import SETTINGS
from jitloom._engine.purity import impure
from jitloom.torch._ops.registry import F, function

Message: TypeAlias = Callable[[], str] | None


def _impure_function(plain: F) -> F:
    return function()(impure(plain))


class _Requested:
    """Settings that are satisfied whatever their value, kept so that they can be read back."""

    warn_only = False
    matmul_precision = "high"


@_impure_function
def set_float32_matmul_precision(precision: str) -> None:
    if precision not in ("highest", "high", "medium"):
        raise ValueError(f"precision is 'highest', 'high' or 'medium', but got {precision!r}.")
    SETTINGS.allow_tf32 = precision != "highest"
    if SETTINGS.allow_tf32:
        _Requested.matmul_precision = precision


@_impure_function
def get_float32_matmul_precision() -> str:
    return _Requested.matmul_precision if SETTINGS.allow_tf32 else "highest"


@_impure_function
def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """CPU kernels always are. Every op has a deterministic form, so none has to warn."""
    SETTINGS.deterministic, _Requested.warn_only = bool(mode), bool(warn_only)


@_impure_function
def are_deterministic_algorithms_enabled() -> bool:
    return SETTINGS.deterministic


@_impure_function
def is_deterministic_algorithms_warn_only_enabled() -> bool:
    return _Requested.warn_only


@_impure_function
def set_deterministic_debug_mode(debug_mode: int | str) -> None:
    modes = ["default", "warn", "error"]
    if debug_mode not in (*modes, 0, 1, 2):
        raise RuntimeError(f"debug_mode is one of {modes} or its position, not {debug_mode!r}.")
    level = modes.index(debug_mode) if isinstance(debug_mode, str) else debug_mode
    use_deterministic_algorithms(level > 0, warn_only=level == 1)


@_impure_function
def get_deterministic_debug_mode() -> int:
    return 0 if not SETTINGS.deterministic else 1 if _Requested.warn_only else 2


def _thread_count() -> Any:
    from jitloom._engine.backends.cpu.host import thread_count  # noqa: PLC0415 - slow to import

    return thread_count


@_impure_function
def set_num_threads(count: int) -> None:
    """For the graphs that are planned from now on."""
    if count < 1:
        raise RuntimeError(f"set_num_threads needs at least one thread, but got {count}.")
    os.environ["OMP_NUM_THREADS"] = f"{count:d}"
    _thread_count().cache_clear()


@_impure_function
def get_num_threads() -> int:
    return int(_thread_count()())


@_impure_function
def set_num_interop_threads(count: int) -> None:
    """Graphs run one after another, so any count is enough."""
    if count < 1:
        raise RuntimeError(f"set_num_interop_threads needs at least one thread, but got {count}.")


@_impure_function
def get_num_interop_threads() -> int:
    return 1


@_impure_function
def set_flush_denormal(mode: bool) -> bool:
    """False, which is how PyTorch says that denormal numbers cannot be flushed."""
    return False


@_impure_function
def _check_with(error_type: type[Exception], cond: Any, message: Message = None) -> None:
    if not cond:
        raise error_type(message() if message else "The condition of torch._check is false.")


@_impure_function
def _check(cond: Any, message: Message = None) -> None:
    _check_with(RuntimeError, cond, message)


@_impure_function
def _check_value(cond: Any, message: Message = None) -> None:
    _check_with(ValueError, cond, message)


@_impure_function
def _check_tensor_all_with(error_type: type[Exception], cond: Any, message: Message = None) -> None:
    _check_with(error_type, cond.all(), message)


@_impure_function
def _check_tensor_all(cond: Any, message: Message = None) -> None:
    _check_with(RuntimeError, cond.all(), message)


@_impure_function
def _assert_async(input: Any, assert_msg: str = "The tensor of _assert_async is zero.") -> None:
    _check_with(RuntimeError, input, lambda: assert_msg)


@_impure_function
def _assert(condition: Any, message: str) -> None:
    if not condition:
        raise AssertionError(message)
