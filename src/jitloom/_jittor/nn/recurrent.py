"""Recurrent cells and layers, whose parameters have PyTorch's names and gate order."""

from __future__ import annotations

import math
from typing import Any

from jitloom._engine.ir.node import Shape
from jitloom._engine.layers import recurrent
from jitloom._engine.ops.checks import check_choice, check_probability
from jitloom._jittor import init
from jitloom._jittor.array_ops import concat
from jitloom._jittor.creation import zeros
from jitloom._jittor.functions import stack, unbind
from jitloom._jittor.nn.activations import dropout
from jitloom._jittor.nn.dense import linear
from jitloom._jittor.nn.module import Module
from jitloom._jittor.var import Var, record_all


def _zero_state(shape: Shape, x: Var, weight: Var) -> Var:
    return zeros(shape, weight.dtype).stop_grad()


_OPS = recurrent.TensorOps(record_all, linear, dropout, concat, stack, unbind, _zero_state)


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
        self.mode, self.nonlinearity, self.bias = mode, nonlinearity, bool(bias)
        self.input_size, self.hidden_size, self.proj_size = input_size, hidden_size, proj_size
        recurrent.check_sizes(who, self._cell_name(), hidden_size, proj_size, num_layers)

    def _cell_name(self) -> str:
        return str(self.nonlinearity) if self.mode == "RNN" else self.mode.lower()

    def _make_weights(self, shapes: dict[str, Shape]) -> None:
        bound = 1 / math.sqrt(self.hidden_size)
        for name, shape in shapes.items():
            setattr(self, name, init.uniform(shape, "float32", -bound, bound))


class _Cell(_Recurrent):
    def __init__(
        self, mode: str, inputs: int, hidden: int, bias: bool, nonlinearity: str | None = None
    ) -> None:
        super().__init__(mode, inputs, hidden, bias, nonlinearity)
        self._make_weights(recurrent.weight_shapes(self, self._cell_name(), inputs))

    def execute(self, input: Var, hx: Any = None) -> Any:
        return recurrent.run_cell(_OPS, self, self._cell_name(), input, hx)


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
        self.num_layers, self.batch_first = num_layers, batch_first
        self.dropout, self.bidirectional = dropout, bool(bidirectional)
        for shapes in recurrent.stacked_weight_shapes(self, self._cell_name()):
            self._make_weights(shapes)

    def execute(self, input: Var, hx: Any = None) -> tuple[Var, Any]:
        return recurrent.run_layers(_OPS, self, self._cell_name(), input, hx)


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
