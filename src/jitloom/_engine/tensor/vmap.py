"""The levels of `vmap`, which turn calls on batched values into batched calls on whole arrays.

There are two tapes. The inner one is over slices, so a backward pass inside the function gives a
gradient for each. The outer one is over the batched calls, and is all that remains afterwards.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.backends.base import LOCK, Device
from jitloom._engine.errors import GradientError, JitloomError
from jitloom._engine.ir.call import Call, call_for
from jitloom._engine.ir.composite import Composite, composite
from jitloom._engine.ir.dtypes import INT64
from jitloom._engine.ir.elementwise import constant
from jitloom._engine.ir.node import Node
from jitloom._engine.ir.reindex import axes_over, broadcast_to, index, reduce, repeated
from jitloom._engine.ir.transforms import batched_op
from jitloom._engine.ops.shapes import reshape
from jitloom._engine.purity import intrinsic, opaque
from jitloom._engine.runtime.batched import (
    TRANSFORMS,
    Batched,
    UnmappableError,
    escaped,
    innermost,
    levels_of,
    unbatched,
)
from jitloom._engine.runtime.call_sites import Site
from jitloom._engine.runtime.pending import record
from jitloom._engine.runtime.value import Value, from_numpy, next_serial, to_numpy
from jitloom._engine.tensor.base import TensorBase, TensorT, apply
from jitloom._engine.tensor.context import CONTEXT, PLACEMENT
from jitloom._engine.tensor.flushing import compute
from jitloom._engine.tensor.generator import Generator
from jitloom._engine.tensor.tape import (
    STOPPED,
    BatchedNode,
    GradNode,
    Tracked,
    rule_nodes,
    step_node,
    taped,
)

RANDOMNESS = "error", "different", "same"


@composite
def _slice_like(x: Node) -> Node:
    return broadcast_to(constant(0, x.dtype), x.extents[1:])


@composite(sizes=("size",))
def _repeat(x: Node, *, size: int) -> Node:
    return repeated(x, axes_over(size)[0].extent)


@composite
def _reduce_slices(x: Node, *, op: str) -> Node:
    return reduce(op, x, [0])


@composite
def _first(x: Node, *others: Node) -> Node:
    return x


@composite(sizes=("size",))
def _offsets(start: Node, step: Node, *, size: int) -> Node:
    space = axes_over(size)
    return index(space, space[0], INT64) * step + start


@opaque
@intrinsic
class Level:
    """One run of a mapped function on `size` slices. It is entered with `with`."""

    def __init__(self, size: int, randomness: str, draws: list[Any] | None = None) -> None:
        TRANSFORMS.append(None)
        self.size, self.randomness = size, randomness
        self.start = self.depth = next_serial()
        self.is_open = False
        self.awaits_loop = False
        """While a loop's round is recorded, on single slices. The loop is then batched whole."""
        self._draws, self._drawn = [] if draws is None else draws, 0
        """With randomness "same", what the first chunk drew, and how much of it this one has."""

    def __del__(self, release: Callable[[], None] = TRANSFORMS.pop) -> None:
        release()

    def __enter__(self) -> Level:
        """Also for a gradient in Python, which a later backward pass runs inside other levels."""
        self.is_open, self.depth = True, next_serial()
        CONTEXT.maps = (*CONTEXT.maps, self)
        return self

    def __exit__(self, *error: object) -> None:
        self.is_open = False
        CONTEXT.maps = tuple([level for level in CONTEXT.maps if level is not self])

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """For code that works on the whole arrays itself."""
        outer = CONTEXT.maps
        CONTEXT.maps = tuple([level for level in outer if level is not self])
        try:
            yield
        finally:
            CONTEXT.maps = outer

    def batches(self, value: Any) -> bool:
        return type(value) is Batched and value.level is self

    # Called by `record` and by the tape

    def _lower(self, call: Call, operands: Sequence[Any]) -> tuple[Call, list[Any]]:
        mask = tuple([type(x) is Batched and x.level is self for x in operands])
        wholes = [x.whole if m else x for x, m in zip(operands, mask, strict=True)]
        types = tuple([x and x.type for x in wholes])
        return call_for(batched_op(call.op, mask), types, call.attributes), wholes

    def record(self, call: Call, operands: Sequence[Any], device: Device, site: Site | None) -> Any:
        if not self.is_open:
            raise escaped()
        batched, wholes = self._lower(call, operands)
        pairs = zip(record(batched, wholes, device, site), call.outputs, strict=True)
        return [whole and type and Batched(self, whole, type) for whole, type in pairs]

    def taped(
        self, call: Call, parents: Sequence[GradNode], inputs: Any, outputs: Any, storages: Any
    ) -> list[GradNode]:
        outer = [*map(self._outer_node, inputs, parents)]
        wholes = [STOPPED] * len(outputs)
        if not all(node.stopped for node in outer):
            batched, operands = self._lower(call, inputs)
            wholes = taped(batched, outer, operands, [x and x.whole for x in outputs])
        return step_node(BatchedNode, call, parents, inputs, outputs, storages).paired(self, wholes)

    def rule_nodes(
        self, rule: Any, parents: Sequence[GradNode], inputs: Any, outputs: Any
    ) -> list[GradNode]:
        outer = [*map(self._outer_node, inputs, parents)]
        wholes = [STOPPED] * len(outputs)
        if not all(node.stopped for node in outer):
            mapped = _MappedRule(self, rule, [*map(self.batches, inputs)])
            operands = [x.whole if self.batches(x) else x for x in inputs]
            wholes = rule_nodes(mapped, outer, operands, [x.whole for x in outputs])
        return step_node(BatchedNode, rule, parents, inputs, outputs).paired(self, wholes)

    def _outer_node(self, value: Any, node: GradNode) -> GradNode:
        """A leaf that is made of a batched value has no place on the outer tape."""
        if type(value) is not Batched or value.level is not self:
            return node
        return node.whole if type(node) is BatchedNode and not node.stopped else STOPPED

    def mapped_hook(self, hook: Callable[[Tracked], Tracked]) -> Callable[[Tracked], Tracked]:
        """For the outer tape, a hook on the gradient of each slice."""
        rule = _MappedRule(self, lambda grads: [hook(grads[0])], [True])
        return lambda grad: rule([grad])[0]

    # Crossing the boundary

    def batch(self, whole: Tracked) -> Tracked:
        """The slices along the first axis."""
        value, outer = whole
        type: Any = call_for(_slice_like, (value.type,), ()).outputs[0]
        slices = Batched(self, value, type)
        if outer.stopped:
            return slices, STOPPED
        node = BatchedNode(
            _leave_function, [outer], (), [Value(None, (), type, value.device, None)]
        )
        return slices, node.paired(self, [outer])[0]

    def unbatch(self, slices: Tracked) -> Tracked:
        """The inverse of `batch`, which repeats a value that all slices share."""
        value, node = slices
        if type(value) is Batched and value.level is self:
            return value.whole, self._outer_node(value, node)
        return _applied(_repeat, slices, ("size", self.size))

    # Reading and drawing

    def read(self, value: Value) -> NDArray[Any]:
        """The elements, as long as all slices have the same."""
        array = read_slices(value)
        array = array.reshape(math.prod(array.shape[: len(levels_of(value))]), *value.type.shape)
        if not len(array) or any(each.tobytes() != array[0].tobytes() for each in array):
            raise UnmappableError(
                "vmap cannot give Python a number or a shape that differs between the slices.",
                hint="Use where for control flow and masks, or loop over the slices.",
            )
        return array[0, ...]

    def draw(self, kind: type[TensorT], count: int, outer: Callable[[int], Any]) -> tuple[Any, Any]:
        if self.randomness == "error":
            raise JitloomError(
                "vmap met a random operation while its randomness is 'error'.",
                hint="Pass randomness='different' or 'same', or draw outside the function.",
            )
        if self.randomness == "different":
            key, start = outer(count * self.size)
            offsets = apply(kind, _offsets, [start, count], (("size", self.size),))
            return key, kind._of(*self.batch(offsets._tracked()))
        if self._drawn == len(self._draws):
            self._draws.append(outer(count))
        self._drawn += 1
        return self._draws[self._drawn - 1]  # type: ignore[no-any-return]


