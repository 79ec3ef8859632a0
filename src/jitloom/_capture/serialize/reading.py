"""From a file's document to a checked program of plain tuples."""

from __future__ import annotations

import builtins
import os
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from jitloom._capture.program.numbers import FUNCTIONS
from jitloom._capture.serialize import container, graphs
from jitloom._capture.serialize.schema import (
    blaming_the_file,
    of_type,
    one_of,
    position,
    scalar,
    whole,
)
from jitloom._capture.spec import InputSpec
from jitloom._capture.tracer.values import Immutable
from jitloom._engine.ir.dtypes import DTYPES
from jitloom.checkpoint._errors import CheckpointError, brief

MAX_VARIABLES = 1 << 22
_ERRORS = (
    "ArithmeticError",
    "AssertionError",
    "AttributeError",
    "IndexError",
    "KeyError",
    "NameError",
    "NotImplementedError",
    "OverflowError",
    "TypeError",
    "UnboundLocalError",
    "ValueError",
    "ZeroDivisionError",
)


class Weight(NamedTuple):
    name: str
    kind: str
    variable: int


@dataclass(frozen=True, eq=False)
class SavedProgram(Immutable):
    """Each instruction, operand, argument and recipe is a tuple that starts with its kind.

    Being plain data, a program is a constant to a capture that interprets its run.
    """

    variables: int
    arguments: tuple[tuple[str, Any], ...]
    weights: tuple[Weight, ...]
    random: tuple[int, ...] | None
    block: tuple[Any, ...]
    effects: tuple[Any, ...]
    result: Any
    modes: tuple[bool, ...]
    """Whether the layers that have a mode were training."""
    is_for_distinct_arrays: bool
    element_writes: tuple[int, ...]
    """The targets of the effects that only write elements."""


def read(path: str | os.PathLike[str], module: type) -> tuple[SavedProgram, container.Arrays]:
    try:
        document, arrays = container.read(path)
        with blaming_the_file("its program"):
            program = _Parser(position(document["variables"], MAX_VARIABLES)).program(document)
            _check_weights(program.weights, arrays, module)
    except CheckpointError as error:
        raise CheckpointError(f"Cannot load {os.fspath(path)}. {error}") from None
    return program, arrays


def _check_weights(weights: tuple[Weight, ...], arrays: container.Arrays, module: type) -> None:
    names = [each.name for each in weights if each.kind != "constant"]
    parents = {name[: dot.start()] for name in names for dot in re.finditer(r"\.", name)}
    for name in names:
        parts = name.split(".")
        if any(not re.fullmatch(r"(?!_)\w+", each) or hasattr(module, each) for each in parts):
            raise ValueError(f"{name!r} cannot name a weight")
    if len(set(names)) < len(names) or not parents.isdisjoint(names):
        raise ValueError("two weights have one name")
    for each in weights:
        one_of(DTYPES, arrays[each.name].dtype.name)


def _evident_modes(weights: tuple[Weight, ...], effects: list[Any], random: Any) -> list[bool]:
    """For a file that does not say: dropout draws, and batch norm writes, only in training.

    Dropout in eval mode leaves no trace, so a file that shows neither may depend on that mode.
    """
    written = {target for target, _, _ in effects}
    modes = {each.variable in written for each in weights if each.name.endswith("running_mean")}
    return sorted(modes if random is None else modes | {True}) or [False]


def _flows(given: Any, inputs: tuple[int, ...], outputs: tuple[int, ...]) -> tuple[Any, ...]:
    """Each output, with the variables that it has its gradient from, or None."""
    return tuple(
        (output, None if each is None else tuple([inputs[position(n, len(inputs))] for n in each]))
        for output, each in zip(outputs, given, strict=True)
    )


