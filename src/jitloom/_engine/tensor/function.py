"""Ops whose gradient is written in Python.

Those are each front end's `Function`, and external ops, whose work is done outside the compiler.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeAlias

from jitloom._engine.backends.base import Device
from jitloom._engine.errors import GradientError, ShapeError
from jitloom._engine.ir.call import call_for
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.graph import row_major
from jitloom._engine.ir.node import ArrayType, Node, stored
from jitloom._engine.ops.elementwise import BINARY
from jitloom._engine.ops.shapes import identity, summed_to
from jitloom._engine.purity import intrinsic, opaque
from jitloom._engine.runtime.batched import TRANSFORMS, Batched
from jitloom._engine.runtime.pending import record
from jitloom._engine.runtime.value import Value, from_numpy, move, to_numpy
from jitloom._engine.tensor.base import TensorBase, TensorT, apply, fresh_leaf
from jitloom._engine.tensor.context import CONTEXT, PLACEMENT, carries_tangent
from jitloom._engine.tensor.flushing import compute
from jitloom._engine.tensor.tape import STOPPED, GradNode, Tracked, rule_nodes
from jitloom._engine.tensor.vmap import batched_like


@intrinsic
def tensor_for(kind: type[TensorT], tracked: Tracked) -> TensorT:
    """A tensor that passes its gradient on to the node, which keeps its owner."""
    value, node = tracked
    x = kind._of(value, STOPPED)
    if not node.stopped:
        x._grad_fn = node
        x = apply(kind, identity, [x])
    return x


@intrinsic
def fitted(what: str, grad: TensorBase, wanted: ArrayType, *, may_sum: bool = False) -> Tracked:
    """A gradient that a user gave, in the type that is due. With `may_sum`, it may be broadcast."""
    shape = grad._stored.type.shape
    pairs = zip(reversed(wanted.shape), reversed(shape), strict=False)
    is_broadcast = len(shape) >= len(wanted.shape) and all(own in (1, n) for own, n in pairs)
    if shape != wanted.shape and not (may_sum and is_broadcast):
        raise ShapeError(f"{what} has shape {list(shape)}, but must have {list(wanted.shape)}.")
    settings = ("shape", wanted.shape), ("dtype", wanted.dtype)
    result: TensorBase = apply(type(grad), summed_to, [grad], settings)
    return result._tracked()


@opaque
@intrinsic
class CustomGradient(Generic[TensorT]):
    """The gradient rule of one call. It holds no output's node, which would be a reference cycle.

    `backward` takes a gradient or None for each output, and returns one for each of `args`. It may
    leave out trailing Nones. `jvp` takes a tangent or None for each of `args`, and returns one for
    each output. Without it, forward mode transposes `backward`.
    """

    def __init__(
        self,
        who: str,
        kind: type[TensorT],
        args: Sequence[Any],
        backward: Callable[[list[TensorT | None]], Any],
        *,
        may_sum: bool = False,
        jvp: Callable[[list[TensorT | None]], Sequence[Any]] | None = None,
    ) -> None:
        self.jvp = jvp
        self.who, self.kind, self.backward, self.may_sum = who, kind, backward, may_sum
        inputs = [x._tracked() if isinstance(x, TensorBase) else None for x in args]
        self.types = [None if each is None else each[0].type for each in inputs]
        self.parents = [STOPPED if each is None else each[1] for each in inputs]
        self.batches = [each[0] if each and type(each[0]) is Batched else None for each in inputs]
        self.values: list[Value] = []
        self.saved: list[tuple[TensorBase, int]] = []

    def nodes(self, outputs: Sequence[TensorT], saved: Sequence[Any] = ()) -> list[GradNode]:
        """One for each output. `saved` has, for each, the tensor that `backward` may read, if any.

        For a second derivative, those tensors have their `grad_fn` only while `backward` runs: a
        lasting one would be a reference cycle around every activation.
        """
        self.values = [x._storage.value for x in outputs]
        if TRANSFORMS:
            batches = [each for each in (*self.batches, *self.values) if type(each) is Batched]
            self.values = [batched_like(value, batches) for value in self.values]
        self.saved = [(x, position) for position, x in enumerate(saved) if x is not None]
        return self._new_nodes()

    def attach(self, outputs: Sequence[TensorT], saved: Sequence[Any] = ()) -> list[TensorT]:
        """New tensors for `outputs`. Those that depend on no float at all are new leaves."""
        is_tracked = any(not parent.stopped for parent in self.parents)
        if is_tracked and (CONTEXT.grad_enabled or carries_tangent(self.parents)):
            nodes = self.nodes(outputs, saved)
            return [*map(self.kind._of, self.values, nodes)]
        if any(type and type.dtype.is_float for type in self.types):
            nodes = [STOPPED] * len(outputs)
        else:
            nodes = [fresh_leaf(x._stored.type.dtype) for x in outputs]
        return [*map(self.kind._of, [x._storage.value for x in outputs], nodes)]

    def _new_nodes(self) -> list[GradNode]:
        return rule_nodes(self, self.parents, self.batches, self.values) if self.values else []

    def tangents(self, given: list[Tracked | None]) -> Any:
        if self.jvp is None:
            return NotImplemented
        found = self._run(self.jvp, given)
        return [
            None if x is None else fitted(f"The tangent of output {n} of {self.who}", x, value.type)
            for n, (x, value) in enumerate(zip(found, self.values, strict=True))
        ]

    def _run(self, rule: Callable[[list[TensorT | None]], Any], seeds: list[Tracked | None]) -> Any:
        before = [x._grad_fn for x, _ in self.saved]
        try:
            is_taped = CONTEXT.grad_enabled or CONTEXT.duals
            nodes = self._new_nodes() if is_taped and self.saved else ()
            for x, position in self.saved if nodes else ():
                if x._storage.backing is not None or x._holds(self.values[position]):
                    x._grad_fn = nodes[position]
            return rule([seed and tensor_for(self.kind, seed) for seed in seeds])
        finally:
            for (x, _), node in zip(self.saved, before, strict=True):
                x._grad_fn = node

    def __call__(self, seeds: list[Tracked | None]) -> list[Tracked | None]:
        result = self._run(self.backward, seeds)
        grads, count = [*result] if isinstance(result, list | tuple) else [result], len(self.types)
        if any(grad is not None for grad in grads[count:]):
            raise GradientError(f"{self.who} gave {len(grads)} gradients for {count} arguments.")
        return [*map(self._checked, range(count), grads + [None] * count)]

    def _checked(self, position: int, grad: Any) -> Tracked | None:
        who, name, wanted = self.who, self.kind.__name__, self.types[position]
        if grad is None:
            return None
        if not isinstance(grad, TensorBase):
            raise TypeError(f"{who} must return {name}s or None, but gave a {type(grad).__name__}.")
        if wanted is None:
            raise GradientError(
                f"{who} gave a gradient for argument {position}, which is not a {name}.",
                hint="Return None in its place.",
            )
        if self.parents[position].stopped:
            return None
        what = f"The gradient that {who} gave for argument {position}"
        return fitted(what, grad, wanted, may_sum=self.may_sum)


@intrinsic
def with_backward(
    who: str,
    kind: type[TensorT],
    inputs: Sequence[TensorBase],
    outputs: Sequence[TensorT],
    backward: Callable[[list[TensorT | None]], Any] | None,
) -> list[TensorT]:
    """New tensors for `outputs`, as if one op with the gradient `backward` had made them.

    Without `backward` they are new leaves, unless all float inputs are stopped.
    """
    if backward is None:
        inputs = inputs if all(x._grad_fn.stopped for x in inputs) else ()
    return CustomGradient(who, kind, inputs, backward or list).attach(outputs)


Partial: TypeAlias = Callable[[list[Value], list[Value], int, Value], Value]
"""The gradient of one input, from the inputs, the outputs, and one output's number and gradient."""


