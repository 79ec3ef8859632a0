"""Tensors as text, in PyTorch's format."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.layers.transforms import unbatch
from jitloom._engine.purity import impure
from jitloom._engine.tensor.vmap import level_among
from jitloom.torch._ops.registry import function, method
from jitloom.torch._tensor.dtypes import DEFAULT, NAMED
from jitloom.torch._tensor.exchange import elements
from jitloom.torch._tensor.tensor import Tensor

_DEFAULTS = {"precision": 4, "threshold": 1000, "edgeitems": 3, "linewidth": 80, "sci_mode": None}
_PROFILES: dict[str, dict[str, Any]] = {
    "default": {},
    "short": {"precision": 2, "edgeitems": 2},
    "full": {"threshold": math.inf},
}
_OPTIONS = SimpleNamespace(**_DEFAULTS)


@function()
@impure
def set_printoptions(
    precision: int | None = None,
    threshold: float | None = None,
    edgeitems: int | None = None,
    linewidth: int | None = None,
    profile: str | None = None,
    sci_mode: bool | None = None,
) -> None:
    if profile is not None and profile not in _PROFILES:
        raise ValueError(f"There is no profile {profile!r}; use one of {list(_PROFILES)}.")
    if profile is not None:
        vars(_OPTIONS).update(_DEFAULTS | _PROFILES[profile])
    given = zip(_DEFAULTS, (precision, threshold, edgeitems, linewidth), strict=False)
    vars(_OPTIONS).update({name: value for name, value in given if value is not None})
    _OPTIONS.sci_mode = sci_mode


def get_printoptions() -> dict[str, Any]:
    return dict(vars(_OPTIONS))


@contextmanager
def printoptions(**options: Any) -> Iterator[None]:
    outer = get_printoptions()
    set_printoptions(**options)
    try:
        yield
    finally:
        set_printoptions(**outer)


class _Formatter:
    """One notation and one width for all the real numbers that are shown."""

    def __init__(self, shown: NDArray[Any], *, is_float: bool) -> None:
        self.notation, widest = "", shown.ravel()
        if is_float:
            widest = widest[np.isfinite(widest) & (widest != 0)]
            sizes, is_whole = np.abs(widest), bool((widest == np.ceil(widest)).all())
            is_wide = bool(sizes.size) and (
                sizes.max() > min(1000 * sizes.min(), 1e8) or sizes.min() < 1e-4
            )
            if is_wide if _OPTIONS.sci_mode is None else _OPTIONS.sci_mode:
                self.notation = f".{_OPTIONS.precision}e"
            else:
                self.notation = "#.0f" if is_whole else f".{_OPTIONS.precision}f"
        self.width = max([len(format(each, self.notation)) for each in widest.tolist()], default=1)

    def text(self, number: Any) -> str:
        return format(number, self.notation).rjust(self.width)


class _Printer:
    def __init__(self, array: NDArray[Any], indent: int, *, is_float: bool) -> None:
        self.indent = indent
        is_summary, edge = array.size > _OPTIONS.threshold, _OPTIONS.edgeitems
        self.is_summarised = [is_summary and extent > 2 * edge for extent in array.shape]
        for axis, extent in enumerate(array.shape):
            if self.is_summarised[axis]:
                array = array.take([*range(edge), *range(extent - edge, extent)], axis)
        is_complex = array.dtype.kind == "c"
        self.shown = array.astype(np.float64) if is_float else array
        parts = (array.real, array.imag) if is_complex else (self.shown,)
        self.formatters = [_Formatter(part, is_float=is_float or is_complex) for part in parts]

    def _number(self, number: Any) -> str:
        if not isinstance(number, complex):
            return self.formatters[0].text(number)
        imaginary = self.formatters[1].text(number.imag).strip()
        sign = "" if imaginary.startswith("-") else "+"
        return f"{self.formatters[0].text(number.real)}{sign}{imaginary}j"

    def text(self, rows: Any, axis: int = 0) -> str:
        rank, indent = self.shown.ndim, self.indent + axis
        if axis == rank:
            return self._number(rows)
        items = [self.text(row, axis + 1) for row in rows]
        if self.is_summarised[axis]:
            items.insert(_OPTIONS.edgeitems, " ..." if axis == rank - 1 else "...")
        if axis == rank - 1:
            width = sum(formatter.width + 1 for formatter in self.formatters) + 1
            count = max((_OPTIONS.linewidth - indent) // width, 1)
            items = [", ".join(items[n : n + count]) for n in range(0, len(items), count)]
        separator = "," + "\n" * max(rank - axis - 1, 1) + " " * (indent + 1)
        return f"[{separator.join(items)}]"


def _suffixes(x: Tensor) -> list[str]:
    suffixes = [] if x.is_cpu else [f"device='{x.device}'"]
    implied = [DEFAULT.dtype]
    if x.is_meta:
        suffixes.append(f"size={tuple(x.shape)}")
    elif x.numel():
        implied += [DEFAULT.dtype.to_complex(), NAMED["int64"], NAMED["bool"]]
    elif x.ndim != 1:
        suffixes.append(f"size={tuple(x.shape)}")
    if x.dtype not in implied:
        suffixes.append(f"dtype={x.dtype}")
    if x.requires_grad:
        suffixes.append("requires_grad=True" if x.is_leaf else f"grad_fn={x.grad_fn}")
    return suffixes


@method()
@impure
def __repr__(input: Tensor) -> str:  # noqa: N807
    if (level := level_among([input])) is not None:
        slices = unbatch(Tensor, level, input.detach())
        return f"BatchedTensor({', '.join(map(repr, slices))})"
    opening = "tensor(" if type(input) is Tensor else f"{type(input).__name__}("
    text = opening + "[]"
    if input.is_meta:
        text = opening + "..."
    elif input.numel():
        printer = _Printer(elements(input), len(opening), is_float=input.is_floating_point())
        text = opening + printer.text(printer.shown.tolist())
    for suffix in _suffixes(input):
        fits = len(text.rpartition("\n")[2]) + len(suffix) + 4 <= _OPTIONS.linewidth
        text += (", " if fits else ",\n" + " " * len(opening)) + suffix
    return text + ")"


@method()
@impure
def __format__(input: Tensor, spec: str) -> str:  # noqa: N807
    return object.__format__(input, spec) if input.ndim else format(input.item(), spec)
