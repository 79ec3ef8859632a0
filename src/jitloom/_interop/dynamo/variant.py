"""A segment for one signature: a pure function of tensors, with its gradient."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, cast

import torch

from jitloom._engine.backends.base import LOCK
from jitloom._engine.backends.memory import Memory
from jitloom._engine.bounded import BoundedCache
from jitloom._engine.ir.node import Shape
from jitloom._engine.runtime.value import Value, next_serial
from jitloom._engine.tensor import layout
from jitloom._engine.tensor.backward import propagate
from jitloom._engine.tensor.tape import STOPPED, GradNode, Tracked
from jitloom._interop.dynamo.plans import Launch, dense_type, pending, values_to_save
from jitloom._interop.dynamo.recording import Modes, Recorder
from jitloom._interop.dynamo.tensors import (
    TensorType,
    as_bytes,
    borrow,
    memories,
    with_strides,
)

Tensors: TypeAlias = Sequence[torch.Tensor]
Eager: TypeAlias = Callable[[Tensors], Tensors]
"""The same function, in PyTorch."""
Input: TypeAlias = tuple[TensorType, Value, GradNode]
Output: TypeAlias = tuple[Tracked, Shape]
"""With the order of its axes in memory."""


class Variant:
    """It is made while `recorder` records. The masks of its dropouts are its last inputs."""

    def __init__(
        self, recorder: Recorder, modes: Modes, inputs: list[Input], outputs: list[Output]
    ) -> None:
        self.modes, self.masks = modes, list(recorder.masks.values())
        inputs = inputs + [
            (TensorType(x.type.shape, (1,), torch.bool), x, STOPPED) for x in recorder.masks
        ]
        self._lengths = [type.nbytes for type, _, _ in inputs]
        self._may_last = [node.stopped for _, _, node in inputs]
        values = [value for _, value, _ in inputs]
        self.gradient = None
        if not all(node.stopped for (_, node), _ in outputs):
            self.gradient = _Gradient(recorder, inputs, [tracked for tracked, _ in outputs])
        saved = self.gradient.saved if self.gradient else []
        results = [(value, order) for (value, _), order in outputs]
        self.launch = Launch(results, saved, values, recorder.device)

    def memories(self, tensors: Tensors, positions: Sequence[int]) -> list[Memory]:
        """Of `tensors`, which are the inputs at these positions."""
        lengths, may_last = self._lengths, self._may_last
        return memories(tensors, [lengths[n] for n in positions], [may_last[n] for n in positions])

    def forward(self, inputs: Tensors) -> tuple[list[torch.Tensor], list[Memory]]:
        """The outputs, and what is saved."""
        reads = self.launch.reads
        with LOCK:
            results = self.launch.run(self.memories([inputs[n] for n in reads], reads))
        outputs = self.launch.tensors(results)
        return outputs, results[len(outputs) :]

    def __call__(self, inputs: Tensors, eager: Eager) -> Tensors:
        random_state = torch.get_rng_state() if self.masks and self.gradient else None
        inputs = [*inputs, *[mask.draw() for mask in self.masks]]
        if self.gradient is None:
            return self.forward(inputs)[0]
        return JitloomFunction.apply(self, eager, random_state, *inputs)  # type: ignore[no-untyped-call,no-any-return]


class _Gradient:
    """The tape of a variant, and a plan for each choice of the outputs that get a gradient."""

    def __init__(self, recorder: Recorder, inputs: list[Input], outputs: list[Tracked]) -> None:
        self._recorder, self.inputs, self.outputs = recorder, inputs, outputs
        self._launches: BoundedCache[Any, Any] = BoundedCache(16)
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
                value, seed = self._recorder.placeholder(type)
                values.append(value)
                starts.append((node, seed._tracked()))
        wanted = {node for _, _, node in self.inputs if not node.stopped}
        found, _ = propagate(starts, wanted, differentiable=False)
        return values, {n: found[x][0] for n, (_, _, x) in enumerate(self.inputs) if x in found}

    def launch(self, seeds: tuple[TensorType | None, ...]) -> tuple[Launch, list[int]]:
        """It reads the inputs, what is saved and the seeds, and gives these inputs' gradients."""
        if (found := self._launches.get(seeds)) is None:
            with self._recorder.recording(Modes(False, False, torch.bfloat16)):
                values, gradients = self._record(seeds)
                inputs = [*[value for _, value, _ in self.inputs], *self.saved, *values]
                results = [(x, _gradient_order(self.inputs[n][0])) for n, x in gradients.items()]
                launch = Launch(results, (), inputs, self._recorder.device)
            found = self._launches.put(seeds, (launch, list(gradients)))
        return found  # type: ignore[no-any-return]


