"""Assertions about tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jitloom.torch._compat.absent import publish_module
from jitloom.torch._ops.creation import as_tensor
from jitloom.torch._tensor.exchange import elements
from jitloom.torch._tensor.tensor import Tensor

_TOLERANCES = {
    "float16": (1e-3, 1e-5),
    "bfloat16": (1.6e-2, 1e-5),
    "float32": (1.3e-6, 1e-5),
    "float64": (1e-7, 1e-7),
}
_ALLCLOSE_TOLERANCES = {"float16": (1e-3, 1e-3), "float32": (1e-4, 1e-5), "float64": (1e-5, 1e-8)}


def _tolerances(table: dict[str, tuple[float, float]], *tensors: Tensor) -> tuple[float, float]:
    """The loosest that any of their dtypes calls for."""
    rtols, atols = zip(*[table.get(x.dtype._engine.name, (0, 0)) for x in tensors], strict=True)
    return max(rtols), max(atols)


def _as_tensor(x: Any) -> Tensor:
    return x.detach() if isinstance(x, Tensor) else as_tensor(np.array(x))


def _differences(a: Tensor, b: Tensor, rtol: float, atol: float, equal_nan: bool) -> str:
    actual, expected = (elements(x).astype(complex if x.is_complex() else float) for x in (a, b))
    differs = ~np.isclose(actual, expected, rtol, atol, equal_nan)
    if not (rtol or atol or a.dtype._engine.is_float or b.dtype._engine.is_float):
        differs = elements(a) != elements(b)  # integers may be too long for a float
    if not differs.any():
        return ""
    with np.errstate(invalid="ignore"):
        errors = np.where(differs, abs(actual - expected), -1)
    worst = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
    return (
        f"{differs.sum()} of {differs.size} elements are not close (rtol={rtol}, atol={atol}). "
        f"The worst is at {worst}: {actual[worst]} instead of {expected[worst]}."
    )


def assert_close(
    actual: Any,
    expected: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
    msg: str | Callable[[str], str] | None = None,
) -> None:
    """For tensors, arrays and numbers, and for sequences and mappings of them."""
    if (rtol is None) != (atol is None):
        raise ValueError("assert_close takes both of rtol and atol, or neither.")
    checks = {"shape": True, "dtype": check_dtype, "device": check_device, "layout": check_layout}

    def mismatch(a: Any, b: Any) -> str:
        if isinstance(a, Mapping) and isinstance(b, Mapping):
            if a.keys() != b.keys():
                return f"The keys differ: {list(a)} instead of {list(b)}."
            return next((f"[{k!r}] {text}" for k in a if (text := mismatch(a[k], b[k]))), "")
        if isinstance(a, Sequence) and isinstance(b, Sequence) and not isinstance(a, str):
            return mismatch(dict(enumerate(a)), dict(enumerate(b)))
        if a is None or b is None:
            return "" if a is b else f"{a} is not {b}."
        x, y = _as_tensor(a), _as_tensor(b)
        are_numbers = isinstance(a, int | float) and isinstance(b, int | float)
        for name, is_checked in checks.items():
            if is_checked and not are_numbers and getattr(x, name) != getattr(y, name):
                return f"The {name} differs: {getattr(x, name)} instead of {getattr(y, name)}."
        if check_stride and x.stride() != y.stride():
            return f"The strides differ: {x.stride()} instead of {y.stride()}."
        limits = _tolerances(_TOLERANCES, x, y) if rtol is None or atol is None else (rtol, atol)
        return _differences(x, y, *limits, equal_nan)

    if text := mismatch(actual, expected):
        raise AssertionError(text if msg is None else msg(text) if callable(msg) else msg)


def assert_allclose(
    actual: Any,
    expected: Any,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = True,
    msg: str = "",
) -> None:
    """The older and looser form."""
    a = as_tensor(actual)
    b = expected if isinstance(expected, Tensor) else as_tensor(expected, a.dtype)
    if rtol is None and atol is None:
        rtol, atol = _tolerances(_ALLCLOSE_TOLERANCES, a, b)
    assert_close(
        a, b, rtol=rtol, atol=atol, equal_nan=equal_nan, check_dtype=False, msg=msg or None
    )


publish_module(globals())
