"""A recorded segment as a pure function of tensors, with its gradient."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import torch

from jitloom._engine.backends.base import LOCK
from jitloom._engine.backends.memory import Memory
from jitloom._engine.bounded import BoundedCache
from jitloom._engine.ir.node import Shape
from jitloom._engine.ir.sizes import Guard, collect_guards, compile_python, python_source
from jitloom._engine.runtime.value import Value, next_serial
from jitloom._engine.tensor import layout
from jitloom._engine.tensor.backward import propagate
from jitloom._engine.tensor.tape import STOPPED, GradNode, Tracked
from jitloom._interop.dynamo.plans import Computation, Launch, dense_type, pending, values_to_save
from jitloom._interop.dynamo.recording import Modes, Recorder
from jitloom._interop.dynamo.symbols import Binding
from jitloom._interop.dynamo.tensors import (
    TensorType,
    as_bytes,
    as_tensor,
    borrow,
    copied_tensor,
    memories,
    with_strides,
)

Tensors: TypeAlias = Sequence[torch.Tensor]
Eager: TypeAlias = Callable[[Tensors], Tensors]
"""The same function, in PyTorch."""
Input: TypeAlias = tuple[TensorType, Value, GradNode]
Output: TypeAlias = tuple[Tracked, Shape]
"""With the order of its axes in memory."""


class Recording:
    """It is made while `recorder` records. The masks of its dropouts are its last inputs."""

    def __init__(
        self, recorder: Recorder, modes: Modes, inputs: list[Input], outputs: list[Output]
    ) -> None:
        self.modes, self.masks = modes, list(recorder.masks.values())
        inputs = inputs + [
            (TensorType(x.type.shape, (1,), torch.bool), x, STOPPED) for x in recorder.masks
        ]
        self.lengths = [type.nbytes for type, _, _ in inputs]
        self.may_last = [node.stopped for _, _, node in inputs]
        values = [value for _, value, _ in inputs]
        self.gradient = None
        if not all(node.stopped for (_, node), _ in outputs):
            self.gradient = _Gradient(recorder, inputs, [tracked for tracked, _ in outputs])
        saved = self.gradient.saved if self.gradient else []
        results = [(value, order) for (value, _), order in outputs]
        self.forward = Computation(results, saved, values, recorder)


class Variant:
    """A recording at the sizes that `vector` gives its symbols."""

    def __init__(self, recording: Recording, vector: list[int], bound: Binding) -> None:
        self.modes, self.masks, self.gradient = recording.modes, recording.masks, recording.gradient
        self._vector, self._bound, self._reads = vector, bound, recording.forward.reads
        self._lengths = [n if type(n) is int else bound(n) for n in recording.lengths]
        self._may_last = recording.may_last
        self.launch = recording.forward.at(bound, {})
        self._backward: dict[Any, tuple[Launch, _Backward] | None] = {}

    def backward(self, seeds: tuple[Shape | None, ...]) -> tuple[Launch, _Backward] | None:
        """For seeds with their axes in these orders. None if it was not recorded for the sizes."""
        if seeds not in self._backward:
            gradient = cast("_Gradient", self.gradient)
            found, launch = gradient.backward(seeds), None
            if found.fits(self._vector):
                orders = self.launch.bound.plan.orders[len(gradient.outputs) :]
                saved = dict(zip(gradient.saved, orders, strict=True))
                launch = found.computation.at(gradient.recorder.binding(self._vector), saved)
            self._backward[seeds] = None if launch is None else (launch, found)
        return self._backward[seeds]

    def memories(self, tensors: Tensors, positions: Sequence[int]) -> list[Memory]:
        """Of `tensors`, which are the inputs at these positions."""
        lengths, may_last = self._lengths, self._may_last
        return memories(tensors, [lengths[n] for n in positions], [may_last[n] for n in positions])

    def forward(self, inputs: Tensors) -> tuple[list[torch.Tensor], list[Memory]]:
        """The outputs, and what is saved."""
        reads = self._reads
        with LOCK:
            results = self.launch.run(self.memories([inputs[n] for n in reads], reads))
        outputs = self.launch.tensors(results, copied_tensor)
        return outputs, results[len(outputs) :]

    def __call__(self, inputs: Tensors, eager: Eager) -> Tensors:
        random_state = torch.get_rng_state() if self.masks and self.gradient else None
        inputs = [*inputs, *[mask.draw(self._bound) for mask in self.masks]]
        if self.gradient is None:
            return self.forward(inputs)[0]
        return JitloomFunction.apply(self, eager, random_state, *inputs)  # type: ignore[no-untyped-call,no-any-return]


class _Backward(NamedTuple):
    computation: Computation
    """It reads the inputs, what is saved and the seeds."""
    reached: list[int]
    """The inputs whose gradients it gives."""
    fits: Callable[[Sequence[int]], bool]


class _Gradient:
    """The tape of a recording, and a backward pass for each choice and layout of the seeds."""

    def __init__(self, recorder: Recorder, inputs: list[Input], outputs: list[Tracked]) -> None:
        self.recorder, self.inputs, self.outputs = recorder, inputs, outputs
        self._backward: BoundedCache[Any, _Backward] = BoundedCache(16)
        self._guards: dict[Guard, None] = {}
        boundary = next_serial()
        seeds = [None if node.stopped else dense_type(x) for x, node in outputs]
        gradients = self._record(seeds)[1].values()
        self.saved = values_to_save(gradients, boundary)
        read = {x for call in pending(gradients, {*self.saved}) for x in call.args}
        self.saved_inputs = [n for n, (_, value, _) in enumerate(inputs) if value in read]
        self.unsaved_inputs = [n for n, (_, value, _) in enumerate(inputs) if value not in read]

    def _record(self, seeds: Sequence[TensorType | None]) -> tuple[list[Value], dict[int, Value]]:
        """The seeds' memory, and the gradient of each input that they reach."""
        values, starts = [], []
        for type, (_, node) in zip(seeds, self.outputs, strict=True):
            if type is not None:
                value, seed = self.recorder.placeholder(type)
                values.append(value)
                starts.append((node, seed._tracked()))
        wanted = {node for _, _, node in self.inputs if not node.stopped}
        found, _ = propagate(starts, wanted, differentiable=False)
        return values, {n: found[x][0] for n, (_, _, x) in enumerate(self.inputs) if x in found}

    def backward(self, seeds: tuple[Shape | None, ...]) -> _Backward:
        if (found := self._backward.get(seeds)) is not None:
            return found
        modes = Modes(False, False, torch.bfloat16)
        with self.recorder.recording(modes), collect_guards() as guards:
            pairs = zip(self.outputs, seeds, strict=True)
            types = [None if order is None else dense_type(x, order) for (x, _), order in pairs]
            values, gradients = self._record(types)
            inputs = [*[value for _, value, _ in self.inputs], *self.saved, *values]
            results = [(x, _dense_order(self.inputs[n][0])) for n, x in gradients.items()]
            computation = Computation(results, (), inputs, self.recorder)
        self._guards |= guards  # a call that an earlier pass has traced leaves none again
        tests = [f"{python_source(each.expr)} {each.relation} 0" for each in self._guards]
        fits = compile_python(" and ".join(["True", *tests]))
        return self._backward.put(seeds, _Backward(computation, list(gradients), fits))


