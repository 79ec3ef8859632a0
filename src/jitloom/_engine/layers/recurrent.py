"""The names and shapes of a recurrent layer's weights and state, alike in both front ends.

A `cell` is one of those that `recurrent.run` takes. A `projected` width of 0 stands for none.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.node import Shape

_GATES = {"tanh": 1, "relu": 1, "gru": 3, "lstm": 4}


def check_sizes(who: str, cell: str, hidden: int, projected: int, layers: int = 1) -> None:
    if layers < 1 or not 0 <= projected < hidden or (projected and cell != "lstm"):
        raise ShapeError(
            f"{who} got num_layers={layers}, hidden_size={hidden} and proj_size={projected}. "
            "The first two must be positive, and only an LSTM projects, to a smaller size."
        )


def suffixes(layer: int, bidirectional: bool) -> list[str]:
    """What the names of a layer's weights end in, for each direction."""
    return [f"_l{layer}", f"_l{layer}_reverse"] if bidirectional else [f"_l{layer}"]


def weight_shapes(
    cell: str, inputs: int, hidden: int, bias: bool, projected: int = 0
) -> dict[str, Shape]:
    rows = _GATES[cell] * hidden
    shapes: dict[str, Shape] = {
        "weight_ih": (rows, inputs),
        "weight_hh": (rows, projected or hidden),
    }
    if bias:
        shapes.update(bias_ih=(rows,), bias_hh=(rows,))
    if projected:
        shapes.update(weight_hr=(projected, hidden))
    return shapes


def stacked_weight_shapes(
    cell: str,
    inputs: int,
    hidden: int,
    bias: bool,
    projected: int,
    layers: int,
    bidirectional: bool,
) -> list[dict[str, Shape]]:
    """For each layer and direction in turn, with the suffixes on the names."""
    stacked = []
    for layer in range(layers):
        shapes = weight_shapes(cell, inputs, hidden, bias, projected)
        directions = suffixes(layer, bidirectional)
        stacked += [{name + end: shape for name, shape in shapes.items()} for end in directions]
        inputs = (projected or hidden) * len(directions)
    return stacked


def state_shapes(cell: str, leading: Shape, hidden: int, projected: int = 0) -> list[Shape]:
    """Of the hidden vector and, in an LSTM, of the cell's."""
    first = (*leading, projected or hidden)
    return [first, (*leading, hidden)] if cell == "lstm" else [first]


def check_input(who: str, shape: Shape, width: int, ranks: tuple[int, int]) -> None:
    if len(shape) not in ranks or shape[-1] != width:
        raise ShapeError(
            f"{who} expects {ranks[0]} or {ranks[1]} axes, the last of extent {width}, "
            f"but the input has shape {list(shape)}."
        )


def check_state(who: str, given: Sequence[Shape], wanted: Sequence[Shape]) -> None:
    if list(given) != list(wanted):
        raise ShapeError(
            f"{who} expects a state of shapes {[list(shape) for shape in wanted]}, "
            f"but got {[list(shape) for shape in given]}."
        )


EXACT_LENGTHS = 3
"""A run is planned for each number of steps. A layer that has met this many rounds new ones up."""


def rounded_steps(times: int, met: tuple[int, ...]) -> tuple[int | None, tuple[int, ...]]:
    """The `steps` of a `run` that is given its length, or None for an exact one; and `met` anew."""
    if times in met or times == 1:
        return None, met
    if len(met) < EXACT_LENGTHS:
        return None, (*met, times)
    unit = max(1 << max(times.bit_length() - 2, 0), 4)
    return max(math.ceil(times / unit) * unit, 8), met  # 8, 12, 16, 24, 32, 48 and so on
