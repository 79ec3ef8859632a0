"""Recurrent layers and cells."""

from __future__ import annotations

import math
from typing import Any

from jitloom import torch
from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.node import Shape
from jitloom._engine.layers import recurrent as _recurrent
from jitloom._engine.layers import recurrent as recurrent_shapes
from jitloom._engine.ops import recurrent
from jitloom._engine.ops.settings import check_choice, check_probability
from jitloom._engine.tensor.mode import CONTEXT
from jitloom.torch._dispatch import overridable
from jitloom.torch._recording import record, record_all
from jitloom.torch._tensor import Tensor
from jitloom.torch.nn import functional, init
from jitloom.torch.nn.modules._layer import changed, unset
from jitloom.torch.nn.modules.module import Module
from jitloom.torch.nn.utils.rnn import PackedSequence, packed_like, pad_packed_sequence

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNBase", "RNNCell", "RNNCellBase"]

_CELLS = {"RNN_TANH": "tanh", "RNN_RELU": "relu", "GRU": "gru", "LSTM": "lstm"}

_record, _record_all = overridable(record), overridable(record_all)


def _widened(projected: Tensor, state: Tensor) -> Any:
    """On the CPU, autocast narrows the products of these cells but not their state."""
    return projected.to(state.dtype) if CONTEXT.autocast_regions and state.is_cpu else projected


class _Recurrent(Module):
    input_size: int
    hidden_size: int

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.hidden_size) if self.hidden_size else 0
        for parameter in self.parameters():
            init.uniform_(parameter, -bound, bound)

    def _check_input(self, x: Tensor, ranks: tuple[int, int]) -> None:
        recurrent_shapes.check_input(type(self).__name__, tuple(x.shape), self.input_size, ranks)

    def _state(self, hx: Any, like: Tensor, shapes: list[Shape]) -> list[Tensor]:
        """The hidden vector and, in an LSTM, the cell's."""
        if hx is None:
            return [like.new_zeros(shape) for shape in shapes]
        state = [hx] if isinstance(hx, Tensor) else list(hx)
        recurrent_shapes.check_state(type(self).__name__, [tuple(x.shape) for x in state], shapes)
        return state


class RNNBase(_Recurrent):
    """Runs over [time, batch, input_size] or a `PackedSequence`. Gives the outputs and last state.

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
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        who = type(self).__name__
        check_choice(who, "mode", mode, tuple(_CELLS))
        check_probability(who, dropout)
        recurrent_shapes.check_sizes(who, _CELLS[mode], hidden_size, proj_size, num_layers)
        self.mode, self.input_size, self.hidden_size = mode, input_size, hidden_size
        self.num_layers, self.bias, self.batch_first = num_layers, bias, batch_first
        self.dropout, self.bidirectional, self.proj_size = float(dropout), bidirectional, proj_size
        stacked = recurrent_shapes.stacked_weight_shapes(
            _CELLS[mode], input_size, hidden_size, bias, proj_size, num_layers, bidirectional
        )
        self._all_weights = [list(shapes) for shapes in stacked]
        for shapes in stacked:
            for name, shape in shapes.items():
                setattr(self, name, unset(shape, device, dtype))
        self.reset_parameters()

    @property
    def all_weights(self) -> list[list[Tensor]]:
        return [[getattr(self, name) for name in names] for names in self._all_weights]

    def flatten_parameters(self) -> None:
        """Nothing needs doing: the compiler lays the weights out."""

    def forward(self, input: Any, hx: Any = None) -> tuple[Any, Any]:
        if isinstance(input, PackedSequence):
            x, lengths = pad_packed_sequence(input)
            self._check_input(x, (2, 3))
            output, state = self._run(x, hx, lengths)
            return packed_like(output, input), state
        self._check_input(input, (2, 3))
        swaps = self.batch_first and input.ndim == 3
        output, state = self._run(input.transpose(0, 1) if swaps else input, hx, None)
        return output.transpose(0, 1) if swaps else output, state

    def _run(self, x: Tensor, hx: Any, lengths: Any) -> tuple[Any, Any]:
        steps = len(x)
        if steps == 0:
            raise ShapeError(f"{type(self).__name__} got a sequence of no steps.")
        rounded, met = _recurrent.rounded_steps(steps, self._lengths_met)
        if met is not self._lengths_met:
            self._lengths_met = met
        if rounded is not None:
            steps, lengths = rounded, steps if lengths is None else lengths
        leading = (self.num_layers * (2 if self.bidirectional else 1), *x.shape[1:-1])
        sizes = self.hidden_size, self.proj_size
        first = self._state(
            hx, x, recurrent_shapes.state_shapes(_CELLS[self.mode], leading, *sizes)
        )
        ends: list[list[Tensor]] = []
        for layer in range(self.num_layers):
            x = functional.dropout(x, self.dropout, self.training) if layer else x
            outputs = []
            for suffix in recurrent_shapes.suffixes(layer, self.bidirectional):
                state = [part[len(ends)] for part in first]
                output, *end = self._one_way(x, state, steps, lengths, suffix)
                outputs.append(output)
                ends.append(end[: len(first)])
            x = torch.cat(outputs, -1) if self.bidirectional else outputs[0]
        last = tuple(torch.stack(parts) for parts in zip(*ends, strict=True))
        return x, last if self.mode == "LSTM" else last[0]

    def _one_way(
        self, x: Tensor, state: list[Tensor], steps: int, lengths: Any, suffix: str
    ) -> Any:
        def own(name: str) -> Any:
            return getattr(self, name + suffix)

        bias_ih, bias_hh = (own("bias_ih"), own("bias_hh")) if self.bias else (None, None)
        h, c = state if self.mode == "LSTM" else (state[0], None)
        projected = functional.linear(x, own("weight_ih"), bias_ih)
        return _record_all(
            recurrent.run,
            _widened(projected, h) if self.mode == "GRU" else projected,
            h,
            c,
            own("weight_hh"),
            bias_hh,
            own("weight_hr") if self.proj_size else None,
            lengths,
            cell=_CELLS[self.mode],
            steps=steps,
            reverse=suffix.endswith("_reverse"),
        )

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}" + changed(
            self,
            proj_size=0,
            num_layers=1,
            bias=True,
            batch_first=False,
            dropout=0,
            bidirectional=False,
        )


class RNN(RNNBase):
    """Elman's network, with "tanh" or "relu". See `RNNBase`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        check_choice("RNN", "nonlinearity", nonlinearity, ("tanh", "relu"))
        mode = f"RNN_{nonlinearity.upper()}"
        super().__init__(mode, input_size, hidden_size, num_layers, *args, **kwargs)
        self.nonlinearity = nonlinearity


