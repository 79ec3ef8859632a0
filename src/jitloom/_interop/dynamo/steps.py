"""The steps that run a graph: segments, which are plans, and the nodes that stay in PyTorch.

A segment's plan is a pure function that gives new tensors. What it writes to an input is copied
there afterwards, and PyTorch makes the views that leave it, so aliases are what they always were.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from operator import attrgetter
from statistics import median
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.autograd import forward_ad
from torch.fx import Node
from torch.fx.node import map_arg

from jitloom._engine.backends.base import CheckFailure
from jitloom._engine.backends.settings import SETTINGS
from jitloom._engine.bounded import BoundedCache
from jitloom._engine.tensor.context import PLACEMENT
from jitloom._interop.dynamo import nodes
from jitloom._interop.dynamo.nodes import example
from jitloom._interop.dynamo.recording import Modes, Recorder, Unrecordable
from jitloom._interop.dynamo.tensors import TensorType, with_strides
from jitloom._interop.dynamo.variant import Output, Tensors, Variant

MAX_SIGNATURES = 512
LIGHT_BYTES = 1 << 16
"""PyTorch runs an op with a smaller result sooner than jitloom records it."""
FREE_SIGNATURES, REPEATS = 4, 3
"""A segment of such ops records its first signatures at once, and others when they repeat."""

Values: TypeAlias = dict[Node, Any]
Step: TypeAlias = "InPyTorch | Segment"

_PLAIN = {torch.Tensor, torch.nn.Parameter}
_TYPE = attrgetter("shape", "dtype", "requires_grad")


def evaluate(node: Node, values: Values) -> Any:
    """In PyTorch."""
    args, keywords = map_arg((node.args, node.kwargs), values.__getitem__)
    target: Any = node.target
    if node.op == "call_function":
        return target(*args, **keywords)
    if node.op == "call_method":
        return getattr(args[0], target)(*args[1:], **keywords)
    return attrgetter(target)(node.graph.owning_module)(*args, **keywords)


def _last_read(inputs: Sequence[Node], last: Node, positions: Mapping[Node, int]) -> list[Node]:
    end = positions[last]
    return [x for x in inputs if all(positions[user] <= end for user in x.users)]


class InPyTorch:
    def __init__(self, node: Node, reason: str, positions: Mapping[Node, int]) -> None:
        self.node, self.reason = node, reason
        self.is_op = nodes.handles_tensors(node)
        self._dead = _last_read([*node.all_input_nodes, node], node, positions)

    def run(self, values: Values) -> None:
        values[self.node] = evaluate(self.node, values)
        for node in self._dead:
            del values[node]


class _Compiled(NamedTuple):
    variant: Variant | None
    """None where there is nothing to compute."""
    writes: list[tuple[int, bool]]
    """The inputs that the last outputs go to, and whether each write counts in the version."""
    numbers: Values


class Segment:
    """Consecutive nodes that jitloom has ops for. They are recorded again for each signature."""

    def __init__(self, ops: Sequence[nodes.Op], positions: Mapping[Node, int]) -> None:
        self._ops, self._positions = ops, positions
        self.nodes = own = [op.node for op in ops]
        inside = set(own)
        inputs = [*{x: None for node in own for x in node.all_input_nodes if x not in inside}]
        self._tensors = [x for x in inputs if isinstance(example(x), torch.Tensor)]
        self._numbers = [x for x in inputs if not nodes.has_tensors(x)]
        self._dead = _last_read(inputs, own[-1], positions)
        aliases = {op.node for op in ops if op.is_alias}

        needed = {node for node in own if not inside.issuperset(node.users)}
        for node in reversed(own):
            if node in needed and node in aliases:
                same = _same_operand(node)
                needed.update(node.all_input_nodes if same is None else [same])
        kept = [node for node in own if node in needed]
        self._views = [(x, _same_operand(x)) for x in kept if x in aliases]
        new = [x for x in kept if x not in aliases]
        self._bases = [x for x in new if nodes.has_tensors(x)]
        self._results_without_tensors = [x for x in new if not nodes.has_tensors(x)]
        self._overwritten = [n for n, x in enumerate(self._tensors) if nodes.is_written(x)]
        self._by_signature: BoundedCache[Any, _Compiled | list[Step]] = BoundedCache(MAX_SIGNATURES)
        self._splits: dict[tuple[Node, str], list[Step]] = {}
        self._fallbacks: dict[str, list[Step]] = {}
        lengths = [op.result_bytes for op in ops if op.result_bytes and not op.is_alias]
        self._is_light = median(lengths or [0]) < LIGHT_BYTES
        self._sightings: BoundedCache[int, int] = BoundedCache(8 * MAX_SIGNATURES)
        self.latest: Variant | None = None

    def run(self, values: Values) -> list[Step] | None:
        """Or else gives the steps to run in its place."""
        tensors = [values[x] for x in self._tensors]
        if not _PLAIN.issuperset(map(type, tensors)) or _is_transforming():
            return self._in_pytorch("a tensor is of a subclass, or is being transformed")
        modes, numbers = Modes.current(), [values[x] for x in self._numbers]
        types = *map(_TYPE, tensors), *map(torch.Tensor.stride, tensors)
        signature = modes, PLACEMENT.device, SETTINGS.plan_key, repr(numbers), types
        if (found := self._by_signature.get(signature)) is None:
            # A checkpoint's second pass must save what its first one did, and so run alike.
            if not (modes.grad_enabled or self._repays_recording(hash(signature))):
                return self._in_pytorch("it is small, and these sizes have not repeated yet")
            found = self._by_signature.put(signature, self._compile(tensors, numbers, modes))
        if isinstance(found, list):
            return found
        if found.writes and _overlap(tensors, [n for n, _ in found.writes]):
            return self._in_pytorch("it writes to a tensor that shares memory with another")
        try:
            outputs = iter(self._compute(found, tensors, numbers))
        except CheckFailure:  # nothing has been written, and PyTorch has its own error for it
            return self._in_pytorch("an index or a value is out of range")
        for node in self._bases:
            values[node] = _filled(example(node), outputs)
        for (n, is_counted), new in zip(found.writes, outputs, strict=True):
            _write(tensors[n], new, is_counted)
        values.update(found.numbers)
        for node, same in self._views:
            values[node] = evaluate(node, values) if same is None else values[same]
        for node in self._dead:
            del values[node]
        return None

    def _repays_recording(self, signature: int) -> bool:
        """Not for each new length of a decoder's cache, nor to evict what is just as likely."""
        if not self._is_light or len(self._by_signature) < FREE_SIGNATURES:
            return True
        count = self._sightings.put(signature, self._sightings.get(signature, 0) + 1)
        return count >= REPEATS and len(self._by_signature) < MAX_SIGNATURES

    def _compute(self, found: _Compiled, tensors: Tensors, numbers: list[Any]) -> Tensors:
        self.latest = found.variant
        if found.variant is None:
            return ()
        if found.variant.gradient is None:
            return found.variant(tensors, list)
        written, inputs = [n for n, _ in found.writes], list(tensors)
        for n in {*written, *self._overwritten}:  # the backward pass may read the old elements
            inputs[n] = _copy(inputs[n])
        return found.variant(inputs, partial(self._pure_in_pytorch, numbers, written))

    def _pure_in_pytorch(self, numbers: list[Any], written: list[int], inputs: Tensors) -> Tensors:
        """What the variant computes."""
        tensors = [_copy(x) if n in written else x for n, x in enumerate(inputs)]
        values = dict(zip(self._tensors + self._numbers, tensors + numbers, strict=True))
        for node in self.nodes:
            values[node] = evaluate(node, values)
        results = [*[values[x] for x in self._bases], *[tensors[n] for n in written]]
        return list(nodes.tensors_in(results))

    def _compile(self, tensors: Tensors, numbers: list[Any], modes: Modes) -> Any:
        recorder = Recorder()
        try:
            with recorder.recording(modes):
                return self._record(recorder, tensors, numbers, modes)
        except Unrecordable as error:
            key = error.node, error.reason
        if key not in self._splits:
            n, positions = self.nodes.index(key[0]), self._positions
            before, after = (
                [Segment(x, positions)] if x else [] for x in (self._ops[:n], self._ops[n + 1 :])
            )
            self._splits[key] = [*before, InPyTorch(*key, positions), *after]
        return self._splits[key]

    def _record(
        self, recorder: Recorder, tensors: Tensors, numbers: list[Any], modes: Modes
    ) -> _Compiled:
        values, inputs, before = dict(zip(self._numbers, numbers, strict=True)), [], []
        for node, tensor in zip(self._tensors, tensors, strict=True):
            memory, values[node] = recorder.placeholder(type := TensorType.of(tensor))
            values[node].requires_grad = tensor.requires_grad and modes.grad_enabled
            before.append(values[node]._storage.value)
            inputs.append((type, memory, values[node]._grad_fn))
        recorder.run(self._ops, values)

        outputs: list[Output] = []
        for node in self._bases:
            outputs += recorder.outputs(values[node], example(node))
        writes = []
        for n, node in enumerate(self._tensors):
            if values[node]._storage.value is not before[n]:
                writes.append((n, values[node]._version > 0))
                outputs += recorder.outputs(values[node], example(node))
        results = {x: nodes.plain_result(values[x]) for x in self._results_without_tensors}
        return _Compiled(
            Variant(recorder, modes, inputs, outputs) if outputs else None, writes, results
        )

    def _in_pytorch(self, reason: str) -> list[Step]:
        if reason not in self._fallbacks:
            self._fallbacks[reason] = [InPyTorch(x, reason, self._positions) for x in self.nodes]
        return self._fallbacks[reason]


