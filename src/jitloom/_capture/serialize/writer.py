"""Save a function: capture it, and write its program and weights as a document."""

from __future__ import annotations

import builtins
import dataclasses
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from types import MethodType
from typing import Any

from jitloom._capture.front_end import FrontEnd
from jitloom._capture.function import ConversionError, StaticFunction, unconverted
from jitloom._capture.program import instructions as ir
from jitloom._capture.program.guards import Source
from jitloom._capture.program.instructions import Array, Block, Edge
from jitloom._capture.program.numbers import BindingTime, Number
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
from jitloom._capture.serialize.examples import Signature, captured
from jitloom._capture.serialize.file_format import Arrays, File, encode_scalar
from jitloom._capture.serialize.graphs import Json
from jitloom._capture.serialize.loaded import LoadedModule
from jitloom._capture.serialize.sampling import sample_sizes
from jitloom._capture.serialize.stages import StageWriter
from jitloom._capture.spec import InputSpec, normalised, parameter_names
from jitloom._capture.tracer.values import FirstUse
from jitloom._engine.backends.base import LOCK
from jitloom._engine.ir.capture import GraphBreak
from jitloom._engine.layers.trees import tree_leaves
from jitloom._engine.runtime.value import Value, to_numpy
from jitloom._engine.tensor.base import TensorBase
from jitloom._engine.tensor.generator import GENERATOR


def save(target: Any, file: File, input_spec: Any, default: FrontEnd) -> None:
    """`default` is the front end of a function that shows none."""
    file_format.write_file(file, *serialized(target, input_spec, default))


def serialized(
    target: Any, input_spec: Any, default: FrontEnd, *, verb: str = "save"
) -> tuple[dict[str, Json], Arrays]:
    """The document and its arrays. `input_spec` may be a `Signature`.

    With the `verb` "export", declared gradients are left out.
    """
    front_end = _front_end_of(target, input_spec) or default
    function, module, own_spec = _unwrapped(target, front_end, verb)
    name = getattr(function, "__qualname__", type(function).__name__)
    input_spec = own_spec if input_spec is None else input_spec
    if input_spec is None and isinstance(function, LoadedModule):
        return function._program.document, function._arrays()
    if input_spec is None:
        raise TypeError(f"{verb} needs an input_spec, since {name} has none of its own.")
    signature = _signature(verb, input_spec)
    signed = getattr(function, front_end.forward) if function is module else function
    if verb == "export":
        signature = dataclasses.replace(signature, only_results=True)
    try:
        with LOCK:
            program, signature = captured(function, signature, front_end)
            writer = _Writer(program, front_end, module, has_gradients=verb == "save")
            return writer.document(signature, parameter_names(signed)), writer.weights.arrays
    except GraphBreak as error:
        where, done = f", at {error.where}" if error.where else "", f"{verb.rstrip('e')}ed"
        message = f"{name} cannot be {done}, because {error}{where}."
        hint = (
            "If only its first call does so, call it once." if isinstance(error, FirstUse) else ""
        )
        raise ConversionError(message, hint=hint) from error.__cause__


def _signature(verb: str, input_spec: Any) -> Signature:
    if isinstance(input_spec, Signature):
        return input_spec
    if isinstance(input_spec, dict):
        specs = normalised(verb, list(input_spec.values()))
        return Signature([], dict(zip(input_spec, specs, strict=True)))
    return Signature(normalised(verb, input_spec))


def _front_end_of(target: Any, input_spec: Any) -> FrontEnd | None:
    inner = target.__func__ if isinstance(target, MethodType) else target
    if isinstance(inner, StaticFunction):
        return inner._front_end
    witnesses = [target, getattr(target, "__self__", None), *tree_leaves(input_spec)]
    return next(filter(None, map(FrontEnd.of, witnesses)), None)


def _unwrapped(target: Any, front_end: FrontEnd, verb: str) -> tuple[Any, Any, Any]:
    """The plain function, the module that names its weights, and the specs that it was given."""
    if not callable(target) or isinstance(target, type):
        raise TypeError(f"{verb} takes a function or a module, but got {target!r}.")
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


_ARGUMENTS = "args", "keywords"
_VAGUE_ERRORS = "RuntimeError", "Exception", "BaseException", "object"


def _plain(value: Any) -> Json:
    if value is not None and not isinstance(value, bool | int | float | str):
        raise GraphBreak(f"it takes or gives a {type(value).__name__}, which a file cannot hold")
    return encode_scalar(value)


