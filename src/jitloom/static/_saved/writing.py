"""Capture a function for every size that its specs allow, and write it down."""

from __future__ import annotations

import builtins
import dataclasses
import os
import re
from collections.abc import Iterator
from types import MethodType
from typing import Any

from jitloom._engine.handles.generator import GENERATOR
from jitloom._engine.handles.handle import Handle, apply, compute
from jitloom._engine.handles.mode import GRAD
from jitloom._engine.ir.capture import Uncapturable
from jitloom._engine.ir.dtypes import dtype_named
from jitloom._engine.maths import creation
from jitloom._engine.runtime.flush import LOCK
from jitloom._engine.runtime.transfer import to_numpy
from jitloom.static._capturing import capture
from jitloom.static._errors import ConversionError
from jitloom.static._front_end import FrontEnd
from jitloom.static._function import StaticFunction
from jitloom.static._modules import unconverted
from jitloom.static._program.guards import Source
from jitloom.static._program.instructions import (
    Array,
    Assume,
    Block,
    Calculate,
    Edge,
    If,
    Loop,
    Moves,
    Read,
)
from jitloom.static._program.numbers import Nature, Number
from jitloom.static._program.program import Program
from jitloom.static._program.results import (
    Choice,
    Constant,
    NewHandle,
    NewObject,
    Rebind,
    Recipe,
    Rows,
)
from jitloom.static._replay.stages import Stage, staged
from jitloom.static._saved import container
from jitloom.static._saved.lowering import Json, scalar, variants
from jitloom.static._saved.sampling import sizes_met
from jitloom.static._spec import InputSpec, matched, normalised, parameter_names
from jitloom.static._tracing.policy import Experience, Policy

EXAMPLE_SIZES = 224, 64, 32, 12, 4, 2
"""Tried in turn for the extents that may vary, until the function's ops accept one. The largest
comes first, since an extent that shrinks to 1 on the way would be taken to be always 1."""


def save(target: Any, path: str | os.PathLike[str], input_spec: Any, front_end: FrontEnd) -> None:
    function, module, own_spec = _unwrapped(target, front_end)
    name = getattr(function, "__qualname__", type(function).__name__)
    if (input_spec := own_spec if input_spec is None else input_spec) is None:
        raise TypeError(f"save needs an input_spec, since {name} has none of its own.")
    specs = normalised("save", input_spec)
    signed = getattr(function, front_end.forward) if function is module else function
    enabled, GRAD.enabled = GRAD.enabled, True
    try:
        with LOCK:
            program = _captured(name, function, specs, front_end)
            writer = _Writer(program, front_end, module)
            document = writer.document(specs, parameter_names(signed))
    except Uncapturable as error:
        where = f", at {error.where}" if error.where else ""
        raise ConversionError(f"{name} cannot be saved, because {error}{where}.") from None
    finally:
        GRAD.enabled = enabled
    container.write(path, document, writer.arrays)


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
    if isinstance(spec, InputSpec):
        shape = tuple([size if extent is None else extent for extent in spec.shape])
        attributes = ("shape", shape), ("dtype", dtype_named(spec.dtype))
        return apply(front_end.handle, creation.full, (0,), attributes)
    if isinstance(spec, dict):
        return {key: _example(each, size, front_end) for key, each in spec.items()}
    if isinstance(spec, list | tuple):
        items = [_example(each, size, front_end) for each in spec]
        return getattr(spec, "_make", type(spec))(items)
    return spec


def _captured(name: str, function: Any, specs: list[Any], front_end: FrontEnd) -> Program:
    first = None
    for size in EXAMPLE_SIZES:
        args = tuple(_example(specs, size, front_end))
        declared = {id(x): spec.dynamic_axes for spec, x in matched(name, "args", specs, args)}
        for peels in (False, True):
            policy = Policy(Nature.BRANCHED, declared, peels=peels, is_for_saving=True)
            outcome = capture(function, args, {}, front_end, Experience(), policy)
            if outcome.program is not None:
                return outcome.program
            first = first or outcome
        if not any(declared.values()):
            break
    assert first is not None
    error = Uncapturable(first.reason)
    error.where = first.where
    raise error


def _plain(value: Any) -> Json:
    if value is not None and not isinstance(value, bool | int | float | str):
        raise Uncapturable(f"it takes or gives a {type(value).__name__}, which a file cannot hold")
    return scalar(value)