def _leave_function(_: object) -> NoReturn:
    raise GradientError(
        "A derivative that is taken inside vmap cannot reach what a mapped argument was made from.",
        hint="Take it outside vmap, or with respect to the function's own arguments.",
    )


def _applied(op: Composite[..., Any], x: Tracked, *attributes: tuple[str, Any]) -> Tracked:
    value, node = x
    call = call_for(op, (value.type,), attributes)
    outputs = record(call, [value], PLACEMENT.device, value.site)
    is_taped = not node.stopped and (CONTEXT.grad_enabled or bool(CONTEXT.duals))
    return outputs[0], taped(call, [node], [value], outputs)[0] if is_taped else STOPPED


@opaque
@intrinsic
class _MappedRule:
    """On the outer tape, a gradient in Python that is written for one slice."""

    def __init__(self, level: Level, rule: Any, mask: list[bool]) -> None:
        self.level, self.rule, self.mask = level, rule, mask
        self.who = getattr(rule, "who", "vmap")

    def __call__(self, seeds: list[Any]) -> list[Any]:
        with self.level as level:
            grads = self.rule([seed and level.batch(seed) for seed in seeds])
            wholes = [grad and level.unbatch(grad) for grad in grads]
        pairs = zip(wholes, self.mask, strict=True)
        return [x and (x if m else _applied(_reduce_slices, x, ("op", "add"))) for x, m in pairs]

    def tangents(self, given: list[Any]) -> Any:
        if not hasattr(self.rule, "tangents"):
            return NotImplemented
        with self.level as level:
            pairs = zip(given, self.mask, strict=True)
            found = self.rule.tangents([x and (level.batch(x) if m else x) for x, m in pairs])
            return found if found is NotImplemented else [x and level.unbatch(x) for x in found]