class GRU(RNNBase):
    """Gated recurrent units. See `RNNBase`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("GRU", *args, **kwargs)


class LSTM(RNNBase):
    """Long short-term memory, whose state is `(h, c)`. See `RNNBase`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("LSTM", *args, **kwargs)


class RNNCellBase(_Recurrent):
    """One step, from [batch, input_size] and a state to the next state."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool,
        num_chunks: int,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias
        rows = num_chunks * hidden_size
        self.weight_ih = unset((rows, input_size), device, dtype)
        self.weight_hh = unset((rows, hidden_size), device, dtype)
        self.register_parameter("bias_ih", unset((rows,), device, dtype, bias))
        self.register_parameter("bias_hh", unset((rows,), device, dtype, bias))
        self.reset_parameters()

    def _operands(self, x: Tensor, hx: Any, cell: str) -> tuple[Any, ...]:
        self._check_input(x, (1, 2))
        shapes = recurrent_shapes.state_shapes(cell, tuple(x.shape[:-1]), self.hidden_size)
        state = self._state(hx, x, shapes)
        projected = functional.linear(x, self.weight_ih, self.bias_ih)
        projected = _widened(projected, state[0]) if cell in ("gru", "lstm") else projected
        return projected, *state, self.weight_hh, self.bias_hh

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}{changed(self, bias=True)}"


class RNNCell(RNNCellBase):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        check_choice("RNNCell", "nonlinearity", nonlinearity, ("tanh", "relu"))
        super().__init__(input_size, hidden_size, bias, 1, device, dtype)
        self.nonlinearity = nonlinearity

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        operands = self._operands(input, hx, self.nonlinearity)
        return _record(recurrent.elman_step, *operands, nonlinearity=self.nonlinearity)

    def extra_repr(self) -> str:
        return super().extra_repr() + changed(self, nonlinearity="tanh")


class GRUCell(RNNCellBase):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, 3, device, dtype)

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        return _record(recurrent.gru_step, *self._operands(input, hx, "gru"))


class LSTMCell(RNNCellBase):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, 4, device, dtype)

    def forward(self, input: Tensor, hx: Any = None) -> tuple[Tensor, ...]:
        return _record_all(recurrent.lstm_step, *self._operands(input, hx, "lstm"))