def _same_operand(node: Node) -> Node | None:
    """The operand that it returns, as an in-place op does."""
    return next((x for x in node.all_input_nodes if example(x) is example(node)), None)


def _is_transforming() -> bool:
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def _filled(like: Any, tensors: Any) -> Any:
    if isinstance(like, tuple | list):
        return type(like)([_filled(each, tensors) for each in like])
    return next(tensors) if isinstance(like, torch.Tensor) else like


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return with_strides(tensor.clone(), tensor.stride())


def _write(target: torch.Tensor, new: torch.Tensor, is_counted: bool) -> None:
    """Autograd does not see a write that is not counted, or is made through `detach()`."""
    seen = target if new.requires_grad and not target.requires_grad else target.detach()
    (seen if is_counted else target.data).copy_(new)


def _overlap(tensors: Tensors, written: list[int]) -> bool:
    """Whether the storage of a written tensor shares bytes with that of any other."""
    storages = map(torch.Tensor.untyped_storage, tensors)
    starts = [(x.data_ptr(), x.nbytes(), n in written) for n, x in enumerate(storages)]
    end = written_end = 0
    for start, nbytes, is_written in sorted(starts):
        if start < (end if is_written else written_end):
            return True
        end = max(end, start + nbytes)
        written_end = max(written_end, start + nbytes) if is_written else written_end
    return False
