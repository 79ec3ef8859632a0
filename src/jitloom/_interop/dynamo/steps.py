"""The steps that run a graph: segments, which are plans, and the nodes that stay in PyTorch.

A segment's plan is a pure function that gives new tensors. What it writes to an input is copied
there afterwards, and PyTorch makes the views that leave it, so aliases are what they always were.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import islice, zip_longest
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.autograd import forward_ad
from torch.fx import Node
from torch.fx.node import map_arg

from jitloom._engine.backends.base import LOCK, CheckFailure
from jitloom._engine.backends.settings import SETTINGS
from jitloom._engine.bounded import BoundedCache
from jitloom._engine.ir.node import Shape
from jitloom._engine.ir.sizes import SizeCache
from jitloom._engine.tensor.context import PLACEMENT
from jitloom._engine.tensor.layout import dense, is_compact
from jitloom._interop.dynamo import nodes
from jitloom._interop.dynamo.nodes import example
from jitloom._interop.dynamo.recording import MAX_EXACT_VALUES, Modes, Recorder, Unrecordable
from jitloom._interop.dynamo.symbols import another_size
from jitloom._interop.dynamo.tensors import TensorType, with_strides
from jitloom._interop.dynamo.variant import Output, Recording, Tensors, Variant

MAX_SIGNATURES = 512
MAX_STRUCTURES = 128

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


class _Recorded(NamedTuple):
    recorder: Recorder
    recording: Recording | None
    writes: list[tuple[int, bool]]
    numbers: Values

    def at(self, vector: list[Any]) -> _Compiled:
        bound = self.recorder.binding(vector)
        numbers = {node: nodes.plain_result(x, bound) for node, x in self.numbers.items()}
        variant = Variant(self.recording, vector, bound) if self.recording else None
        return _Compiled(variant, self.writes, numbers)


class Segment:
    """Consecutive nodes that jitloom has ops for. They are recorded on symbols for the sizes that
    Dynamo lets vary, and that recording is bound to each signature."""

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
        varying = enumerate(map(nodes.varying_axes, self._tensors))
        self._varying = {n: axes for n, axes in varying if axes is not None}
        self._static = [n for n in range(len(self._tensors)) if n not in self._varying]
        self._contexts: BoundedCache[Any, object] = BoundedCache(MAX_STRUCTURES)
        """Each stands in signatures for the modes and the types of all tensors that are static."""
        self._recorded: SizeCache[_Recorded | list[Step]] = SizeCache(MAX_STRUCTURES)
        self.latest: Variant | None = None

    def run(self, values: Values) -> list[Step] | None:
        """Or else gives the steps to run in its place."""
        tensors = [values[x] for x in self._tensors]
        if not _PLAIN.issuperset(map(type, tensors)) or _is_transforming():
            return self._in_pytorch("a tensor is of a subclass, or is being transformed")
        modes, numbers = Modes.current(), [values[x] for x in self._numbers]
        static, varying = ([tensors[n] for n in each] for each in (self._static, self._varying))
        fixed = modes, PLACEMENT.device, SETTINGS.plan_key, *_types(static)
        context = self._contexts.get(fixed) or self._contexts.put(fixed, object())
        signature = context, repr(numbers), *_types(varying)
        if (found := self._by_signature.get(signature)) is None:
            with LOCK:
                found = self._compile(context, tensors, numbers, modes)
            self._by_signature.put(signature, found)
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

    def _compile(
        self, context: object, tensors: Tensors, numbers: list[Any], modes: Modes
    ) -> _Compiled | list[Step]:
        """The structure is the signature without the sizes that vary, which form a vector."""
        structure, vector, orders = list[Any](), list[int](), dict[int, Shape | None]()
        changed = list[int]()  # other sizes, so that the first recording has symbols already
        for n, axes in self._varying.items():
            (shape, *kind), strides = _TYPE(tensors[n]), tensors[n].stride()
            orders[n] = order = _compact_order(shape, strides)
            structure += order, *kind
            vector += (sizes := shape if order is not None else (*shape, *strides))
            pairs = zip_longest(sizes, axes, fillvalue=True)
            changed += [another_size(size) if varies else size for size, varies in pairs]
        vector += (ints := [x for x in numbers if type(x) is int])
        changed += map(another_size, ints)
        floats = [n for n, x in enumerate(numbers) if _keeps_changing(self._numbers[n], x)]
        others = [type(x) if type(x) is int or n in floats else x for n, x in enumerate(numbers)]

        def record(sizes: list[int]) -> _Recorded | list[Step]:
            return self._record_or_split(sizes, orders, floats, tensors, numbers, modes)

        key = context, repr(others), *structure
        found, sizes = self._recorded.lookup(key, vector, record, lambda x: x, lambda: [changed])
        return found if isinstance(found, list) else found.at([*sizes, *reversed(numbers)])

    def _record_or_split(
        self,
        vector: list[int],
        orders: Mapping[int, Shape | None],
        floats: list[int],
        tensors: Tensors,
        numbers: list[Any],
        modes: Modes,
    ) -> _Recorded | list[Step]:
        recorder, types = Recorder(), [*map(TensorType.of, tensors)]
        sizes = map(recorder.number, vector)
        try:
            with recorder.recording(modes):
                for n, order in orders.items():
                    shape = tuple(islice(sizes, rank := tensors[n].ndim))
                    strides = islice(sizes, rank) if order is None else dense(shape, True, order)[1]
                    types[n] = TensorType(shape, tuple(strides), tensors[n].dtype)
                own = [next(sizes) if type(x) is int else x for x in numbers]
                for n in floats:
                    own[n] = recorder.float_input(n, numbers[n])
                tracked = [x.requires_grad and modes.grad_enabled for x in tensors]
                return self._record(recorder, zip(types, tracked, strict=True), own, modes)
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
        self,
        recorder: Recorder,
        tensors: Iterable[tuple[TensorType, bool]],
        numbers: list[Any],
        modes: Modes,
    ) -> _Recorded:
        values, inputs, before = dict(zip(self._numbers, numbers, strict=True)), [], []
        for node, (type, requires_grad) in zip(self._tensors, tensors, strict=True):
            memory, values[node] = recorder.placeholder(type)
            values[node].requires_grad = requires_grad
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
        results = {x: values[x] for x in self._results_without_tensors}
        recording = Recording(recorder, modes, inputs, outputs) if outputs else None
        return _Recorded(recorder, recording, writes, results)

    def _in_pytorch(self, reason: str) -> list[Step]:
        if reason not in self._fallbacks:
            self._fallbacks[reason] = [InPyTorch(x, reason, self._positions) for x in self.nodes]
        return self._fallbacks[reason]


def _keeps_changing(node: Node, value: Any) -> bool:
    """For a float. Dynamo lets constants such as a dropout's rate vary too, and ops need those."""
    seen = node.meta.setdefault("jitloom_floats", set())
    if type(value) is float and len(seen) <= MAX_EXACT_VALUES:
        seen.add(value)
    return type(value) is float and len(seen) > MAX_EXACT_VALUES


def _types(tensors: Tensors) -> tuple[Any, ...]:
    return *map(_TYPE, tensors), *map(torch.Tensor.stride, tensors)


@lru_cache(maxsize=256)
def _compact_order(shape: Shape, strides: Shape) -> Shape | None:
    type = TensorType(tuple(shape), strides, torch.bool)
    return type.order if is_compact(type.shape, strides) else None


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