def _dense_order(type: TensorType) -> Shape:
    """Autograd copies a gradient that is not laid out as its parameter is."""
    return type.order if layout.is_compact(*type[:2]) else tuple(range(len(type.shape)))


class JitloomFunction(torch.autograd.Function):
    """Its backward pass is a plan too, unless that is to be differentiated in turn."""

    @staticmethod
    def forward(ctx: Any, variant: Variant, eager: Eager, random_state: Any, *inputs: Any) -> Any:
        gradient = cast("_Gradient", variant.gradient)
        outputs, saved = variant.forward(inputs)
        ctx.save_for_backward(*[inputs[n] for n in gradient.saved_inputs], *map(as_bytes, saved))
        # Only a double backward reads the others, so a write to them must not fail a plain one.
        ctx.unsaved = {n: (inputs[n], _version(inputs[n])) for n in gradient.unsaved_inputs}
        ctx.strides = [inputs[n].stride() for n in gradient.saved_inputs]
        ctx.variant, ctx.eager, ctx.random_state = variant, eager, random_state
        ctx.set_materialize_grads(False)
        pairs = zip(outputs, gradient.outputs, strict=True)
        ctx.mark_non_differentiable(*[x for x, (_, node) in pairs if node.stopped])
        return tuple(outputs)

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *seeds: torch.Tensor | None) -> Any:
        gradient, tensors = ctx.variant.gradient, ctx.saved_tensors
        restored = map(with_strides, tensors, ctx.strides)
        inputs, found = dict(zip(gradient.saved_inputs, restored, strict=True)), None
        is_plain = all(seed is None or torch._C._has_storage(seed) for seed in seeds)
        if not (create_graph := torch.is_grad_enabled()) and is_plain:  # not batched or sparse
            found = _gradients(ctx.variant, inputs, tensors[len(inputs) :], seeds)
        if found is None:
            found = _gradients_in_pytorch(ctx, inputs, seeds, create_graph)
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.unsaved = None
        return None, None, None, *map(found.get, range(len(gradient.inputs)))


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _compact(seed: torch.Tensor) -> torch.Tensor:
    seed = seed.resolve_neg()
    return seed if layout.is_compact(*TensorType.of(seed)[:2]) else seed.contiguous()


