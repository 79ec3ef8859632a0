"""Plans for recorded values, and what a forward pass saves for its backward pass."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any

import torch

from jitloom._capture.program.numbers import Number
from jitloom._engine.backends.cpu.device import CpuDevice
from jitloom._engine.backends.cpu.openmp import parallel_entry, set_team
from jitloom._engine.backends.cpu.runner import BACKGROUND
from jitloom._engine.backends.memory import Memory
from jitloom._engine.counters import COUNTERS
from jitloom._engine.ir.call import Call
from jitloom._engine.ir.graph import Order
from jitloom._engine.ir.node import Shape, topological
from jitloom._engine.ir.sizes import collect_guards
from jitloom._engine.runtime.executable import BoundPlan
from jitloom._engine.runtime.pending import wire
from jitloom._engine.runtime.subgraphs import Signature, Subgraph, side_vector, subgraph_for
from jitloom._engine.runtime.value import Value, is_virtual, move
from jitloom._engine.tensor.layout import dense
from jitloom._interop.dynamo.recording import Recorder, laid_out
from jitloom._interop.dynamo.symbols import Binding, another_size
from jitloom._interop.dynamo.tensors import TensorType, with_strides

_OPENMP = parallel_entry(torch._C.__file__)


def pending(roots: Iterable[Value], known: Collection[Value]) -> list[Value]:
    """The calls that compute `roots` from `known`, in the order of recording."""

    def unknown(values: Iterable[Value]) -> list[Value]:
        return [x for x in values if x.call is not None and x not in known]

    return sorted(topological(unknown(roots), lambda x: unknown(x.args)), key=attrgetter("serial"))


class Computation:
    """It computes `results` and `saved` from `inputs`, at any sizes that were recorded for."""

    def __init__(
        self,
        results: Sequence[tuple[Value, Shape]],
        saved: Sequence[Value],
        inputs: Sequence[Value],
        recorder: Recorder,
    ) -> None:
        """Each result comes with the order of axes that its tensor is to have."""
        outputs = [*[laid_out(*each) for each in results], *saved]
        positions = {value: n for n, value in enumerate(inputs)}
        self._graph = graph = wire(pending(outputs, positions))
        slots = {value: n for n, value in enumerate(graph.calls)}
        self._signature = Signature(graph.wiring, tuple([slots[each] for each in outputs]), ())
        self._device = device = recorder.device
        self._results = [(dense_type(x, order), order) for x, order in results]
        self.reads = [positions[leaf] for leaf in graph.leaves if leaf in positions]
        """The inputs whose memory a launch takes."""
        self._saved_inputs = [n for n, x in enumerate(graph.leaves) if x.call is not None]
        self._constants = [None if x in positions else move(x, device) for x in graph.leaves]
        self._sizes = side_vector(graph)
        self._varying_sizes = _numbers(self._sizes)
        self._varying_constants = _numbers(self._constants)
        self._origins = [_Origin(each.call) for each in graph.calls]
        self._subgraphs: dict[tuple[Order, ...], Subgraph] = {}

    def at(self, bound: Binding, saved: Mapping[Value, Order]) -> Launch:
        """`saved` has the layouts that another plan has chosen for those inputs."""
        sizes, others, constants = self._sizes.copy(), self._sizes.copy(), self._constants.copy()
        for number, slots in self._varying_sizes.items():
            size = bound(number)
            for slot in slots:
                sizes[slot], others[slot] = size, another_size(size)
        for number, slots in self._varying_constants.items():
            for slot in slots:
                constants[slot] = bound(number)
        leaves = self._graph.leaves
        key = tuple([saved[leaves[n]] for n in self._saved_inputs])
        if key not in self._subgraphs:
            orders = tuple([x.order if x.call is None else saved[x] for x in leaves])
            self._subgraphs[key] = subgraph_for(self._graph, self._signature, orders, self._device)
        plan = self._subgraphs[key].plan_at(sizes, [others])
        plan.load()
        types = {x: x.at(bound) for x in {type for type, _ in self._results}}
        pairs = zip(self._results, plan.plan.orders, strict=False)
        layouts = [_layouts(types[type], wanted, own) for (type, wanted), own in pairs]
        return Launch(plan, layouts, constants, self._origins)


def _numbers(items: Sequence[Any]) -> dict[Number, list[int]]:
    """The positions of each."""
    found: dict[Number, list[int]] = {}
    for position, item in enumerate(items):
        if type(item) is Number:
            found.setdefault(item, []).append(position)
    return found


class Launch:
    """A computation at exact sizes."""

    def __init__(
        self,
        bound: BoundPlan,
        types: list[tuple[TensorType, TensorType]],
        constants: list[Any],
        origins: list[_Origin],
    ) -> None:
        self.bound, self._types, self._constants, self._origins = bound, types, constants, origins
        self._runner = bound.device.runner if isinstance(bound.device, CpuDevice) else None

    @property
    def kernel_count(self) -> int:
        return len(self.bound.plan.kernels)

    def tensors(
        self, results: Sequence[Memory], convert: Callable[[Memory, TensorType], torch.Tensor]
    ) -> list[torch.Tensor]:
        """The first of a run's results, as the tensors that were asked for."""
        return [
            convert(memory, own)
            if own is wanted
            else with_strides(convert(memory, own), wanted.strides)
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


@lru_cache(maxsize=256)
def _layouts(type: TensorType, wanted: Shape, own: Order) -> tuple[TensorType, TensorType]:
    """A result as it lies, and as it is wanted. The reference device has only one layout."""
    units = [axis for axis in wanted if axis not in own]
    if own == tuple([axis for axis in wanted if axis not in units]):
        return type, type
    return type._replace(strides=dense(type.shape, True, (*units, *own)).strides), type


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

    with collect_guards():  # which are dropped, since any choice is right at any sizes
        needed = topological(gradients, lambda x: x.args if is_computed_later(x) else ())
        return [x for x in needed if x.call is not None and not is_computed_later(x)]


def _is_recomputed(value: Value) -> bool:
    """Views are, and attention's weights, which fused attention never stores."""
    if not isinstance(call := value.call, Call):
        return False
    if call.op.name == "dropout":
        return _is_recomputed(value.args[0]) and not is_virtual(value.args[0])
    return call.op.name == "attention_weights" or is_virtual(value)
