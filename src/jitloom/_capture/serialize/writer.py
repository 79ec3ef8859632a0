"""Save a function: capture it, sample the sizes of its segments, and write the document."""

from __future__ import annotations

import builtins
import dataclasses
import os
import random
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice, product
from types import MethodType
from typing import Any

from jitloom._capture.capture import capture
from jitloom._capture.front_end import FrontEnd
from jitloom._capture.function import ConversionError, StaticFunction, unconverted
from jitloom._capture.program import instructions as ir
from jitloom._capture.program.guards import Source
from jitloom._capture.program.instructions import Array, Block, Edge
from jitloom._capture.program.numbers import FUNCTIONS, BindingTime, Number
from jitloom._capture.program.program import (
    Choice,
    Constant,
    NewList,
    NewObject,
    NewTensor,
    Program,
    Rebind,
    Recipe,
    Write,
    all_parts,
)
from jitloom._capture.replay.segments import Segment, partition
from jitloom._capture.serialize import file_format
from jitloom._capture.serialize.file_format import Arrays, encode_scalar
from jitloom._capture.serialize.graphs import Json, encode_variants
from jitloom._capture.spec import InputSpec, matched, normalised, parameter_names
from jitloom._capture.tracer.environment import Policy, ValueProfile
from jitloom._engine.backends.base import LOCK
from jitloom._engine.ir.capture import GraphBreak
from jitloom._engine.ir.dtypes import dtype_named
from jitloom._engine.layers.trees import tree_map
from jitloom._engine.ops import creation
from jitloom._engine.runtime.value import Value, to_numpy
from jitloom._engine.tensor.base import TensorBase, apply
from jitloom._engine.tensor.context import CONTEXT
from jitloom._engine.tensor.generator import GENERATOR

EXAMPLE_SIZES = 224, 64, 32, 12, 4, 2
"""Tried in turn for the extents that may vary, until the function's ops accept one. The largest
comes first, since an extent that shrinks to 1 on the way would be taken to be always 1."""


def save(target: Any, path: str | os.PathLike[str], input_spec: Any, front_end: FrontEnd) -> None:
    function, module, own_spec = _unwrapped(target, front_end)
    name = getattr(function, "__qualname__", type(function).__name__)
    input_spec = own_spec if input_spec is None else input_spec
    if input_spec is None:
        raise TypeError(f"save needs an input_spec, since {name} has none of its own.")
    specs = normalised("save", input_spec)
    signed = getattr(function, front_end.forward) if function is module else function
    enabled, CONTEXT.grad_enabled = CONTEXT.grad_enabled, True
    try:
        with LOCK:
            program = _captured(name, function, specs, front_end)
            writer = _Writer(program, front_end, module)
            document = writer.document(specs, parameter_names(signed))
    except GraphBreak as error:
        where = f", at {error.where}" if error.where else ""
        raise ConversionError(f"{name} cannot be saved, because {error}{where}.") from None
    finally:
        CONTEXT.grad_enabled = enabled
    file_format.write_file(path, document, writer.weights.arrays)


def _unwrapped(target: Any, front_end: FrontEnd) -> tuple[Any, Any, Any]:
    """The plain function, the module that names its weights, and the specs that it was given."""
    if not callable(target) or isinstance(target, type):
        raise TypeError(f"save takes a function or a module, but got {target!r}.")
    if isinstance(target, front_end.module):
        kind: Any = type(target)
        converted = [kind.__call__, getattr(kind, front_end.forward)]
        specs = [each.input_spec for each in converted if isinstance(each, StaticFunction)]
        module = unconverted(target)
        return module, module, next(filter(None, specs), None)
    inner = target.__func__ if isinstance(target, MethodType) else target
    spec = inner.input_spec if isinstance(inner, StaticFunction) else None
    function = target.__wrapped__ if isinstance(target, StaticFunction) else target
    owner = getattr(function, "__self__", None)
    return function, owner if isinstance(owner, front_end.module) else None, spec


