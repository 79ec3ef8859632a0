"""Recurrent layers and cells."""

from __future__ import annotations

import math
from typing import Any, ClassVar

from jitloom import torch
from jitloom._engine.ir.composite import Composite
from jitloom._engine.layers import recurrent
from jitloom._engine.ops.checks import check_choice, check_probability
from jitloom._engine.ops.recurrent import gru_step, lstm_step
from jitloom._engine.tensor.context import CONTEXT
from jitloom.torch._ops.dispatch import PLAIN, overridable
from jitloom.torch._tensor.recording import record_all
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.nn import functional, init
from jitloom.torch.nn.modules.module import Module
from jitloom.torch.nn.modules.utils import empty_parameter, non_default_repr
from jitloom.torch.nn.utils.rnn import PackedSequence, _pack_like, pad_packed_sequence

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNBase", "RNNCell", "RNNCellBase"]

_CELLS = {"RNN_TANH": "tanh", "RNN_RELU": "relu", "GRU": "gru", "LSTM": "lstm"}

_record_all = overridable(record_all)
PLAIN.add(Composite)  # the op is among the arguments that are searched for overrides


def _record(op: Any, projected: Tensor, h: Tensor, *operands: Any, **attributes: Any) -> Any:
    """On the CPU, autocast narrows the products of these cells but not their state."""
    keeps_dtype = op is gru_step or op is lstm_step or attributes.get("cell") == "gru"
    if keeps_dtype and CONTEXT.autocast_regions and h.is_cpu:
        projected = projected.to(h.dtype)
    return _record_all(op, projected, h, *operands, **attributes)


_OPS = recurrent.TensorOps(
    _record,
    functional.linear,
    functional.dropout,
    torch.cat,
    torch.stack,
    unbind=lambda state: [state[n] for n in range(len(state))],
    zero_state=lambda shape, x, weight: x.new_zeros(shape),
)


class _Recurrent(Module):
    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.hidden_size) if self.hidden_size else 0
        for parameter in self.parameters():
            init.uniform_(parameter, -bound, bound)


class RNNBase(_Recurrent):
    """Runs over [time, batch, input_size] or a `PackedSequence`. Gives the outputs and last state.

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
        recurrent.check_sizes(who, _CELLS[mode], hidden_size, proj_size, num_layers)
        self.mode, self.input_size, self.hidden_size = mode, input_size, hidden_size
        self.num_layers, self.bias, self.batch_first = num_layers, bias, batch_first
        self.dropout, self.bidirectional, self.proj_size = float(dropout), bidirectional, proj_size
        stacked = recurrent.stacked_weight_shapes(self, _CELLS[mode])
        self._all_weights = [list(shapes) for shapes in stacked]
        for shapes in stacked:
            for name, shape in shapes.items():
                setattr(self, name, empty_parameter(shape, device, dtype))
        self.reset_parameters()

    @property
    def all_weights(self) -> list[list[Tensor]]:
        return [[getattr(self, name) for name in names] for names in self._all_weights]

    def flatten_parameters(self) -> None:
        """Nothing needs doing: the compiler lays the weights out."""

    def forward(self, input: Any, hx: Any = None) -> tuple[Any, Any]:
        if not isinstance(input, PackedSequence):
            return recurrent.run_layers(_OPS, self, _CELLS[self.mode], input, hx)
        x, lengths = pad_packed_sequence(input)
        output, state = recurrent.run_layers(_OPS, self, _CELLS[self.mode], x, hx, lengths)
        return _pack_like(output, input), state

    def extra_repr(self) -> str:
        sizes = non_default_repr(self, proj_size=0, num_layers=1)
        options = non_default_repr(
            self, bias=True, batch_first=False, dropout=0, bidirectional=False
        )
        return f"{self.input_size}, {self.hidden_size}{sizes}{options}"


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
        self.weight_ih = empty_parameter((rows, input_size), device, dtype)
        self.weight_hh = empty_parameter((rows, hidden_size), device, dtype)
        self.register_parameter("bias_ih", empty_parameter((rows,), device, dtype, bias))
        self.register_parameter("bias_hh", empty_parameter((rows,), device, dtype, bias))
        self.reset_parameters()

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}{non_default_repr(self, bias=True)}"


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

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Any:
        return recurrent.run_cell(_OPS, self, self.nonlinearity, input, hx)

    def extra_repr(self) -> str:
        return super().extra_repr() + non_default_repr(self, nonlinearity="tanh")


class _GatedCell(RNNCellBase):
    _kind: ClassVar[str]

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, recurrent.GATES[self._kind], device, dtype)

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        return recurrent.run_cell(_OPS, self, self._kind, input, hx)


class GRUCell(_GatedCell):
    _kind = "gru"


class LSTMCell(_GatedCell):
    _kind = "lstm"
