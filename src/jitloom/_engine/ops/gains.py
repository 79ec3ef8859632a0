"""How widely initial weights spread, so that a layer keeps the scale of its input."""

from __future__ import annotations

import math
from collections.abc import Sequence

_LINEAR = ("linear", *(f"{op}{rank}d" for op in ("conv", "conv_transpose") for rank in (1, 2, 3)))
_GAINS = {**dict.fromkeys(_LINEAR, 1), "sigmoid": 1, "tanh": 5 / 3, "relu": 2**0.5, "selu": 3 / 4}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on the standard deviation that makes up for `nonlinearity`."""
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        known = ", ".join([*_GAINS, "leaky_relu"])
        raise ValueError(f"There is no gain for {nonlinearity!r}; use one of {known}.")
    return _GAINS[nonlinearity]


def fan(shape: Sequence[int], mode: str) -> int:
    """How many inputs meet in an output, or the reverse, for [outputs, inputs, *kernel]."""
    if mode not in ("fan_in", "fan_out"):
        raise ValueError(f"An initialiser got mode={mode!r}; use 'fan_in' or 'fan_out'.")
    if len(shape) < 2:
        raise ValueError(f"A fan needs at least two axes, but the shape is {list(shape)}.")
    return max(shape[mode == "fan_in"] * math.prod(shape[2:]), 1)


def xavier_std(shape: Sequence[int], gain: float) -> float:
    return gain * math.sqrt(2 / (fan(shape, "fan_in") + fan(shape, "fan_out")))


def kaiming_std(shape: Sequence[int], mode: str, nonlinearity: str, slope: float) -> float:
    return calculate_gain(nonlinearity, slope) / math.sqrt(fan(shape, mode))
