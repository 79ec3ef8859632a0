"""Recurrent cells and layers, whose parameters have PyTorch's names and gate order."""

from __future__ import annotations

import math
from typing import Any, TypeAlias

from jitloom import init
from jitloom._engine.errors import ShapeError
from jitloom._engine.maths import recurrent
from jitloom._engine.maths.settings import check_choice, check_probability
from jitloom._var.creation import zeros
from jitloom._var.joining import concat, stack, unbind
from jitloom._var.recording import record, record_all
from jitloom._var.tensor import Var
from jitloom.nn._dropout import dropout
from jitloom.nn._linear import linear
from jitloom.nn._module import Module

State: TypeAlias = tuple[Var, ...]
"""The hidden vector and, in an LSTM, the cell's."""

_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


class _Recurrent(Module):
    """Owns sets of weights, each named by a suffix, and takes a step with one of them."""

    def __init__(
        self,
        mode: str,
        input_size: int,
        hidden_size: int,
        bias: bool,
        nonlinearity: str | None = None,
        proj_size: int = 0,
    ) -> None:
        who = type(self).__name__
        check_choice(who, "mode", mode, tuple(_GATES))
        if mode == "RNN":
            check_choice(who, "nonlinearity", nonlinearity, ("tanh", "relu"))
        if not 0 <= proj_size < hidden_size or (proj_size and mode != "LSTM"):
            raise ShapeError(
                f"{who} got hidden_size={hidden_size} and proj_size={proj_size}. The first must "
                "be positive, and only an LSTM projects, to a smaller size."
            )
        self.mode = mode
        self.input_size = input_size
        self.hidden_size = hidden_size
        self.bias = bool(bias)
        self.nonlinearity = nonlinearity
        self.proj_size = proj_size

    def _make_weights(self, suffix: str, inputs: int) -> None:
        rows, bound = _GATES[self.mode] * self.hidden_size, 1 / math.sqrt(self.hidden_size)
        shapes = {
            "weight_ih": [rows, inputs],
            "weight_hh": [rows, self.proj_size or self.hidden_size],
            **({"bias_ih": [rows], "bias_hh": [rows]} if self.bias else {}),
            **({"weight_hr": [self.proj_size, self.hidden_size]} if self.proj_size else {}),
        }
        for name, shape in shapes.items():
            setattr(self, name + suffix, init.uniform(shape, "float32", -bound, bound))

    def _weights(self, kind: str, suffix: str) -> tuple[Var, Var | None]:
        bias = getattr(self, f"bias_{kind}{suffix}") if self.bias else None
        return getattr(self, f"weight_{kind}{suffix}"), bias

    def _initial_state(self, hx: Any, leading: tuple[int, ...], like: Var) -> State:
        widths = [self.proj_size or self.hidden_size] + [self.hidden_size] * (self.mode == "LSTM")
        shapes = [[*leading, width] for width in widths]
        if hx is None:
            return tuple(zeros(shape, like.dtype).stop_grad() for shape in shapes)
        state = (hx,) if isinstance(hx, Var) else tuple(hx)
        given = [list(part.shape) for part in state]
        if given != shapes:
            raise ShapeError(
                f"{type(self).__name__} expects a state of shapes {shapes}, but got {given}."
            )
        return state

    def _check_input(self, x: Var, *ranks: int) -> None:
        if x.ndim not in ranks or x.shape[-1] != self.input_size:
            raise ShapeError(
                f"{type(self).__name__} expects {ranks[0]} or {ranks[1]} axes, the last of extent "
                f"{self.input_size}, but the input has shape {x.shape}."
            )

    def _step(self, projected: Var, state: State, suffix: str) -> State:
        operands = projected, *state, *self._weights("hh", suffix)
        if self.mode == "RNN":
            return (record(recurrent.elman_step, *operands, nonlinearity=self.nonlinearity),)
        if self.mode == "GRU":
            return (record(recurrent.gru_step, *operands),)
        return record_all(recurrent.lstm_step, *operands)


class _Cell(_Recurrent):
    def __init__(
        self, mode: str, inputs: int, hidden: int, bias: bool, nonlinearity: str | None = None
    ) -> None:
        super().__init__(mode, inputs, hidden, bias, nonlinearity)
        self._make_weights("", inputs)

    def execute(self, input: Var, hx: Any = None) -> Any:
        self._check_input(input, 1, 2)
        projected = linear(input, *self._weights("ih", ""))
        state = self._initial_state(hx, tuple(input.shape[:-1]), projected)
        state = self._step(projected, state, "")
        return state if self.mode == "LSTM" else state[0]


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
        super().__init__(mode, input_size, hidden_size, bias, nonlinearity, proj_size)
        check_probability(type(self).__name__, dropout)
        if num_layers < 1:
            raise ValueError(f"{type(self).__name__} needs a layer, but got {num_layers}.")
        self.num_layers = num_layers
        self.batch_first = batch_first
        self.dropout = dropout
        self.bidirectional = bool(bidirectional)
        outputs = (proj_size or hidden_size) * (1 + self.bidirectional)
        for layer in range(num_layers):
            for suffix in self._suffixes(layer):
                self._make_weights(suffix, outputs if layer else input_size)

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]

    def _run(self, x: Var, state: State, rounded: int | None, suffix: str) -> tuple[Var, State]:
        projection = getattr(self, f"weight_hr{suffix}") if self.proj_size else None
        length, steps = (None, x.shape[0]) if rounded is None else (x.shape[0], rounded)
        outputs, h, c = record_all(
            recurrent.run, linear(x, *self._weights("ih", suffix)), *(*state, None)[:2],
            *self._weights("hh", suffix), projection, length, steps=steps,
            cell=self.nonlinearity if self.mode == "RNN" else self.mode.lower(),
            reverse=suffix.endswith("_reverse"),
        )  # fmt: skip
        return outputs, (h, c)[: len(state)]

    def execute(self, input: Var, hx: Any = None) -> tuple[Var, Any]:
        self._check_input(input, 2, 3)
        swaps = self.batch_first and input.ndim == 3
        x = input.transpose(0, 1) if swaps else input
        if x.shape[0] == 0:
            raise ShapeError(f"{type(self).__name__} got no time steps in shape {input.shape}.")
        rounded, met = recurrent.rounded_steps(x.shape[0], self._lengths_met)
        if met is not self._lengths_met:
            self._lengths_met = met
        runs = self.num_layers * (1 + self.bidirectional)
        first = self._initial_state(hx, (runs, *x.shape[1:-1]), self._weights("hh", "_l0")[0])
        starts = zip(*map(unbind, first), strict=True)
        ends: list[State] = []
        for layer in range(self.num_layers):
            x = dropout(x, self.dropout, self.is_train) if layer else x
            suffixes = self._suffixes(layer)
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
