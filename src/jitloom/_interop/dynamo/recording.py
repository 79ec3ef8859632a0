"""Recording a segment's nodes with the ops of `jitloom.torch`, on values that have no elements."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from jitloom._engine.backends import device_named
from jitloom._engine.backends.base import LOCK
from jitloom._engine.backends.memory import HOST_POOL
from jitloom._engine.ir.call import Call
from jitloom._engine.ir.capture import GraphBreak, reporting_to
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.node import Node as IrNode
from jitloom._engine.ir.node import Shape, stored
from jitloom._engine.ops import shapes
from jitloom._engine.runtime.checks import FAILED
from jitloom._engine.runtime.collector import young_collections_only
from jitloom._engine.runtime.value import Value
from jitloom._engine.tensor import layout
from jitloom._engine.tensor.aliasing import base_of
from jitloom._engine.tensor.base import new_tensor
from jitloom._engine.tensor.context import PLACEMENT
from jitloom._engine.tensor.flushing import LIVE_TENSORS
from jitloom._engine.tensor.tape import STOPPED, Tracked
from jitloom._interop.dynamo import nodes
from jitloom._interop.dynamo.symbols import Binding, Symbols
from jitloom._interop.dynamo.tensors import TensorType
from jitloom.torch._tensor.grad_mode import set_grad_enabled
from jitloom.torch._tensor.recording import record
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.amp import autocast

LIGHT_BYTES = 1 << 16
"""PyTorch runs an op with a smaller result sooner than its segment is recorded again."""
MAX_EXACT_VALUES = 4
"""A number that has had more counts as one that keeps changing."""


class Modes(NamedTuple):
    grad_enabled: bool
    autocast_enabled: bool
    autocast_dtype: torch.dtype

    @classmethod
    def current(cls) -> Modes:
        casts = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
        return cls(torch.is_grad_enabled(), *casts)


class Unrecordable(Exception):  # noqa: N818 - it never reaches users
    def __init__(self, node: Node, reason: str) -> None:
        self.node, self.reason = node, reason


class Mask(NamedTuple):
    """Of a dropout. PyTorch draws it, so that a seed gives what it gives without compiling."""

    type: TensorType
    p: float

    def draw(self, bound: Binding) -> torch.Tensor:
        shape, strides, dtype = self.type.at(bound)
        mask, p = torch.empty_strided(shape, strides, dtype=dtype, device="cpu"), bound(self.p)
        return (mask.bernoulli_(1 - p) if p < 1 else mask.zero_()).reshape(-1)


class Recorder(Symbols):
    """Stands where a capture's recorder does, so that no op can read elements or compute."""

    call_back: Any = operator.call

    def __init__(self) -> None:
        super().__init__()
        is_on_host = PLACEMENT.device.pool is HOST_POOL
        self.device = PLACEMENT.device if is_on_host else device_named("cpu")
        self.masks: dict[Value, Mask] = {}
        self._drawn: set[Value] = set()
        """The masks that no dropout has taken yet."""
        self._op: nodes.Op | None = None

    @contextmanager
    def recording(self, modes: Modes) -> Iterator[None]:
        dtype = nodes.DTYPES[modes.autocast_dtype]
        with (
            LOCK,
            young_collections_only(),
            set_grad_enabled(modes.grad_enabled),
            autocast("cpu", dtype) if modes.autocast_enabled else nullcontext(),
        ):
            LIVE_TENSORS.auto_flush()  # which drops the references to earlier recordings
            with reporting_to(self):
                yield

    def placeholder(self, type: TensorType) -> tuple[Value, Tensor]:
        """The value that stands for a tensor's memory, and the tensor."""
        shape, strides, dtype = type
        is_compact = layout.is_compact(shape, strides)
        own = shape if is_compact else (layout.span(shape, strides),)
        value = Value(
            None, (), self.array_type(own, nodes.DTYPES[dtype]._engine), self.device, None
        )
        order = layout.axis_order(strides) if is_compact and 0 not in shape else range(len(own))
        value.order = tuple([axis for axis in order if own[axis] != 1])
        x = new_tensor(Tensor, value, STOPPED)
        if not is_compact:
            x = record(shapes.strided, x, shape=shape, strides=strides, offset=0)
        x._layout = layout.Layout(shape, strides, 0, True)
        return value, x

    def run(self, ops: Sequence[nodes.Op], values: dict[Node, Any]) -> None:
        """Add each node's result to `values`."""
        doubts = []
        for op in ops:
            self._op, node = op, op.node
            if not all(map(values.__contains__, op.sources)):
                raise Unrecordable(node, "it reads a tuple that PyTorch has made")
            try:
                values[node] = result = op.record(values)
            except (Exception, GraphBreak) as error:
                if not self._drawn:
                    raise Unrecordable(node, str(error).partition("\n")[0]) from None
            if self._drawn:
                raise Unrecordable(node, "it draws random numbers")
            if type(result) is Tensor and op.sources and type(x := values[op.sources[0]]) is Tensor:
                pair = base_of(result)._storage, base_of(x)._storage
                if (pair[0] is pair[1]) != op.is_alias:
                    doubts += [(node, each, each.touched_at) for each in pair]
        self._op = None
        for op in ops:  # PyTorch would make this view again, from a base that lacks the gradient
            if nodes.name_of(op.node) == "detach" and values[op.node].requires_grad:
                raise Unrecordable(op.node, "its result takes a gradient through a write")
        for node, storage, touched_at in doubts:
            if storage.touched_at != touched_at:
                raise Unrecordable(
                    node, "it is written to, and PyTorch's strides decide its aliases"
                )

    def outputs(self, result: Any, like: Any) -> list[tuple[Tracked, Shape]]:
        """Each tensor of a node's result, with the order of axes that PyTorch gives it."""
        pairs = zip(nodes.tensors_in(result, Tensor), nodes.tensors_in(like), strict=True)
        return [(ours._tracked(), nodes.axis_order(theirs)) for ours, theirs in pairs]

    # Called by the engine

    def draw(self, generator: object, count: int) -> tuple[Tensor, int]:
        value, mask = self.placeholder(TensorType((count,), (1,), torch.bool))
        self._drawn.add(value)
        return mask, 0

    def recorded(self, call: Call, operands: Sequence[Any], outputs: Sequence[Any]) -> None:
        for value in filter(None, outputs):
            value.status = FAILED  # so that no flush takes it for pending work
        if self._op and self._drawn and call.op.name in ("dropout", "alpha_dropout"):
            x, mask, _, p = operands
            self._drawn.remove(mask)
            type = TensorType(mask.type.shape, (1,), torch.bool)
            if nodes.name_of(node := self._op.node) in ("dropout", "alpha_dropout"):  # as they lie
                order = nodes.axis_order(nodes.example(node))
                type = TensorType(*layout.dense(x.type.shape, True, order)[:2], torch.bool)
            self.masks[mask] = Mask(type, p.memory)

    def specialize(self, number: Any) -> int:
        if self._op is not None and self._op.result_bytes < LIGHT_BYTES:
            self._op.exact_sizes.add(number.hint)
            if len(self._op.exact_sizes) > MAX_EXACT_VALUES:
                raise GraphBreak("it needs the exact value of a size that varies")
        return super().specialize(number)

    def warn(self, message: str) -> None:
        raise GraphBreak("it gives a warning")

    def _ignore(self, *args: Any, **keywords: Any) -> None:
        """The engine keeps the tape."""

    taped = rebinding = saved = propagate = _ignore


@composite
def _stored(x: IrNode, *, order: Shape) -> IrNode:
    return stored(x, order)


def laid_out(value: Value, order: Shape) -> Value:
    """A value of its own, which has these elements with the axes in `order` in memory."""
    return record(_stored, new_tensor(Tensor, value, STOPPED), order=order)._storage.value
