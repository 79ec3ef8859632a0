"""Plans for recorded values, and what a forward pass saves for its backward pass."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from operator import attrgetter
from typing import Any

import torch

from jitloom._engine.backends.base import Device
from jitloom._engine.backends.cpu.device import CpuDevice
from jitloom._engine.backends.cpu.openmp import parallel_entry, set_team
from jitloom._engine.backends.cpu.runner import BACKGROUND
from jitloom._engine.backends.memory import Memory
from jitloom._engine.counters import COUNTERS
from jitloom._engine.ir.call import Call
from jitloom._engine.ir.node import Shape, topological
from jitloom._engine.runtime.pending import wire
from jitloom._engine.runtime.subgraphs import Signature, subgraph_for
from jitloom._engine.runtime.value import Value, is_virtual, move
from jitloom._engine.tensor.layout import dense
from jitloom._interop.dynamo.recording import laid_out
from jitloom._interop.dynamo.tensors import TensorType, as_tensor, with_strides

_OPENMP = parallel_entry(torch._C.__file__)


def pending(roots: Iterable[Value], known: Collection[Value]) -> list[Value]:
    """The calls that compute `roots` from `known`, in the order of recording."""

    def unknown(values: Iterable[Value]) -> list[Value]:
        return [x for x in values if x.call is not None and x not in known]

    return sorted(topological(unknown(roots), lambda x: unknown(x.args)), key=attrgetter("serial"))


class Launch:
    """One plan that computes `results` and `saved` from `inputs`, which have an `order`."""

    def __init__(
        self,
        results: Sequence[tuple[Value, Shape]],
        saved: Sequence[Value],
        inputs: Sequence[Value],
        device: Device,
    ) -> None:
        """Each result comes with the order of axes that its tensor is to have."""
        outputs = [*[laid_out(*each) for each in results], *saved]
        positions = {value: n for n, value in enumerate(inputs)}
        graph = wire(pending(outputs, positions))
        slots = {value: n for n, value in enumerate(graph.calls)}
        signature = Signature(graph.wiring, tuple([slots[each] for each in outputs]), ())
        orders = tuple([leaf.order for leaf in graph.leaves])
        self.bound = subgraph_for(graph, signature, orders, device).plan(graph)
        self.bound.load()
        for value, order in zip(outputs, self.bound.plan.orders, strict=True):
            value.order = order
        self._types = [_types(x, order) for x, (_, order) in zip(outputs, results, strict=False)]
        self.reads = [positions[leaf] for leaf in graph.leaves if leaf in positions]
        """The inputs whose memory `run` takes."""
        self._constants = [None if x in positions else move(x, device) for x in graph.leaves]
        self._origins = [_Origin(each.call) for each in graph.calls]
        self._runner = device.runner if isinstance(device, CpuDevice) else None

    @property
    def kernel_count(self) -> int:
        return len(self.bound.plan.kernels)

    def tensors(self, results: Sequence[Memory]) -> list[torch.Tensor]:
        """The first of a run's results, as the tensors that were asked for."""
        return [
            as_tensor(memory, own)
            if own is wanted
            else with_strides(as_tensor(memory, own), wanted.strides)
            for memory, (own, wanted) in zip(results, self._types, strict=False)
        ]

    def run(self, memories: Iterable[Memory]) -> list[Memory]:
        """The caller holds `LOCK`, from before it asks for the memories."""
        given, results = iter(memories), list[list[Memory]]()
        inputs = [next(given) if each is None else each for each in self._constants]
        COUNTERS.flushes += 1
        if self._runner:
            set_team(self._runner, _OPENMP, torch.get_num_threads())
        try:
            self.bound.launch(inputs, results.append, self._origins, ())
        finally:
            BACKGROUND.wait()  # after Ctrl-C, kernels must not go on reading what PyTorch frees
            if self._runner:
                set_team(self._runner)
        return results[0]


def dense_type(value: Value, order: Shape = ()) -> TensorType:
    shape, strides = dense(value.type.shape, True, order)[:2]
    return TensorType(shape, strides, getattr(torch, value.type.dtype.name))


def _types(value: Value, order: Shape) -> tuple[TensorType, TensorType]:
    """As it lies, and as it is wanted. The reference device has only one layout."""
    wanted, units = dense_type(value, order), [axis for axis in order if axis not in value.order]
    is_as_wanted = value.order == tuple([axis for axis in order if axis not in units])
    return wanted if is_as_wanted else dense_type(value, (*units, *value.order)), wanted


class _Origin:
    """For profilers."""

    __slots__ = ("call",)
    site = None

    def __init__(self, call: Any) -> None:
        self.call = call


def values_to_save(gradients: Iterable[Value], boundary: int) -> list[Value]:
    """What the forward pass, which ends at the serial `boundary`, stores for these gradients."""

    def is_computed_later(value: Value) -> bool:
        return value.serial > boundary or _is_recomputed(value)

    needed = topological(gradients, lambda x: x.args if is_computed_later(x) else ())
    return [x for x in needed if x.call is not None and not is_computed_later(x)]


def _is_recomputed(value: Value) -> bool:
    """Views are, and attention's weights, which fused attention never stores."""
    if not isinstance(call := value.call, Call):
        return False
    if call.op.name == "dropout":
        return _is_recomputed(value.args[0]) and not is_virtual(value.args[0])
    return call.op.name == "attention_weights" or is_virtual(value)