def _gradients(
    variant: Variant,
    inputs: dict[int, torch.Tensor],
    saved: Tensors,
    seeds: Sequence[torch.Tensor | None],
) -> dict[int, torch.Tensor] | None:
    gradient = cast("_Gradient", variant.gradient)
    seeds = [
        None if seed is None or node.stopped else _compact(seed)
        for seed, (_, node) in zip(seeds, gradient.outputs, strict=True)
    ]
    if not (given := [seed for seed in seeds if seed is not None]):
        return {}
    orders = tuple([x if x is None else TensorType.of(x).order for x in seeds])
    others = [borrow(x.data_ptr(), TensorType.of(x).nbytes) for x in (*saved, *given)]
    with LOCK:
        if (found := variant.backward(orders)) is None:
            return None
        launch, (computation, reached, _) = found
        known = dict(zip(inputs, variant.memories([*inputs.values()], [*inputs]), strict=True))
        known.update(enumerate(others, len(gradient.inputs)))
        results = launch.run(map(known.__getitem__, computation.reads))
    return dict(zip(reached, launch.tensors(results, as_tensor), strict=True))


@torch.enable_grad()
def _gradients_in_pytorch(
    ctx: Any,
    inputs: dict[int, torch.Tensor],
    seeds: Sequence[torch.Tensor | None],
    create_graph: bool,
) -> dict[int, torch.Tensor]:
    """PyTorch repeats the forward pass, and differentiates that."""
    variant: Variant = ctx.variant
    for n, (tensor, version) in ctx.unsaved.items():
        if _version(tensor) != version:
            raise RuntimeError(
                "A tensor that a double backward needs has been modified by an inplace operation."
            )
        inputs[n] = tensor
    # Each gets a node of its own, or a gradient would also pass through the inputs made from it.
    aliases = [inputs[n].view_as(inputs[n]) for n in range(len(inputs) - len(variant.masks))]
    _, casts, dtype = variant.modes
    with torch.random.fork_rng([]), torch.autocast("cpu", dtype, casts):
        if variant.masks:
            torch.set_rng_state(ctx.random_state)
        outputs = ctx.eager(aliases)
    pairs = [
        (x, seed)
        for x, seed in zip(outputs, seeds, strict=True)
        if seed is not None and x.requires_grad
    ]
    wanted = {n: x for n, x in enumerate(aliases) if x.requires_grad}
    roots, starts = [x for x, _ in pairs], [seed for _, seed in pairs]
    found = torch.autograd.grad(
        roots, [*wanted.values()], starts, create_graph=create_graph, allow_unused=True
    )
    return dict(zip(wanted, found, strict=True))