def _example(spec: Any, size: int, front_end: FrontEnd) -> Any:
    if not isinstance(spec, InputSpec):
        return spec
    shape = tuple([size if extent is None else extent for extent in spec.shape])
    attributes = ("shape", shape), ("dtype", dtype_named(spec.dtype))
    return apply(front_end.tensor_class, creation.full, (0,), attributes)


def _captured(name: str, function: Any, specs: list[Any], front_end: FrontEnd) -> Program:
    refusals = []
    for size in EXAMPLE_SIZES:
        args = tuple(tree_map(partial(_example, size=size, front_end=front_end), specs))
        declared = {id(x): spec.dynamic_axes for spec, x in matched(name, "args", specs, args)}
        for peels in (False, True):
            policy = Policy(BindingTime.BRANCHED, declared, peels=peels, is_for_saving=True)
            outcome = capture(function, args, {}, front_end, ValueProfile(), policy)
            if outcome.program is not None:
                return outcome.program
            refusals.append(outcome)
        if not any(declared.values()):
            break
    error = GraphBreak(refusals[0].reason)
    error.where = refusals[0].where
    raise error


_VAGUE_ERRORS = "RuntimeError", "Exception", "BaseException", "object"


def _plain(value: Any) -> Json:
    if value is not None and not isinstance(value, bool | int | float | str):
        raise GraphBreak(f"it takes or gives a {type(value).__name__}, which a file cannot hold")
    return encode_scalar(value)