@intrinsic
def draw(kind: type[TensorT], generator: Generator, count: int) -> tuple[Any, Any]:
    """`generator.take(count)`, as the enclosing levels allow. The offset may be batched."""
    if not TRANSFORMS:
        return generator.take(count)

    def take(levels: Sequence[Level], count: int) -> tuple[Any, Any]:
        if not levels:
            return generator.take(count)
        return levels[-1].draw(kind, count, lambda total: take(levels[:-1], total))

    return take(CONTEXT.maps, count)


@intrinsic
def is_transforming() -> bool:
    """Whether this thread is inside `vmap` or forward mode."""
    return bool(TRANSFORMS and (CONTEXT.maps or CONTEXT.duals))


@intrinsic
def is_mapping() -> bool:
    return bool(TRANSFORMS and CONTEXT.maps)


def batched_like(value: Value, models: Sequence[Any]) -> Value:
    """`value`, repeated for each level that batches any of `models` but not itself."""
    own = levels_of(value)
    others = [x for x in models if any(level not in own for level in levels_of(x))]
    if not others:
        return value
    call = call_for(_first, tuple([x.type for x in (value, *others)]), ())
    result: Value = record(call, [value, *others], PLACEMENT.device, value.site)[0]
    return result


@intrinsic
def map_like(fresh: TensorT, model: TensorBase) -> TensorT:
    """Give a new constant room for each slice of `model`, so that they can be written to it."""
    if TRANSFORMS:
        source = (getattr(model, "_parts", None) or (model,))[0]._storage.value
        for part in getattr(fresh, "_parts", None) or (fresh,):
            part._storage.value = batched_like(part._storage.value, [source])
    return fresh


@intrinsic
def read_slices(value: Value) -> NDArray[Any]:
    """The elements of all slices, with a first axis for each level that batches `value`."""
    if not all(level.is_open for level in levels_of(value)):
        raise escaped()
    with LOCK:
        compute([whole := unbatched(value)])
        return to_numpy(whole)


@intrinsic
def reduce_slices(op: str, x: TensorT) -> TensorT:
    """For a count or a check that Python needs: reduced by `op` over any slices that it has."""
    while TRANSFORMS and type(value := x._storage.value) is Batched:
        x = apply(type(x), _reduce_slices, [x._of(value.whole, STOPPED)], (("op", op),))
    return x


def map_stacked(function: Callable[[list[Value]], list[Value]], values: list[Value]) -> list[Value]:
    """For a function of stacks of matrices, which broadcasts: one call serves all slices."""
    if (level := innermost(values)) is None:
        return function(values)
    rank = max(len(value.type.shape) for value in values)

    def stacked(value: Any) -> Value:
        shape = level.size, *[1] * (rank - len(value.type.shape)), *value.type.shape
        return _applied(reshape, (value.whole, STOPPED), ("shape", shape))[0]

    results = map_stacked(function, [stacked(x) if level.batches(x) else x for x in values])
    return [level.batch((result, STOPPED))[0] for result in results]


def map_each(function: Callable[[list[Value]], list[Value]], values: list[Value]) -> list[Value]:
    """For a function that computes at once on the host: it is called for each slice."""
    levels = sorted({x for value in values for x in levels_of(value)}, key=lambda x: x.depth)
    if not levels:
        return function(values)
    sizes = tuple([level.size for level in levels])
    if 0 in sizes:
        raise UnmappableError("vmap cannot map an op that runs on the host over no slices.")
    compute([*map(unbatched, values)])
    slices = []
    for value in values:
        spread = [level.size if level in levels_of(value) else 1 for level in levels]
        array = read_slices(value).reshape((*spread, *value.type.shape))
        slices.append(np.broadcast_to(array, sizes + value.type.shape))
    device, pairs = PLACEMENT.device, list(zip(slices, values, strict=True))
    rows = [
        function([from_numpy(x[(*at, ...)], value.type.dtype, device) for x, value in pairs])
        for at in np.ndindex(sizes)
    ]
    results = []
    for column in zip(*rows, strict=True):
        array = np.stack([*map(to_numpy, column)]).reshape(sizes + column[0].type.shape)
        result = from_numpy(array, column[0].type.dtype, device)
        for level in levels:
            result, _ = level.batch((result, STOPPED))
        results.append(result)
    return results


@intrinsic
def level_among(tensors: Sequence[Any]) -> Level | None:
    """The innermost level that batches any of those of `tensors` that are tensors."""
    if not TRANSFORMS:
        return None
    given = [x for x in tensors if isinstance(x, TensorBase)]
    parts = [part for x in given for part in getattr(x, "_parts", None) or (x,)]
    found: Level | None = innermost([part._storage.value for part in parts])
    return found
