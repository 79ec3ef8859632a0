"""The driver of recurrent cells and layers: the names and shapes of weights, and the layer loop.

A `cell` is "tanh", "relu", "gru" or "lstm". A `layer` is a module of either front end, whose
attributes have PyTorch's names. A `proj_size` of 0 means no projection.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.node import Shape
from jitloom._engine.ops import recurrent
from jitloom._engine.tensor.base import TensorBase

GATES = {"tanh": 1, "relu": 1, "gru": 3, "lstm": 4}


class TensorOps(NamedTuple):
    """A front end's own functions, so that its autocast, overrides and random stream apply."""

    record: Callable[..., Any]
    linear: Callable[..., Any]
    dropout: Callable[..., Any]
    concat: Callable[..., Any]
    stack: Callable[..., Any]
    unbind: Callable[..., Any]
    zero_state: Callable[[Shape, Any, Any], Any]
    """Gets the shape, the input and the recurrent weight."""


def check_sizes(who: str, cell: str, hidden: int, proj_size: int, layers: int = 1) -> None:
    if layers < 1 or not 0 <= proj_size < hidden or (proj_size and cell != "lstm"):
        raise ShapeError(
            f"{who} got num_layers={layers}, hidden_size={hidden} and proj_size={proj_size}. "
            "The first two must be positive, and only an LSTM projects, to a smaller size."
        )


def weight_shapes(layer: Any, cell: str, inputs: int) -> dict[str, Shape]:
    rows, width = GATES[cell] * layer.hidden_size, layer.proj_size or layer.hidden_size
    shapes: dict[str, Shape] = {"weight_ih": (rows, inputs), "weight_hh": (rows, width)}
    if layer.bias:
        shapes.update(bias_ih=(rows,), bias_hh=(rows,))
    if layer.proj_size:
        shapes.update(weight_hr=(width, layer.hidden_size))
    return shapes


def stacked_weight_shapes(layer: Any, cell: str) -> list[dict[str, Shape]]:
    """For each layer and direction in turn, with the suffixes on the names."""
    stacked, inputs = [], layer.input_size
    for depth in range(layer.num_layers):
        shapes, directions = weight_shapes(layer, cell, inputs), _suffixes(layer, depth)
        stacked += [{name + end: shape for name, shape in shapes.items()} for end in directions]
        inputs = (layer.proj_size or layer.hidden_size) * len(directions)
    return stacked


def run_cell(ops: TensorOps, layer: Any, cell: str, x: Any, hx: Any) -> Any:
    """One time step: the next `h`, or an LSTM's `(h, c)`."""
    batch = _leading_shape(layer, x, (1, 2))
    recurrence = _weights(layer, "hh")
    state = _initial_state(ops, layer, cell, hx, batch, 0, (x, recurrence[0]))
    operands = ops.linear(x, *_weights(layer, "ih")), *state, *recurrence
    if cell in ("tanh", "relu"):
        return ops.record(recurrent.elman_step, *operands, nonlinearity=cell)
    return ops.record(recurrent.lstm_step if cell == "lstm" else recurrent.gru_step, *operands)


def run_layers(
    ops: TensorOps, layer: Any, cell: str, input: Any, hx: Any, lengths: Any = None
) -> tuple[Any, Any]:
    """The top layer's outputs and the final state. With `lengths`, `input` is time-major."""
    shape = _leading_shape(layer, input, (2, 3))
    swaps = layer.batch_first and len(shape) == 2 and lengths is None
    x, (length, *batch) = (input.transpose(0, 1), shape[::-1]) if swaps else (input, shape)
    if length == 0:
        raise ShapeError(f"{type(layer).__name__} got no time steps in shape {list(input.shape)}.")
    leading = (layer.num_layers * (2 if layer.bidirectional else 1), *batch)
    first = _initial_state(ops, layer, cell, hx, leading, layer.proj_size, (x, layer.weight_hh_l0))
    starts, ends = zip(*[ops.unbind(part) for part in first], strict=True), []
    for depth in range(layer.num_layers):
        x, outputs = ops.dropout(x, layer.dropout, layer.training) if depth else x, []
        for suffix in _suffixes(layer, depth):
            state = next(starts)
            output, *end = ops.record(
                recurrent.recurrence,
                ops.linear(x, *_weights(layer, "ih" + suffix)),
                *(state if cell == "lstm" else (state[0], None)),
                *_weights(layer, "hh" + suffix),
                getattr(layer, "weight_hr" + suffix) if layer.proj_size else None,
                lengths,
                cell=cell,
                reverse=suffix.endswith("_reverse"),
            )
            outputs.append(output)
            ends.append(end[: len(state)])
        x = ops.concat(outputs, -1) if layer.bidirectional else outputs[0]
    last = tuple(ops.stack(parts) for parts in zip(*ends, strict=True))
    return x.transpose(0, 1) if swaps else x, last if cell == "lstm" else last[0]


def _suffixes(layer: Any, depth: int) -> list[str]:
    return [f"_l{depth}", f"_l{depth}_reverse"] if layer.bidirectional else [f"_l{depth}"]


def _weights(layer: Any, name: str) -> tuple[Any, Any]:
    return getattr(layer, f"weight_{name}"), getattr(layer, f"bias_{name}") if layer.bias else None


def _leading_shape(layer: Any, x: Any, ranks: tuple[int, int]) -> Shape:
    """Check the input, and give its shape without the feature axis."""
    shape = tuple(x.shape)
    if len(shape) not in ranks or shape[-1] != layer.input_size:
        raise ShapeError(
            f"{type(layer).__name__} expects {ranks[0]} or {ranks[1]} axes, the last of extent "
            f"{layer.input_size}, but the input has shape {list(shape)}."
        )
    return shape[:-1]


def _initial_state(
    ops: TensorOps, layer: Any, cell: str, hx: Any, leading: Shape, proj_size: int, like: Any
) -> Sequence[Any]:
    """The hidden state and, in an LSTM, the cell state."""
    widths = (proj_size or layer.hidden_size, layer.hidden_size)[: 2 if cell == "lstm" else 1]
    wanted = [[*leading, width] for width in widths]
    if hx is None:
        return [ops.zero_state(tuple(shape), *like) for shape in wanted]
    state: list[Any] = [hx] if isinstance(hx, TensorBase) else list(hx)
    if (given := [list(part.shape) for part in state]) != wanted:
        who = type(layer).__name__
        raise ShapeError(f"{who} expects a state of shapes {wanted}, but got {given}.")
    return state