class _Writer:
    def __init__(self, program: Program, front_end: FrontEnd, module: Any) -> None:
        self.program = program
        self.block, _ = partition(program.block, program.live_out())
        self.weights = _Weights(front_end, module)
        self._uses = Counter(map(id, all_parts([program.result])))
        self._has_rows = front_end.has_rows
        self._shared: dict[int, int] = {}
        self._numbers: dict[Array | Number, int] = {}
        self._inputs = {source.path: edge for source, edge in program.arrays.items()}
        extents = [n for source, n in program.numbers.items() if source.axis is not None]
        self._samples = sample_sizes(self.block, extents)

    def document(self, specs: list[Any], names: list[str]) -> dict[str, Json]:
        program = self.program
        arguments = [
            {"name": names[n] if n < len(names) else f"argument {n}"}
            | self._argument(spec, ("args", n))
            for n, spec in enumerate(specs)
        ]
        document = {
            "arguments": arguments,
            "block": self._block(self.block),
            "result": self._recipe(program.result),
            "effects": [self._effect(each) for each in program.effects if type(each) is Rebind],
            "elements": [
                self._variable(program.arrays[each.tensor].array)
                for each in program.effects
                if type(each) is Rebind and each.rebinder is not None and self._has_rows
            ],
            "random": self._stream(),
            "training": sorted(program.modes),
            "distinct": program.compares_arrays,
        }
        return document | {"weights": list(self._weights()), "variables": len(self._numbers)}

    def _variable(self, variable: Array | Number) -> int:
        return self._numbers.setdefault(variable, len(self._numbers))

    def _variables(self, variables: Iterable[Array | Number]) -> list[int]:
        return list(map(self._variable, variables))

    def _operand(self, operand: Any) -> Json:
        if type(operand) is Edge:
            return {"stopped" if operand.is_detached else "variable": self._variable(operand.array)}
        if type(operand) in (Array, Number):
            return {"variable": self._variable(operand)}
        return {"value": _plain(operand)}

    def _argument(self, spec: Any, path: tuple[Any, ...]) -> Json:
        if isinstance(spec, dict):
            pairs = [
                [_plain(key), self._argument(each, (*path, key))] for key, each in spec.items()
            ]
            return {"dict": pairs, "seen": self.program.seen_keys.get(path)}
        if isinstance(spec, list | tuple):
            return {"list": [self._argument(each, (*path, n)) for n, each in enumerate(spec)]}
        if not isinstance(spec, InputSpec):
            return {"value": _plain(spec)}
        edge = self._inputs.pop(path, None)
        extents = edge.array.type.shape if edge else ()
        return {
            **({"name": spec.name} if spec.name else {}),
            "shape": spec.shape,
            "dtype": spec.dtype,
            "to": edge and self._variable(edge.array),
            "extents": [self._variable(n) if isinstance(n, Number) else None for n in extents],
        }

    def _weights(self) -> Iterator[Json]:
        """Those that have been given a variable, so this comes last."""
        for source, (array, _) in self.program.arrays.items():
            if source.path[0] != "args" and array in self._numbers:
                found = self.weights.add(self.program.examples[source], source.description)
                yield found | {"to": self._numbers[array]}
        for variable, number in self._numbers.items():
            if type(variable) is Array and variable.constant is not None:
                yield self.weights.add_constant(variable.constant) | {"to": number}

    def _stream(self) -> Json:
        """Random numbers are the one thing from outside, other than arrays, that it may use."""
        stream, end = (id(GENERATOR), "__dict__"), None
        for write in self.program.effects:
            if not isinstance(write, Write):
                continue
            if write.owner.path != stream or write.key.value != "offset":
                what = write.owner.description or "a global"
                raise GraphBreak(f"it writes to {what}, which would not be saved")
            end = write.value
        if end is None:
            return None
        numbers = {source.path: number for source, number in self.program.numbers.items()}
        return self._variables([numbers[*stream, "key"], numbers[*stream, "offset"], end])

    def _effect(self, rebind: Rebind) -> Json:
        target = self.program.arrays[rebind.tensor].array
        keeps_grad_fn = rebind.tensor.path[0] == "args"
        return [self._variable(target), self._operand(rebind.edge), keeps_grad_fn]

    def _block(self, block: Block) -> Json:
        return [self._instruction(each) for each in block]

    def _instruction(self, each: Any) -> Json:
        variable = self._variable
        match each:
            case Segment():
                samples = self._samples.get(each, []) if each.sizes else [()]
                return {
                    "op": "stage",
                    "inputs": self._variables(each.inputs),
                    "sizes": self._variables(each.sizes),
                    "outputs": self._variables(each.outputs),
                    "flows": _flows(each),
                    "variants": encode_variants(each, samples),
                }
            case ir.HostOp(target, function, operands):
                call = {"function": function, "args": list(map(self._operand, operands))}
                return {"op": "calculate", **call, "to": variable(target)}
            case ir.Item():
                return {"op": "read", "from": variable(each.array), "to": variable(each.target)}
            case ir.Assume():
                test = {"op": "require", "test": variable(each.condition), "is": each.expected}
                return test | _error(each.error)
            case ir.Moves():
                moves = [[variable(target), self._operand(origin)] for target, origin in each.moves]
                return {"op": "move", "moves": moves}
            case ir.If():
                paths = {"then": self._block(each.then), "else": self._block(each.otherwise)}
                return {"op": "if", "test": variable(each.condition), **paths}
            case ir.Loop():
                blocks = {"body": self._block(each.body), "carry": self._block(each.back_edge)}
                return {"op": "loop", "test": variable(each.condition), **blocks}
        raise GraphBreak("it takes a gradient through a branch or a loop")

    def _recipe(self, recipe: Recipe) -> Json:
        made = self._made(recipe)
        if type(recipe) in (Choice, NewTensor, NewObject, NewList) and self._uses[id(recipe)] > 1:
            return {"shared": [self._shared.setdefault(id(recipe), len(self._shared)), made]}
        return made

    def _made(self, recipe: Recipe) -> Json:
        if type(recipe) is Number:
            return self._operand(recipe)
        match recipe:
            case Source() if recipe in self.program.arrays:
                return self._operand(self.program.arrays[recipe].array)
            case Constant():
                return self._operand(recipe.value)
            case NewTensor(link=[base, *path]) if self._has_rows:
                indices = [x.value if type(x) is Constant else x.items for x in path]
                at = [[self._operand(getattr(x, "value", x)) for x in each] for each in indices]
                return {"row": [self._operand(recipe.edge), self._recipe(base), at]}
            case NewTensor():
                return {"array": self._operand(recipe.edge)}
            case NewList():
                kind = "numbers" if recipe.are_numbers else "rows"
                rows = {kind: self._operand(recipe.stacked.edge)}
                first = list(map(self._recipe, recipe.first))
                return {"starting": [first, rows]} if first else rows
            case Choice() if len(recipe.options) == 1:
                return self._recipe(*recipe.options.values())
            case Choice():
                options = [[code, self._recipe(each)] for code, each in recipe.options.items()]
                return {"choice": options, "by": self._variable(recipe.selector)}
            case NewObject() if dataclasses.is_dataclass(recipe.kind) and recipe.items is None:
                return {"dict": [[k, self._recipe(v)] for k, v in recipe.attributes.items()]}
            case NewObject(items=list() as items) if issubclass(recipe.kind, dict):
                keys = [_plain(getattr(each, "value", each)) for each in items[::2]]
                return {"dict": list(zip(keys, map(self._recipe, items[1::2]), strict=True))}
            case NewObject(items=list() as items) if issubclass(recipe.kind, list | tuple):
                kind = "list" if issubclass(recipe.kind, list) else "tuple"
                return {kind: list(map(self._recipe, items))}
        what = recipe.description if isinstance(recipe, Source) else f"a {recipe.kind.__name__}"
        raise GraphBreak(f"it returns {what}, which a file cannot hold")