def _gradient_order(type: TensorType) -> Shape:
    """Autograd copies a gradient that is not laid out as its parameter is."""
    is_compact = layout.is_compact(type.shape, type.strides)
    return layout.axis_order(type.strides) if is_compact else tuple(range(len(type.shape)))


class JitloomFunction(torch.autograd.Function):
    """Its backward pass is a plan too, unless that is to be differentiated in turn."""

    @staticmethod
    def forward(ctx: Any, variant: Variant, eager: Eager, random_state: Any, *inputs: Any) -> Any:
        gradient = cast("_Gradient", variant.gradient)
        outputs, saved = variant.forward(inputs)
        ctx.save_for_backward(*[inputs[n] for n in gradient.saved_inputs], *map(as_bytes, saved))
        # Only a double backward reads the others, so a write to them must not fail a plain one.
        ctx.unsaved = {n: (inputs[n], _version(inputs[n])) for n in gradient.unsaved_inputs}
        ctx.variant, ctx.eager, ctx.random_state = variant, eager, random_state
        ctx.set_materialize_grads(False)
        pairs = zip(outputs, gradient.outputs, strict=True)
        ctx.mark_non_differentiable(*[x for x, (_, node) in pairs if node.stopped])
        return tuple(outputs)

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *seeds: torch.Tensor | None) -> Any:
        gradient, tensors = ctx.variant.gradient, ctx.saved_tensors
        inputs = {
            n: with_strides(x, gradient.inputs[n][0].strides)
            for n, x in zip(gradient.saved_inputs, tensors, strict=False)
        }
        is_plain = all(seed is None or torch._C._has_storage(seed) for seed in seeds)
        if (create_graph := torch.is_grad_enabled()) or not is_plain:  # batched or sparse
            found = _gradients_in_pytorch(ctx, inputs, seeds, create_graph)
        else:
            found = _gradients(ctx.variant, inputs, tensors[len(inputs) :], seeds)
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.unsaved = None
        return None, None, None, *map(found.get, range(len(gradient.inputs)))


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _gradients(
    variant: Variant,
    inputs: dict[int, torch.Tensor],
    saved: Tensors,
    seeds: Sequence[torch.Tensor | None],
) -> dict[int, torch.Tensor]:
    gradient = cast("_Gradient", variant.gradient)
    seeds = [
        None if seed is None or node.stopped else seed.resolve_neg()
        for seed, (_, node) in zip(seeds, gradient.outputs, strict=True)
    ]
    if not (given := [seed for seed in seeds if seed is not None]):
        return {}
    launch, reached = gradient.launch(tuple([x if x is None else TensorType.of(x) for x in seeds]))
    others = [borrow(x.data_ptr(), TensorType.of(x).nbytes) for x in (*saved, *given)]
    with LOCK:
        known = dict(zip(inputs, variant.memories([*inputs.values()], [*inputs]), strict=True))
        known.update(enumerate(others, len(gradient.inputs)))
        results = launch.run(map(known.__getitem__, launch.reads))
    return dict(zip(reached, launch.tensors(results), strict=True))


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