class _Writer:
    def __init__(self, program: Program, front_end: FrontEnd, module: Any) -> None:
        self.program, self.front_end = program, front_end
        self.block, _ = staged(program.block, program.needed())
        self.arrays: container.Arrays = {}
        weights = front_end.weights(module) if module is not None else {}
        self._weights = {id(x): (name, trains) for name, (x, trains) in weights.items()}
        self._numbers: dict[Any, int] = {}
        self._constants: list[Json] = []
        self._inputs = {source.path: edge for source, edge in program.arrays.items()}
        extents = [n for source, n in program.numbers.items() if type(source.path[-1]) is tuple]
        self._samples = sizes_met(self.block, extents)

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
            "random": self._stream(),
        }
        weights = list(self._held())
        return document | {"weights": weights + self._constants, "variables": len(self._numbers)}

    def _variable(self, variable: Array | Number) -> int:
        if variable not in self._numbers:
            self._numbers[variable] = len(self._numbers)
            if type(variable) is Array and variable.constant is not None:
                name = f"jitloom:constant:{len(self._constants)}"
                self.arrays[name] = to_numpy(variable.constant)
                self._constants.append(
                    {"name": name, "kind": "constant", "to": self._numbers[variable]}
                )
        return self._numbers[variable]

    def _operand(self, operand: Any) -> Json:
        if type(operand) is Edge:
            stops = not operand.flows and operand.array.type.dtype.is_float
            return {"stopped" if stops else "variable": self._variable(operand.array)}
        if type(operand) in (Array, Number):
            return {"variable": self._variable(operand)}
        return {"value": _plain(operand)}

    def _argument(self, spec: Any, path: tuple[Any, ...]) -> Json:
        if isinstance(spec, dict):
            return {"dict": [[_plain(k), self._argument(v, (*path, k))] for k, v in spec.items()]}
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

    def _held(self) -> Iterator[Json]:
        for source, edge in self.program.arrays.items():
            if source.path[0] == "args" or edge.array not in self._numbers:
                continue
            handle: Handle = self.program.examples[source]
            name, trains = self._weights.get(id(handle), (source.description, None))
            if trains is None:
                trains = not handle._record.stopped
            name = self._free_name(name)
            compute([handle._stored])
            self.arrays[name] = handle._read()
            kind = "parameter" if trains else "buffer"
            yield {"name": name, "kind": kind, "to": self._numbers[edge.array]}

    def _free_name(self, wanted: str) -> str:
        """Dotted, so that each part can be an attribute of a module."""
        parts = [each.lstrip("_") for each in re.findall(r"\w+", wanted) if each != "_items"]
        name = ".".join(f"{p}_" if hasattr(self.front_end.module, p) else p or "p" for p in parts)
        while any(f"{a}.".startswith(f"{name}.") or name.startswith(f"{a}.") for a in self.arrays):
            name = f"more.{name}" if "more" not in self.arrays else f"more_{name}"
        return name

    def _stream(self) -> Json:
        """Random numbers are the one thing from outside, other than arrays, that it may use."""
        own = {source.path: n for source, n in self.program.numbers.items()}
        key, offset = (own.get((id(GENERATOR), "__dict__", each)) for each in ("key", "offset"))
        end = None
        for effect in self.program.effects:
            if not isinstance(effect, Rebind):
                if effect.owner.path != (id(GENERATOR), "__dict__"):
                    what = effect.owner.description or "a global"
                    raise Uncapturable(f"it writes to {what}, which would not be saved")
                end = effect.value
        if key is None or offset is None or end is None:
            return None
        return [self._variable(each) for each in (key, offset, end)]

    def _effect(self, rebind: Rebind) -> Json:
        target = self.program.arrays[rebind.handle].array
        keeps_history = rebind.handle.path[0] == "args"
        return [self._variable(target), self._operand(rebind.edge), keeps_history]

    def _block(self, block: Block) -> Json:
        return [self._instruction(each) for each in block]

    def _instruction(self, each: Any) -> Json:
        variable = self._variable
        match each:
            case Stage():
                return {
                    "op": "stage",
                    "inputs": list(map(variable, each.inputs)),
                    "sizes": list(map(variable, each.sizes)),
                    "outputs": list(map(variable, each.outputs)),
                    "variants": variants(each, self._samples.get(each, []) if each.sizes else [()]),
                }
            case Calculate():
                operands = list(map(self._operand, each.operands))
                target = variable(each.target)
                return {
                    "op": "calculate",
                    "function": each.function,
                    "args": operands,
                    "to": target,
                }
            case Read():
                return {"op": "read", "from": variable(each.array), "to": variable(each.target)}
            case Assume():
                test = {"op": "require", "test": variable(each.condition), "is": each.expected}
                return test | _error(each.error)
            case Moves():
                return {
                    "op": "move",
                    "moves": [[variable(a), self._operand(b)] for a, b in each.moves],
                }
            case If():
                paths = {"then": self._block(each.then), "else": self._block(each.otherwise)}
                return {"op": "if", "test": variable(each.condition), **paths}
            case Loop():
                blocks = {"body": self._block(each.body), "carry": self._block(each.carry)}
                return {"op": "loop", "test": variable(each.again), **blocks}
        raise Uncapturable("it takes a gradient through a branch or a loop")

    def _recipe(self, recipe: Recipe) -> Json:
        if type(recipe) is Number:
            return self._operand(recipe)
        match recipe:
            case Source() if recipe in self.program.arrays:
                return self._operand(self.program.arrays[recipe].array)
            case Constant():
                return self._operand(recipe.value)
            case NewHandle():
                return {"array": self._operand(recipe.edge)}
            case Rows():
                return {
                    "numbers" if recipe.are_numbers else "rows": self._operand(recipe.stacked.edge)
                }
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
        raise Uncapturable(f"it returns {what}, which a file cannot hold")


def _error(error: BaseException | None) -> dict[str, str]:
    if error is None:
        return {"error": "ValueError", "message": "It was not saved for these sizes or numbers."}
    kinds = [k.__name__ for k in type(error).__mro__ if getattr(builtins, k.__name__, None) is k]
    kind = next((each for each in kinds if each not in ("RuntimeError", "Exception")), kinds[0])
    return {"error": kinds[0] if kind == "BaseException" else kind, "message": str(error)}