def _flows(segment: Segment) -> list[list[int] | None]:
    """For each output, the inputs that it has its gradient from. None if it has one anyway."""
    flows: dict[Any, set[int | None]] = {each: {n} for n, each in enumerate(segment.arrays)}
    for op in segment.ops:
        edges = [each for each in op.operands if type(each) is Edge and each.requires_grad]
        behind = {n for each in edges for n in flows.get(each.array, ())} if edges else {None}
        pairs = zip(op.outputs, op.grad_fns, strict=False)
        flows |= {output: set(behind) for output, grad_fn in pairs if not grad_fn.stopped}
    found = [flows.get(each, set()) for each in segment.outputs]
    return [None if None in each else sorted(n or 0 for n in each) for each in found]


def _error(error: BaseException | None) -> dict[str, str]:
    if error is None:
        return {"error": "ValueError", "message": "It was not saved for these sizes or numbers."}
    bases = type(error).__mro__
    names = [base.__name__ for base in bases if getattr(builtins, base.__name__, None) is base]
    # Our own errors are also the built-in that callers catch, which may come after RuntimeError.
    specific = [name for name in names if name not in _VAGUE_ERRORS]
    return {"error": (specific or names)[0], "message": str(error)}


class _Weights:
    def __init__(self, front_end: FrontEnd, module: Any) -> None:
        self.arrays: Arrays = {}
        self._module_class = front_end.module
        named = {} if module is None else front_end.weights(module)
        self._of_module = {id(x): (name, is_trained) for name, (x, is_trained) in named.items()}
        self._constants = 0

    def add(self, tensor: TensorBase, description: str) -> dict[str, Any]:
        """Gives its entry. One that the module does not hold is named for how it was reached."""
        default = description, not tensor._grad_fn.stopped
        name, is_trained = self._of_module.get(id(tensor), default)
        name = self._free_name(name)
        self.arrays[name] = tensor._read()
        return {"name": name, "kind": "parameter" if is_trained else "buffer"}

    def add_constant(self, value: Value) -> dict[str, Any]:
        name = f"jitloom:constant:{self._constants}"
        self._constants += 1
        self.arrays[name] = to_numpy(value)
        return {"name": name, "kind": "constant"}

    def _free_name(self, wanted: str) -> str:
        """Dotted, so that each part can be an attribute of a module."""
        parts = [each.lstrip("_") or "p" for each in re.findall(r"\w+", wanted) if each != "_items"]
        name = ".".join(f"{each}_" if hasattr(self._module_class, each) else each for each in parts)
        while any(_collide(name, other) for other in self.arrays):
            name = f"more_{name}" if "more" in self.arrays else f"more.{name}"
        return name


def _collide(a: str, b: str) -> bool:
    """An attribute cannot be both an array and a module."""
    return f"{a}.".startswith(f"{b}.") or b.startswith(f"{a}.")