@composite
def _row_major_copy(x: Node) -> Node:
    return stored(x, row_major(x.type))


@intrinsic
def dense(values: Sequence[Value], device: Device) -> list[Value]:
    """Computed values with the same elements, row-major, in the memory of `device`."""
    compute(values)
    results: dict[Value, Value] = {}
    for value in dict.fromkeys(values):
        if device.pool is PLACEMENT.device.pool:
            move(value, PLACEMENT.device)
        if value.device.pool is not device.pool:  # a copy, since the next op wants it where it is
            results[value] = from_numpy(to_numpy(value), value.type.dtype, device)
        elif value.order != row_major(value.type):
            call = call_for(_row_major_copy, (value.type,), ())
            (results[value],) = record(call, [value], PLACEMENT.device, value.site)
    if results:
        compute(list(results.values()))
    return [results.get(value, value) for value in values]


@intrinsic
def with_partials(
    who: str,
    kind: type[TensorT],
    inputs: Sequence[Tracked],
    outputs: list[Value],
    partials: Sequence[Partial | None],
) -> list[TensorT]:
    """Tensors for `outputs`. `partials` differentiate them for the first inputs, once only."""
    values = [value for value, _ in inputs]

    def refuse(_: object) -> list[TensorT | None]:
        raise GradientError(
            f"The gradient of {who} cannot be differentiated again.",
            hint="Wrap it in a Function whose grad is written in differentiable ops.",
        )

    def gradient(partial: Partial, seeds: list[TensorT | None]) -> TensorT:
        given = {number: seed for number, seed in enumerate(seeds) if seed is not None}
        total, *others = [
            kind._of(partial(values, outputs, number, seed._storage.value), STOPPED)
            for number, seed in given.items()
        ]
        for other in others:
            total = apply(kind, BINARY["add"], [total, other])
        sources: list[TensorBase] = [*given.values(), *(tensor_for(kind, each) for each in inputs)]
        return with_backward(who, kind, sources, [total], refuse)[0]

    def backward(seeds: list[TensorT | None]) -> list[TensorT | None]:
        padded = [*partials, *[None] * (len(inputs) - len(partials))]
        return [
            None if partial is None or node.stopped else gradient(partial, seeds)
            for partial, (_, node) in zip(padded, inputs, strict=True)
        ]

    tensors = [tensor_for(kind, each) for each in inputs]
    results = [kind._of(value, STOPPED) for value in outputs]
    return with_backward(who, kind, tensors, results, backward if any(partials) else None)
