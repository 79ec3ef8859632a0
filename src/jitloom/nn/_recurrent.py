"""Recurrent cells and layers, whose parameters have PyTorch's names and gate order."""

from __future__ import annotations

import math
from typing import Any, TypeAlias

from jitloom import init
from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.node import Shape
from jitloom._engine.layers import recurrent as _recurrent
from jitloom._engine.layers import recurrent as recurrent_shapes
from jitloom._engine.ops import recurrent
from jitloom._engine.ops.settings import check_choice, check_probability
from jitloom._var.creation import zeros
from jitloom._var.joining import concat, stack, unbind
from jitloom._var.recording import record, record_all
from jitloom._var.tensor import Var
from jitloom.nn._dropout import dropout
from jitloom.nn._linear import linear
from jitloom.nn._module import Module

State: TypeAlias = tuple[Var, ...]
"""The hidden vector and, in an LSTM, the cell's."""


class _Recurrent(Module):
    """Owns sets of weights, each named by a suffix."""

    def __init__(
        self,
        mode: str,
        input_size: int,
        hidden_size: int,
        bias: bool,
        nonlinearity: str | None = None,
        proj_size: int = 0,
        num_layers: int = 1,
    ) -> None:
        who = type(self).__name__
        check_choice(who, "mode", mode, ("RNN", "GRU", "LSTM"))
        if mode == "RNN":
            check_choice(who, "nonlinearity", nonlinearity, ("tanh", "relu"))
        self.mode = mode
        self.input_size = input_size
        self.hidden_size = hidden_size
        self.bias = bool(bias)
        self.nonlinearity = nonlinearity
        self.proj_size = proj_size
        recurrent_shapes.check_sizes(who, self._cell_name(), hidden_size, proj_size, num_layers)

    def _cell_name(self) -> str:
        return str(self.nonlinearity) if self.mode == "RNN" else self.mode.lower()

    def _make_weights(self, shapes: dict[str, Shape]) -> None:
        bound = 1 / math.sqrt(self.hidden_size)
        for name, shape in shapes.items():
            setattr(self, name, init.uniform(shape, "float32", -bound, bound))

    def _weights(self, kind: str, suffix: str) -> tuple[Var, Var | None]:
        bias = getattr(self, f"bias_{kind}{suffix}") if self.bias else None
        return getattr(self, f"weight_{kind}{suffix}"), bias

    def _initial_state(self, hx: Any, leading: Shape, like: Var) -> State:
        sizes = self.hidden_size, self.proj_size
        shapes = recurrent_shapes.state_shapes(self._cell_name(), leading, *sizes)
        if hx is None:
            return tuple(zeros(shape, like.dtype).stop_grad() for shape in shapes)
        state = (hx,) if isinstance(hx, Var) else tuple(hx)
        recurrent_shapes.check_state(type(self).__name__, [tuple(x.shape) for x in state], shapes)
        return state

    def _check_input(self, x: Var, ranks: tuple[int, int]) -> None:
        recurrent_shapes.check_input(type(self).__name__, tuple(x.shape), self.input_size, ranks)


class _Cell(_Recurrent):
    def __init__(
        self, mode: str, inputs: int, hidden: int, bias: bool, nonlinearity: str | None = None
    ) -> None:
        super().__init__(mode, inputs, hidden, bias, nonlinearity)
        self._make_weights(recurrent_shapes.weight_shapes(self._cell_name(), inputs, hidden, bias))

    def execute(self, input: Var, hx: Any = None) -> Any:
        self._check_input(input, (1, 2))
        projected = linear(input, *self._weights("ih", ""))
        state = self._initial_state(hx, tuple(input.shape[:-1]), projected)
        operands = projected, *state, *self._weights("hh", "")
        if self.mode == "LSTM":
            return record_all(recurrent.lstm_step, *operands)
        if self.mode == "GRU":
            return record(recurrent.gru_step, *operands)
        return record(recurrent.elman_step, *operands, nonlinearity=self.nonlinearity)


class RNNCell(_Cell):
    """One step of `RNN`: from [batch, input_size] and `h` to the next `h`."""

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, nonlinearity: str = "tanh"
    ) -> None:
        super().__init__("RNN", input_size, hidden_size, bias, nonlinearity)