MAX_STARTS = 81
MAX_PATHS = 24
ITERATIONS = 5
_READ_INTS = 5, 2, 1, 0

Known = dict[Number, Any]
"""The numbers on one path. Those that depend on data are None or absent."""


def sample_sizes(block: Block, extents: Sequence[Number]) -> dict[Segment, list[tuple[int, ...]]]:
    """The sizes that each segment may meet, found by running only the host's instructions.

    The most general come first, so that their graphs cover most of the others.
    """
    rng = random.Random(0)
    hint = max([int(each.hint) for each in extents], default=0)
    starts = list(islice(product((hint, 2, 1), repeat=len(extents)), MAX_STARTS))
    for _ in range(MAX_STARTS if extents else 0):
        # Extents that must agree are common, so each start draws from only three sizes.
        sizes = [rng.choice([1, hint, 2 * hint, *rng.sample(range(2, hint + 9), 2)])]
        sizes += [rng.randint(2, 9), rng.randint(2, 2 * hint)]
        starts.append(tuple(rng.choices(sizes, k=len(extents))))
    met: dict[Segment, dict[tuple[int, ...], None]] = defaultdict(dict)
    for start in dict.fromkeys(starts):
        _Paths(met, rng).run(block, [dict(zip(extents, start, strict=True))])
    return {segment: sorted(found, key=_generality, reverse=True) for segment, found in met.items()}


def _generality(sizes: tuple[int, ...]) -> tuple[int, int]:
    return -sum(abs(size) < 8 for size in sizes), len({size for size in sizes if abs(size) > 1})


class _Paths:
    def __init__(self, met: dict[Segment, dict[tuple[int, ...], None]], rng: random.Random):
        self.met, self.rng = met, rng

    def run(self, block: Block, paths: list[Known]) -> list[Known]:
        for each in block:
            if not paths:
                break
            paths = self._after(each, paths)
            if len(paths) > MAX_PATHS:
                paths = self.rng.sample(paths, MAX_PATHS)
        return paths

    def _after(self, instruction: Any, paths: list[Known]) -> list[Known]:
        match instruction:
            case Segment():
                for known in paths:
                    sizes: Any = tuple(map(known.get, instruction.sizes))
                    if None not in sizes:
                        self.met[instruction][sizes] = None
            case ir.HostOp() | ir.Item():
                return [found for known in paths for found in _with_result(instruction, known)]
            case ir.Assume():
                return _where(paths, instruction.condition, instruction.expected)
            case ir.Moves():
                moves = [(a, b) for a, b in instruction.moves if type(a) is Number]
                for known in paths:
                    known.update([(a, _value(known, b)) for a, b in moves])
            case ir.If(condition=condition):
                taken = self.run(instruction.then, _where(paths, condition, True))
                return taken + self.run(instruction.otherwise, _where(paths, condition, False))
            case ir.Loop(condition=condition):
                ended: list[Known] = []
                for _ in range(ITERATIONS):
                    paths = self.run(instruction.body, paths)
                    ended += map(dict, paths)
                    paths = self.run(instruction.back_edge, _where(paths, condition, True))
                return ended
        return paths


def _value(known: Known, operand: Any) -> Any:
    return known.get(operand) if type(operand) is Number else operand


def _where(paths: list[Known], condition: Number, outcome: bool) -> list[Known]:
    fitting = [known for known in paths if known.get(condition) in (None, outcome)]
    return [known | {condition: outcome} for known in fitting]


def _with_result(instruction: ir.HostOp | ir.Item, known: Known) -> list[Known]:
    target = instruction.target
    known[target] = None
    if isinstance(instruction, ir.HostOp):
        given = [known.get(each) for each in instruction.operands if type(each) is Number]
        if None not in given or instruction.function == "choose":
            try:
                operands = [_value(known, each) for each in instruction.operands]
                known[target] = FUNCTIONS[instruction.function](*operands)
            except (ArithmeticError, LookupError, ValueError):
                return []
    if known[target] is None and type(target.hint) is int:
        return [known | {target: value} for value in _READ_INTS]
    return [known]
