"""The backward pass over the tape."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import compress
from typing import Any, Protocol
from weakref import ref

from jitloom._engine.backends.base import LOCK
from jitloom._engine.errors import DTypeError, GradientError
from jitloom._engine.ir.call import Call, call_for
from jitloom._engine.ir.capture import CAPTURES, capturing
from jitloom._engine.ops.creation import ones_like
from jitloom._engine.ops.elementwise import BINARY
from jitloom._engine.purity import intrinsic
from jitloom._engine.runtime.call_sites import Site
from jitloom._engine.runtime.collector import COLLECTOR
from jitloom._engine.runtime.pending import record
from jitloom._engine.runtime.value import Value
from jitloom._engine.tensor.base import TensorBase
from jitloom._engine.tensor.context import PLACEMENT
from jitloom._engine.tensor.flushing import LIVE_TENSORS
from jitloom._engine.tensor.tape import (
    STOPPED,
    GradNode,
    Leaf,
    Tracked,
    ancestry,
    output_nodes,
    taped,
)

_ADD = BINARY["add"]

_recently_freed: deque[list[ref[GradNode]]] = deque()
"""Weakly, or the cycle collector would have several dead tapes to walk."""
LONG_PATH = 64
"""From so many nodes on, the cycle collector waits for the end of the pass."""
REMEMBERED_PASSES = 8
"""Freed nodes keep their links for this long, so that crossing one again can be refused."""


class Follower(Protocol):
    """Acts on gradients as soon as they are complete, while the pass goes on."""

    def begin(self, path: Sequence[GradNode]) -> None:
        """Gets the nodes that will be crossed, oldest first."""

    def crossed(self, node: GradNode, grads: Mapping[GradNode, Tracked]) -> None: ...


@intrinsic
def gradients(
    loss: TensorBase,
    targets: Sequence[TensorBase],
    seed: TensorBase | None = None,
    *,
    differentiable: bool,
    retain: bool,
    follower: Follower | None = None,
) -> list[Tracked | None]:
    """The gradient of the sum of `loss * seed` for each target; None where there is no path."""
    value, root = loss._tracked()
    if not value.type.dtype.is_float:
        raise DTypeError(f"Only floats can be differentiated, but the loss is {value.type}.")
    if root.inputs is None:
        raise freed_error()
    wanted = {target._grad_fn for target in targets if not target._grad_fn.stopped}
    if root.stopped or not wanted:
        return [None] * len(targets)

    if differentiable:  # an update by hand makes each step's tape part of the next one's
        LIVE_TENSORS.prune([root])
    start = ones_for(value) if seed is None else seed._tracked()
    grads, path = propagate(
        [(root, start)], wanted, differentiable=differentiable, follower=follower
    )
    if not retain:
        free(path)
    return [grads.get(target._grad_fn) for target in targets]


@intrinsic
def ones_for(value: Value) -> Tracked:
    call = call_for(ones_like, (value.type,), ())
    return record(call, [value], PLACEMENT.device, value.site)[0], STOPPED


@intrinsic
def propagate(
    seeds: Sequence[tuple[GradNode, Tracked]],
    wanted: Collection[GradNode] | None,
    *,
    differentiable: bool,
    boundary: int = 0,
    inspect: Callable[[list[GradNode], Collection[GradNode]], None] | None = None,
    follower: Follower | None = None,
) -> tuple[dict[GradNode, Tracked], list[GradNode]]:
    """The gradients of the `wanted` nodes, or of every `Leaf`; and the nodes crossed.

    Nodes older than `boundary` only accumulate gradient. `inspect` sees the nodes that are to be
    crossed, and those that need a gradient, and may refuse before anything has happened.
    """
    call_back = operator.call
    if CAPTURES and (recorder := capturing()):
        call_back = recorder.call_back  # which sees what a hook or a rule reads and writes
        found = recorder.propagate(seeds, wanted, differentiable=differentiable)
        if found is not None:
            return found  # type: ignore[no-any-return,unused-ignore]
    oldest = max(min([each.serial for each in wanted or ()], default=0), boundary)
    order = [each for each in ancestry([r for r, _ in seeds], oldest) if each.serial >= boundary]
    targets = [each for each in order if type(each) is Leaf] if wanted is None else wanted
    active, path = set(targets), []
    for each in order:
        is_needed = not active.isdisjoint(each.parents)
        if each.inputs is None and (is_needed or wanted is None):
            raise freed_error()
        if is_needed:
            active.add(each)
            path.append(each)
    if inspect is not None:
        inspect(path, active)

    backward, crossed = TapePass(active, differentiable, call_back), set(path)
    grads = backward.grads
    if follower is not None:
        follower.begin(path)
    for root, seed in seeds:
        grads[root] = backward.summed(grads.get(root), seed)
    holds_collector = len(path) > LONG_PATH and not COLLECTOR.is_deferred
    try:
        if holds_collector:
            COLLECTOR.defer()
        for each in reversed(order):
            if each.hook is not None and each in grads:
                grads[each] = call_back(each.hook, grads[each])
            if each in crossed:
                backward.cross(each)
                if follower is not None:
                    follower.crossed(each, grads)
    finally:
        if holds_collector:
            COLLECTOR.resume()
    LIVE_TENSORS.postpone()  # the update should be in the same flush
    return {each: grads[each] for each in targets if each in grads}, path


def freed_error() -> GradientError:
    return GradientError(
        "An earlier backward pass has freed part of the graph that this gradient needs.",
        hint="Pass retain_graph=True to the earlier one.",
    )


@intrinsic
def free(path: list[GradNode]) -> None:
    """Release what these nodes have saved."""
    for each in path:
        each.step, each.inputs, each.outputs, each.storages = None, None, (), ()
        if each.owner() is None:  # one object fewer for the cycle collector to count
            each.owner = STOPPED.owner
    with LOCK:
        if _recently_freed:
            _recently_freed[-1][:] = filter(operator.call, _recently_freed[-1])
        _recently_freed.append([*map(ref, path)])
        expired = _recently_freed.popleft() if len(_recently_freed) > REMEMBERED_PASSES else []
    for reference in expired:
        if (node := reference()) is not None:
            node.parents = ()


def gradients_of_call(
    node: GradNode, seeds: list[Tracked | None], *, differentiable: bool
) -> list[Tracked | None]:
    """For a rule that stands for a call: the gradient of each parent of `node`."""
    assert isinstance(node.step, Call)
    wanted = tuple([not parent.stopped for parent in node.parents])
    call = node.step.derivative(wanted, tuple(map(bool, seeds)))
    results = iter(TapePass(set(), differentiable, operator.call).derive(node, call, seeds))
    return [next(results) if is_wanted else None for is_wanted in wanted]


class TapePass:
    def __init__(
        self, active: set[GradNode], differentiable: bool, call_back: Callable[[Any, Any], Any]
    ) -> None:
        self.call_back = call_back
        self.active = active
        self.differentiable = differentiable
        self.device = PLACEMENT.device
        self.grads: dict[GradNode, Tracked] = {}
        self.output_grads: dict[GradNode, list[Tracked | None]] = {}
        """For an op with several outputs, the gradient of each."""

    def cross(self, each: GradNode) -> None:
        """Pass the gradient that has accumulated at a node on to its parents."""
        step, grads, active = each.step, self.grads, self.active
        if type(step) is int:
            if (grad := grads.get(each)) is not None:
                (op,) = each.parents
                found = self.output_grads.setdefault(op, [None] * len(op.outputs))
                found[step] = self.summed(found[step], grad)
            return
        if each in self.output_grads:
            seeds = self.output_grads.pop(each)
            seeded = tuple(map(bool, seeds))
        elif (grad := grads.get(each)) is not None:
            seeds, seeded = [grad], (True,)
        else:
            return
        parents: Iterable[GradNode] = each.parents
        if isinstance(step, Call):
            wanted = tuple(map(active.__contains__, parents))
            call = step.derivative(wanted, seeded)
            if call.partly_forwarded is not None and len(each.outputs) == 1:
                wanted = self.pass_on(each, call, wanted, seeds[0])
                call = step.derivative(wanted, seeded)
            results = self.derive(each, call, seeds)
            if False in wanted:
                parents = compress(parents, wanted)
        elif step is not None:
            results = self.call_back(step, seeds)
            pairs = zip(parents, results, strict=True)
            results = [result if parent in active else None for parent, result in pairs]
        else:
            return
        for position, parent in enumerate(parents):
            if (result := results[position]) is not None:
                grads[parent] = self.summed(grads[parent], result) if parent in grads else result

    def pass_on(
        self, each: GradNode, call: Call, wanted: tuple[bool, ...], seed: Any
    ) -> tuple[bool, ...]:
        """Give `seed` itself to the parents whose gradient it is, and return who else wants one.

        As an output of `call` it would be a copy, such as a whole array's for each slice written.
        """
        remaining, positions = list(wanted), compress(range(len(wanted)), wanted)
        for position, source in zip(positions, call.partly_forwarded or (), strict=True):
            if source == len(call.operands) - 1:
                parent, remaining[position] = each.parents[position], False
                self.grads[parent] = self.summed(self.grads.get(parent), seed)
        return tuple(remaining)

    def derive(self, each: GradNode, call: Call, seeds: list[Tracked | None]) -> Sequence[Any]:
        values = [*(each.inputs or ()), *each.outputs]
        known, site = len(values), (each.outputs[0] or next(filter(None, each.outputs))).site
        for seed in seeds:
            if seed is not None:
                values.append(seed[0])
        if not self.differentiable:
            return _stopped(record(call, values, self.device, site))
        nodes = [*each.parents, *output_nodes(each), *[seed[1] for seed in seeds if seed]]
        return self.applied(call, values, nodes, site, each.storages[:known])

    def summed(self, a: Tracked | None, b: Tracked) -> Tracked:
        if a is None:
            return b
        values = [a[0], b[0]]
        call = call_for(_ADD, (a[0].type, b[0].type), ())
        if not self.differentiable:
            return record(call, values, self.device, b[0].site)[0], STOPPED
        result: Tracked = self.applied(call, values, [a[1], b[1]], b[0].site)[0]
        return result

    def applied(
        self, call: Call, values: Any, parents: Any, site: Site | None, storages: Any = ()
    ) -> list[Any]:
        """Record `call` on the tape too."""
        outputs = record(call, values, self.device, site)
        if not any(outputs):
            return outputs
        nodes = taped(call, parents, values, outputs, storages)
        return [out and (out, node) for out, node in zip(outputs, nodes, strict=True)]


def _stopped(outputs: list[Any]) -> list[Any]:
    for position, output in enumerate(outputs):  # in place, which spares a comprehension's call
        outputs[position] = output and (output, STOPPED)
    return outputs
