"""A model as exporters see it: named inputs and outputs, weights, and a block of instructions."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from numpy.typing import NDArray

from jitloom._capture.function import ConversionError
from jitloom._capture.serialize.file_format import Arrays
from jitloom._capture.serialize.reader import SavedProgram
from jitloom._capture.spec import InputSpec
from jitloom._engine.errors import ShapeError

Operand = tuple[str, Any]
"""("variable", n), ("stopped", n), which is the same here, or ("value", a Python number)."""


class Input(NamedTuple):
    name: str
    spec: InputSpec
    variable: int | None
    """None if the model does not use it."""
    extents: tuple[int | None, ...]
    """The variable of each dynamic extent that is used. Extents that share one must be equal."""


class Output(NamedTuple):
    name: str
    operand: Operand
    """An array or a number."""


class Weight(NamedTuple):
    name: str
    variable: int
    array: NDArray[Any]


@dataclass(frozen=True)
class ExportedModel:
    """Variables are numbered, and hold arrays or numbers. Each instruction is one of:

    ("stage", _, _, _, _, _, Stage)               set its outputs from its inputs and sizes
    ("calculate", function, operands, target)     one of `numbers.FUNCTIONS`, as in Python
    ("read", source, target)                      the only element of an array, as a number
    ("require", test, expected, error, message)   fail unless `bool(test) == expected`
    ("move", ((target, operand), ...))            all at once; a source may be unset
    ("if", test, then, otherwise)
    ("loop", test, body, back_edge)               body; while test: back_edge, body
    """

    name: str
    inputs: list[Input]
    weights: list[Weight]
    random: tuple[int, ...]
    """If it draws numbers, the variables to set first: the stream's key, and its position."""
    block: tuple[Any, ...]
    outputs: list[Output]

    @property
    def names(self) -> set[str]:
        """Of the inputs and outputs, which are all distinct."""
        return {each.name for each in self.inputs} | {each.name for each in self.outputs}

    def with_axis_names(self, names: Mapping[str, Mapping[int, str]]) -> ExportedModel:
        """`names` are by input and axis, and each must be for a dynamic extent."""
        inputs = []
        for each in self.inputs:
            shape = list(each.spec.named_shape)
            for axis, name in names.get(each.name, {}).items():
                if isinstance(shape[axis], int):
                    raise ShapeError(f"Axis {axis} of {each.name} is fixed at {shape[axis]}.")
                shape[axis] = name
            inputs.append(each._replace(spec=InputSpec(shape, each.spec.dtype)))
        return replace(self, inputs=inputs)

    @classmethod
    def of(
        cls,
        name: str,
        program: SavedProgram,
        arrays: Arrays,
        input_names: Sequence[str],
        output_names: Sequence[str],
    ) -> ExportedModel:
        weights = [Weight(each.name, each.variable, arrays[each.name]) for each in program.weights]
        written = {target for target, _, _ in program.effects}
        if changed := [each.name for each in weights if each.variable in written]:
            raise ConversionError(
                f"{name} cannot be exported, because it changes {changed[0]} at each call.",
                hint="Call eval() first, or pass the state in and return it.",
            )
        inputs = [x for each, wanted in program.arguments for x in _inputs(each, wanted)]
        results = _Results(name, program)
        outputs = results.flattened("", program.result)
        if not outputs:
            raise ConversionError(f"{name} cannot be exported, because it returns no tensor.")
        taken = [*input_names, *output_names]
        if len(set(taken)) < len(taken):
            raise ValueError(f"export needs distinct names, but got {taken}.")
        return cls(
            name,
            _renamed("input", inputs, input_names, taken),
            weights,
            (program.random or ())[:2],
            (*program.block, *results.block),
            _renamed("output", outputs, output_names, taken),
        )


def walk(block: Sequence[Any]) -> Iterator[Any]:
    """Each instruction, those in branches and loops included."""
    for each in block:
        yield each
        if each[0] in ("if", "loop"):
            yield from walk((*each[2], *each[3]))


def _inputs(name: str, wanted: Any) -> Iterator[Input]:
    match wanted:
        case "array", spec, variable, extents:
            yield Input(spec.name or name.replace("argument ", "input_"), spec, variable, extents)
        case "list", items:
            for n, each in enumerate(items):
                yield from _inputs(f"{name}_{n}", each)
        case "dict", pairs, _:
            for key, each in pairs:
                yield from _inputs(f"{name}_{key}", each)


def _renamed(kind: str, ports: list[Any], names: Sequence[str], taken: list[str]) -> list[Any]:
    """The first get `names`, and the others keep theirs as far as those are free."""
    if isinstance(names, str) or len(names) > len(ports):
        raise ValueError(f"export got {kind}_names={names!r} for {len(ports)} {kind}s.")
    renamed = [port._replace(name=name) for port, name in zip(ports, names, strict=False)]
    for port in ports[len(names) :]:
        name = re.sub(r"^(?=\d)", f"{kind}_", port.name) or kind
        while name in taken:
            name += "_"
        taken.append(name)
        renamed.append(port._replace(name=name))
    return renamed


class _Results:
    """Flattens a result. Where paths give different ones, `block` picks the outputs."""

    def __init__(self, name: str, program: SavedProgram) -> None:
        self.name, self.block = name, list[Any]()
        self._variables = program.variables
        self._written = {target: source for target, source, _ in program.effects}

    def flattened(self, name: str, recipe: Any) -> list[Output]:
        match recipe:
            case "array" | "rows" | "numbers", operand:
                return [Output(name, operand)]
            case ("row", inner, _, _) | ("starting" | "shared", _, inner):
                return self.flattened(name, inner)
            case "list" | "tuple" | "dict" as kind, items:
                pairs = items if kind == "dict" else enumerate(items)
                prefix = f"{name}_" if name else ""
                return [x for key, each in pairs for x in self.flattened(f"{prefix}{key}", each)]
            case "choice", selector, options, last:
                found = self.flattened(name, last)
                for code, option in options:
                    found = self._chosen(selector, code, self.flattened(name, option), found)
                return found
            case "operand", ("value", None | str()):
                return []
        how, content = operand = recipe[1]
        return [Output(name, operand if how == "value" else self._written.get(content, operand))]

    def _chosen(
        self, selector: int, code: int, then: list[Output], otherwise: list[Output]
    ) -> list[Output]:
        if len(then) != len(otherwise):
            raise ConversionError(
                f"{self.name} cannot be exported, because its count of results depends on data."
            )
        test, *targets = range(self._variables, self._variables + 1 + len(then))
        self._variables += 1 + len(then)
        arms = [
            (("move", tuple(zip(targets, [each.operand for each in arm], strict=True))),)
            for arm in (then, otherwise)
        ]
        self.block.append(("calculate", "eq", (("variable", selector), ("value", code)), test))
        self.block.append(("if", test, *arms))
        return [Output(x.name, ("variable", n)) for x, n in zip(then, targets, strict=True)]