class _Writer:
    def __init__(
        self, program: Program, front_end: FrontEnd, module: Any, *, has_gradients: bool
    ) -> None:
        self.program = program
        self._stages = StageWriter(has_gradients=has_gradients)
        self.block, _ = partition(program.block, program.live_out())
        self.weights = _Weights(front_end, module)
        self._uses = Counter(map(id, all_parts([program.result])))
        self._has_rows = front_end.has_rows
        self._named_extents: dict[str | None, Any] = {}
        self._shared: dict[int, int] = {}
        self._numbers: dict[Array | Number, int] = {}
        self._inputs = {source.path: edge for source, edge in program.arrays.items()}
        self._samples: dict[Segment, list[tuple[int, ...]]] = {}

    def document(self, signature: Signature, names: list[str]) -> dict[str, Json]:
        program = self.program
        arguments = [
            {"name": names[n] if n < len(names) else f"argument {n}"}
            | self._argument(spec, ("args", n))
            for n, spec in enumerate(signature.args)
        ]
        arguments += [
            {"name": name} | self._argument(spec, ("keywords", name))
            for name, spec in signature.keywords.items()
        ]
        given = {n: signature.examples.get(name or "") for name, n in self._named_extents.items()}
        extents = [n for source, n in program.numbers.items() if source.axis is not None]
        self._samples = sample_sizes(self.block, {n: given.get(n) or int(n.hint) for n in extents})
        document = {
            "arguments": arguments,
            "block": [*self._bounds(signature.bounds), *self._block(self.block)],
            "functions": self._stages.functions,
            "result": self._recipe(program.result),
            "effects": [self._effect(each) for each in program.effects if type(each) is Rebind],
            "elements": [
                self._variable(program.arrays[each.tensor].array)
                for each in program.effects
                if type(each) is Rebind and each.rebinder is not None and self._has_rows
            ],
            "random": self._stream(signature.only_results),
            "training": sorted(program.modes),
            "distinct": program.compares_arrays,
        }
        return document | {"weights": list(self._weights()), "variables": len(self._numbers)}

    def _bounds(self, bounds: Mapping[str, tuple[int | None, int | None]]) -> Iterator[Json]:
        for name, (low, high) in bounds.items():
            for function, word, limit in (("ge", "least", low), ("le", "most", high)):
                if limit is not None and name in self._named_extents:
                    test = Number(-1, True, BindingTime.BRANCHED)
                    compare = ir.HostOp(test, function, (self._named_extents[name], limit))
                    error = ValueError(f"It was saved for a {name} of at {word} {limit}.")
                    yield from self._block([compare, ir.Assume(test, True, "", error)])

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
        self._named_extents |= {k: n for k, n in zip(spec.names, extents, strict=False) if k}
        return {
            **({"name": spec.name} if spec.name else {}),
            "shape": spec.named_shape,
            "dtype": spec.dtype,
            "to": edge and self._variable(edge.array),
            "extents": [self._variable(n) if isinstance(n, Number) else None for n in extents],
        }

    def _weights(self) -> Iterator[Json]:
        """Those that have been given a variable, so this comes last."""
        for source, (array, _) in self.program.arrays.items():
            if source.path[0] not in _ARGUMENTS and array in self._numbers:
                found = self.weights.add(self.program.examples[source], source.description)
                yield found | {"to": self._numbers[array]}
        for variable, number in self._numbers.items():
            if type(variable) is Array and variable.constant is not None:
                yield self.weights.add_constant(variable.constant) | {"to": number}

    def _stream(self, drops_writes: bool) -> Json:
        """Random numbers are the one thing from outside, other than arrays, that it may use."""
        stream, end = (id(GENERATOR), "__dict__"), None
        for write in self.program.effects:
            if not isinstance(write, Write):
                continue
            if not write.was_read and (drops_writes or type(write.value) is Constant):
                continue  # no result depends on it, in this call or a later one
            if write.owner.path != stream or write.key.value != "offset":
                what = write.owner.description or "a global"
                raise FirstUse(f"it writes to {what}, which would not be saved")
            end = write.value
        if end is None:
            return None
        numbers = {source.path: number for source, number in self.program.numbers.items()}
        return self._variables([numbers[*stream, "key"], numbers[*stream, "offset"], end])

    def _effect(self, rebind: Rebind) -> Json:
        target = self.program.arrays[rebind.tensor].array
        keeps_grad_fn = rebind.tensor.path[0] in _ARGUMENTS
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
                    **self._stages.stage(each, samples),
                }
            case ir.HostOp(target, function, operands):
                call = {"function": function, "args": list(map(self._operand, operands))}
                return {"op": "calculate", **call, "to": variable(target)}
            case ir.Item():
                return {"op": "read", "from": variable(each.array), "to": variable(each.target)}
            case ir.Assume():
                test = {"op": "require", "test": variable(each.condition), "is": each.expected}
                return test | _error(each)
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


def _error(assumption: ir.Assume) -> dict[str, str]:
    if (error := assumption.error) is None:
        reason = re.sub(r" at .*/", " at ", assumption.reason)
        return {
            "error": "ValueError",
            "message": f"It was not saved for these arguments: {reason}.",
        }
    bases = type(error).__mro__
    names = [base.__name__ for base in bases if getattr(builtins, base.__name__, None) is base]
    # Our own errors are also the built-in that callers catch, which may come after RuntimeError.
    specific = [name for name in names if name not in _VAGUE_ERRORS]
    return {"error": (specific or names)[0], "message": str(error)}


_TABLES = "_items", "_modules", "_parameters", "_buffers"
"""Where modules keep their members."""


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
        parts = [
            each.lstrip("_") or "p" for each in re.findall(r"\w+", wanted) if each not in _TABLES
        ]
        name = ".".join(f"{each}_" if hasattr(self._module_class, each) else each for each in parts)
        while any(_collide(name, other) for other in self.arrays):
            name = f"more_{name}" if "more" in self.arrays else f"more.{name}"
        return name


def _collide(a: str, b: str) -> bool:
    """An attribute cannot be both an array and a module."""
    return f"{a}.".startswith(f"{b}.") or b.startswith(f"{a}.")