class _Parser:
    def __init__(self, count: int) -> None:
        self.count = count

    def program(self, document: Any) -> SavedProgram:
        random = document["random"]
        effects = [
            (self._variable(target), self._operand(source), of_type(bool, keeps_history))
            for target, source, keeps_history in document["effects"]
        ]
        if random is not None and len(random) != 3:
            raise ValueError("the random stream needs three variables")
        weights = tuple(map(self._weight, document["weights"]))
        modes = document.get("training", _evident_modes(weights, effects, random))
        return SavedProgram(
            self.count,
            tuple([(brief(x["name"]), self._argument(x)) for x in document["arguments"]]),
            weights,
            None if random is None else self._variables(random),
            self._block(document["block"]),
            tuple(effects),
            self._recipe(document["result"]),
            tuple([of_type(bool, each) for each in modes]),
            of_type(bool, document.get("distinct", False)),
            self._variables(document.get("elements", [])),
        )

    def _weight(self, given: Any) -> Weight:
        kind = one_of(("parameter", "buffer", "constant"), given["kind"])
        return Weight(of_type(str, given["name"]), kind, self._variable(given["to"]))

    def _variable(self, given: Any) -> int:
        return position(given, self.count)

    def _variables(self, given: Any) -> tuple[int, ...]:
        return tuple(map(self._variable, of_type(list, given)))

    def _operand(self, given: Any) -> tuple[str, Any]:
        ((kind, content),) = given.items()
        if kind == "value":
            return "value", scalar(content)
        return one_of(("variable", "stopped"), kind), self._variable(content)

    def _argument(self, given: Any) -> Any:
        if "value" in given:
            return "value", scalar(given["value"])
        if "list" in given:
            return "list", tuple(map(self._argument, given["list"]))
        if "dict" in given:
            pairs = [(scalar(key), self._argument(each)) for key, each in given["dict"]]
            seen = given.get("seen")
            return "dict", tuple(pairs), seen and one_of(("absence", "order"), seen)
        spec = InputSpec(given["shape"], one_of(DTYPES, given["dtype"]))
        targets = [n if n is None else self._variable(n) for n in (given["to"], *given["extents"])]
        if len(targets) > 1 + len(spec.shape):
            raise ValueError("an argument has too many extents")
        return "array", spec, targets[0], tuple(targets[1:])

    def _block(self, given: Any) -> tuple[Any, ...]:
        return tuple(map(self._instruction, of_type(list, given)))

    def _instruction(self, given: Any) -> tuple[Any, ...]:
        match given["op"]:
            case "stage":
                for variant in of_type(list, given["variants"])[:1]:
                    graphs.try_out(variant)
                parts = [self._variables(given[key]) for key in ("inputs", "sizes", "outputs")]
                flows = _flows(given["flows"], parts[0], parts[2]) if "flows" in given else ()
                return "stage", graphs.segment_op(given["variants"]), *parts, flows
            case "calculate":
                operands = tuple(map(self._operand, given["args"]))
                if any(type(content) is str for _, content in operands):
                    raise TypeError("a calculation gets text")
                name = one_of(FUNCTIONS, given["function"])
                return "calculate", name, operands, self._variable(given["to"])
            case "read":
                return "read", self._variable(given["from"]), self._variable(given["to"])
            case "require":
                name = given["error"] if given["error"] in _ERRORS else "RuntimeError"
                error = getattr(builtins, name), brief(given["message"], 1000)
                return "require", self._variable(given["test"]), of_type(bool, given["is"]), *error
            case "move":
                moves = [(self._variable(a), self._operand(b)) for a, b in given["moves"]]
                return "move", tuple(moves)
            case "if":
                paths = self._block(given["then"]), self._block(given["else"])
                return "if", self._variable(given["test"]), *paths
            case "loop":
                blocks = self._block(given["body"]), self._block(given["carry"])
                return "loop", self._variable(given["test"]), *blocks
        raise ValueError(f"{given['op']!r} is no instruction")

    def _recipe(self, given: Any) -> tuple[Any, ...]:
        if "choice" in given:
            options = [(whole(code), self._recipe(each)) for code, each in given["choice"]]
            return "choice", self._variable(given["by"]), tuple(options[:-1]), options[-1][1]
        ((kind, content),) = given.items()
        if kind in ("array", "rows", "numbers"):
            return kind, self._operand(content)
        if kind in ("list", "tuple"):
            return kind, tuple(map(self._recipe, content))
        if kind == "shared":
            return kind, whole(content[0]), self._recipe(content[1])
        if kind == "starting":
            return kind, tuple(map(self._recipe, content[0])), self._recipe(content[1])
        if kind == "row":
            row, base, at = content
            path = tuple([(self._operand(n), self._operand(rank)) for n, rank in at])
            return kind, ("array", self._operand(row)), self._recipe(base), path
        if kind == "dict":
            return kind, tuple([(scalar(k), self._recipe(v)) for k, v in content])
        return "operand", self._operand(given)
