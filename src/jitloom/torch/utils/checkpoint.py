"""Activation checkpoints: less memory, for running part of the forward pass twice."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial, reduce
from typing import Any, TypeAlias

from jitloom._engine.errors import GradientError
from jitloom._engine.layers.trees import tree_map
from jitloom._engine.ops.checks import check_choice
from jitloom._engine.ops.elementwise import stop_fuse
from jitloom._engine.runtime.value import next_serial, type_only
from jitloom._engine.tensor.context import CONTEXT
from jitloom._engine.tensor.generator import GENERATOR
from jitloom._engine.tensor.saved import modified_in_place
from jitloom._engine.tensor.tape import GradNode, Leaf, Tracked, ancestry, output_nodes
from jitloom._engine.tensor.vmap import is_transforming
from jitloom.torch._compat.absent import publish_module
from jitloom.torch._ops.random import get_rng_state, set_rng_state
from jitloom.torch._tensor.grad_mode import Mode
from jitloom.torch._tensor.recording import record
from jitloom.torch._tensor.subclasses import in_class_of
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.autograd._backward import run
from jitloom.torch.utils._pytree import tree_leaves

Context: TypeAlias = contextlib.AbstractContextManager[Any]


def _is_leaf(tree: Any) -> bool:
    """Any other mapping would lose its class."""
    return isinstance(tree, Mapping) and type(tree) is not dict


def _mapped(change: Callable[[Tensor], Any], tree: Any) -> Any:
    """`tree` with each real tensor that requires grad changed."""

    def changed(x: Any) -> Any:
        if isinstance(x, Tensor) and x._parts is not None:
            return Tensor._from_parts(*map(changed, x._parts))
        return change(x) if isinstance(x, Tensor) and x.requires_grad else x

    return tree_map(changed, tree, _is_leaf)


def _tracked_in(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    _mapped(lambda x: found.append(x) or x, tree)  # type: ignore[func-returns-value]
    return found


def _random_state() -> tuple[int, int, int]:
    return GENERATOR.seed, GENERATOR.key, GENERATOR.offset


class _Recomputation:
    """The backward function of the one autograd node that replaces those of a call."""

    who = "Checkpoint"

    def __init__(
        self, function: Callable[..., Any], args: Any, context: Context, *, same_random: bool
    ) -> None:
        self.function, self.args, self.context = function, args, context
        self.random_state = _random_state() if same_random else None
        self.autocast = CONTEXT.autocast, CONTEXT.autocast_regions
        self.versions = [(x, x._version) for x in args if isinstance(x, Tensor)]
        self.parents: list[GradNode] = []

    def forward(self) -> Any:
        start, hooks = next_serial(), CONTEXT.saved_hooks
        try:
            if hooks:
                CONTEXT.saved_hooks = ()  # nothing that this run saves is kept
            result = self.function(*self.args)
        finally:
            if hooks:
                CONTEXT.saved_hooks = hooks
        outputs = _tracked_in(result)
        nodes = [x._grad_node() for x in outputs]
        inner = [each for each in ancestry(nodes, start) if each.serial > start]
        reached = [*nodes, *[parent for each in inner for parent in each.parents]]
        if not outputs or any(type(each) is Leaf for each in inner):
            return result  # a second run would make other leaves
        self.parents = list({r: None for r in reached if r.serial < start and not r.stopped})
        self.types = [x._stored.type for x in outputs]
        values = [x._storage.value for x in outputs]
        nodes = output_nodes(GradNode(self, self.parents, (), [type_only(v) for v in values]))
        replacements = map(Tensor._of, values, nodes)
        return _mapped(lambda x: in_class_of(x, next(replacements)), result)

    @contextlib.contextmanager
    def _forward_state(self) -> Iterator[None]:
        state, outer = _random_state(), (CONTEXT.autocast, CONTEXT.autocast_regions)
        GENERATOR.seed, GENERATOR.key, GENERATOR.offset = self.random_state or state
        try:
            CONTEXT.autocast, CONTEXT.autocast_regions = self.autocast
            with Mode(True, inference=False), self.context:
                yield
        finally:
            CONTEXT.autocast, CONTEXT.autocast_regions = outer
            if self.random_state is not None:
                GENERATOR.seed, GENERATOR.key, GENERATOR.offset = state

    def __call__(self, seeds: list[Tracked | None]) -> list[Tracked | None]:
        if any(x._version != version for x, version in self.versions):
            raise modified_in_place("a checkpointed function")
        start = next_serial()
        with self._forward_state():
            # Behind a barrier, or the compiler would notice that it has these results already.
            args = _mapped(lambda x: in_class_of(x, record(stop_fuse, x)), self.args)
            outputs = _tracked_in(self.function(*args))
        if [x._stored.type for x in outputs] != self.types:
            raise GradientError("A checkpointed function gave other results when it was run again.")
        pairs = [(x._grad_node(), seed) for x, seed in zip(outputs, seeds, strict=True) if seed]
        grads = run(pairs, dict.fromkeys(self.parents), None, CONTEXT.grad_enabled, boundary=start)
        return [grads.get(parent) for parent in self.parents]


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    context_fn: Callable[[], tuple[Context, Context]] | None = None,
    determinism_check: str = "default",
    debug: bool = False,
    early_stop: bool = True,
    **keywords: Any,
) -> Any:
    """`function(*args, **keywords)`, whose activations are computed again for the backward pass.

    One way serves both values of `use_reentrant`: it has the limits of neither. `context_fn` gives
    a context for each run. The types of the results are always checked, and the second run
    computes only what is needed, whatever `determinism_check`, `debug` and `early_stop` say.
    """
    check_choice("checkpoint", "determinism_check", determinism_check, ("default", "none"))
    if not CONTEXT.grad_enabled or is_transforming():
        return function(*args, **keywords)
    first, second = context_fn() if context_fn else (contextlib.nullcontext(),) * 2
    call = partial(function, **keywords)
    recomputation = _Recomputation(call, args, second, same_random=preserve_rng_state)
    with first:
        return recomputation.forward()


def checkpoint_sequential(functions: Any, segments: int, input: Any, **options: Any) -> Any:
    """Run `functions` in turn, with a checkpoint for each of the `segments` but the last."""

    def in_turn(chosen: Sequence[Callable[[Any], Any]], x: Any) -> Any:
        return reduce(lambda y, function: function(y), chosen, x)

    functions = list(functions)
    size = len(functions) // segments
    for n in range(segments - 1):
        input = checkpoint(partial(in_turn, functions[n * size :][:size]), input, **options)
    return in_turn(functions[(segments - 1) * size :], input)


def get_device_states(*args: Any) -> tuple[list[int], list[Tensor]]:
    """The GPUs that hold any of these tensors, and the state of each one's generator."""
    found = {x.device.index or 0 for x in tree_leaves(args) if isinstance(x, Tensor) and x.is_cuda}
    return list(found), [get_rng_state() for _ in found]


def set_device_states(devices: Any, states: Any, *, device_type: str | None = None) -> None:
    for _, state in zip(devices, states, strict=True):
        set_rng_state(state)


publish_module(globals())