class GRUCell(_Cell):
    """One step of `GRU`: from [batch, input_size] and `h` to the next `h`."""

    def __init__(self, input_size: int, hidden_size: int, bias: bool = True) -> None:
        super().__init__("GRU", input_size, hidden_size, bias)


class LSTMCell(_Cell):
    """One step of `LSTM`: from [batch, input_size] and `(h, c)` to the next `(h, c)`."""

    def __init__(self, input_size: int, hidden_size: int, bias: bool = True) -> None:
        super().__init__("LSTM", input_size, hidden_size, bias)


class RNNBase(_Recurrent):
    """Runs over [time, batch, input_size], and returns the top layer's outputs and the last state.

    `batch_first` swaps the first two axes of input and output, and the batch axis may be absent.
    A state is [layers * directions, batch, width]. `dropout` applies between layers, in training.
    """

    _lengths_met: tuple[int, ...] = ()

    def __init__(
        self,
        mode: str,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0,
        bidirectional: bool = False,
        proj_size: int = 0,
        nonlinearity: str | None = None,
    ) -> None:
        super().__init__(mode, input_size, hidden_size, bias, nonlinearity, proj_size, num_layers)
        check_probability(type(self).__name__, dropout)
        self.num_layers = num_layers
        self.batch_first = batch_first
        self.dropout = dropout
        self.bidirectional = bool(bidirectional)
        for shapes in recurrent_shapes.stacked_weight_shapes(
            self._cell_name(), input_size, hidden_size, bias, proj_size, num_layers, bidirectional
        ):
            self._make_weights(shapes)

    def _run(self, x: Var, state: State, rounded: int | None, suffix: str) -> tuple[Var, State]:
        projection = getattr(self, f"weight_hr{suffix}") if self.proj_size else None
        length, steps = (None, x.shape[0]) if rounded is None else (x.shape[0], rounded)
        h, c = state if self.mode == "LSTM" else (state[0], None)
        outputs, *end = record_all(
            recurrent.run,
            linear(x, *self._weights("ih", suffix)),
            h,
            c,
            *self._weights("hh", suffix),
            projection,
            length,
            cell=self._cell_name(),
            steps=steps,
            reverse=suffix.endswith("_reverse"),
        )
        return outputs, tuple(end[: len(state)])

    def execute(self, input: Var, hx: Any = None) -> tuple[Var, Any]:
        self._check_input(input, (2, 3))
        swaps = self.batch_first and input.ndim == 3
        x = input.transpose(0, 1) if swaps else input
        if x.shape[0] == 0:
            raise ShapeError(f"{type(self).__name__} got no time steps in shape {input.shape}.")
        rounded, met = _recurrent.rounded_steps(x.shape[0], self._lengths_met)
        if met is not self._lengths_met:
            self._lengths_met = met
        runs = self.num_layers * (1 + self.bidirectional)
        first = self._initial_state(hx, (runs, *x.shape[1:-1]), self._weights("hh", "_l0")[0])
        starts = zip(*map(unbind, first), strict=True)
        ends: list[State] = []
        for layer in range(self.num_layers):
            x = dropout(x, self.dropout, self.is_train) if layer else x
            suffixes = recurrent_shapes.suffixes(layer, self.bidirectional)
            results = [self._run(x, next(starts), rounded, suffix) for suffix in suffixes]
            x = concat([outputs for outputs, _ in results], -1)
            ends += [state for _, state in results]
        last = tuple(stack(parts) for parts in zip(*ends, strict=True))
        return x.transpose(0, 1) if swaps else x, last if self.mode == "LSTM" else last[0]


class RNN(RNNBase):
    """Elman's network, with "tanh" or "relu". See `RNNBase`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0,
        bidirectional: bool = False,
    ) -> None:
        settings = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__("RNN", input_size, hidden_size, *settings, nonlinearity=nonlinearity)


class GRU(RNNBase):
    """Gated recurrent units. See `RNNBase`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0,
        bidirectional: bool = False,
    ) -> None:
        settings = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__("GRU", input_size, hidden_size, *settings)


class LSTM(RNNBase):
    """Long short-term memory, whose state is `(h, c)`. See `RNNBase`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0,
        bidirectional: bool = False,
        proj_size: int = 0,
    ) -> None:
        settings = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__("LSTM", input_size, hidden_size, *settings, proj_size)
