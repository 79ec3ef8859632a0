"""Load a saved program as validated plain tuples, and interpret them.

The interpreter is ordinary lazy code, so autograd sees it and `to_static` can capture it in turn.
"""

from __future__ import annotations

import builtins
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jitloom._capture.program.numbers import FUNCTIONS
from jitloom._capture.serialize import file_format
from jitloom._capture.serialize.file_format import (
    File,
    integer,
    of_type,
    one_of,
    position,
    scalar,
    validating,
)
from jitloom._capture.serialize.stages import Function, Stage
from jitloom._capture.spec import InputSpec
from jitloom._capture.tracer.values import Immutable
from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.dtypes import DTYPES
from jitloom._engine.ops.shapes import identity
from jitloom._engine.tensor.base import TensorBase, apply, fresh_leaf
from jitloom._engine.tensor.flushing import LIVE_TENSORS
from jitloom._engine.tensor.generator import GENERATOR
from jitloom._engine.tensor.tape import STOPPED
from jitloom.checkpoint._errors import CheckpointError, brief

MAX_VARIABLES = 1 << 22
_ERROR_KINDS = (
    "Arithmetic Assertion Attribute Index Key Name NotImplemented Overflow Type UnboundLocal Value "
    "ZeroDivision"
)
_ERRORS = [f"{kind}Error" for kind in _ERROR_KINDS.split()]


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
    document: dict[str, Any]
    """What it was read from."""


def read(file: File, module: type = object) -> tuple[SavedProgram, file_format.Arrays]:
    """`module` is the class whose attributes the weights will be."""
    try:
        document, arrays = file_format.read_file(file)
        return parsed(document, arrays, module), arrays
    except CheckpointError as error:
        raise CheckpointError(f"Cannot load {file_format.name_of(file)}. {error}") from None


def parsed(document: Any, arrays: file_format.Arrays, module: type = object) -> SavedProgram:
    with validating("its program"):
        functions = list(map(Function.read, document.get("functions", ())))
        program = _Parser(position(document["variables"], MAX_VARIABLES), functions).program(
            document
        )
        _check_weights(program.weights, arrays, module)
    return program


def _check_weights(weights: tuple[Weight, ...], arrays: file_format.Arrays, module: type) -> None:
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


def _inferred_modes(weights: tuple[Weight, ...], effects: list[Any], random: Any) -> list[bool]:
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
    def __init__(self, count: int, functions: list[Function]) -> None:
        self.count, self.functions = count, functions
        self.numbers: set[int] = set()
        """The variables that have so far been given a number."""

    def program(self, document: Any) -> SavedProgram:
        random = document["random"]
        effects = [
            (self._variable(target), self._operand(source), of_type(bool, keeps_grad_fn))
            for target, source, keeps_grad_fn in document["effects"]
        ]
        if random is not None and len(random) != 3:
            raise ValueError("the random stream needs three variables")
        self.numbers.update(self._variables(random or []))
        weights = tuple(map(self._weight, document["weights"]))
        modes = document.get("training", _inferred_modes(weights, effects, random))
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
            document,
        )

    def _weight(self, given: Any) -> Weight:
        kind = one_of(("parameter", "buffer", "constant"), given["kind"])
        return Weight(of_type(str, given["name"]), kind, self._variable(given["to"]))

    def _variable(self, given: Any) -> int:
        return position(given, self.count)

    def _number(self, given: Any) -> int:
        self.numbers.add(target := self._variable(given))
        return target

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
        spec = InputSpec(
            given["shape"],
            one_of(DTYPES, given["dtype"]),
            given.get("name") and brief(given["name"]),
        )
        targets = [n if n is None else self._variable(n) for n in (given["to"], *given["extents"])]
        if len(targets) > 1 + len(spec.shape):
            raise ValueError("an argument has too many extents")
        self.numbers.update(n for n in targets[1:] if n is not None)
        return "array", spec, targets[0], tuple(targets[1:])

    def _block(self, given: Any) -> tuple[Any, ...]:
        return tuple(map(self._instruction, of_type(list, given)))

    def _instruction(self, given: Any) -> tuple[Any, ...]:
        match given["op"]:
            case "stage":
                parts = [self._variables(given[key]) for key in ("inputs", "sizes", "outputs")]
                flows = _flows(given["flows"], parts[0], parts[2]) if "flows" in given else ()
                stage = Stage.read(given, parts, self.functions, self.numbers)
                return "stage", stage.composite, *parts, flows, stage
            case "calculate":
                operands = tuple(map(self._operand, given["args"]))
                if any(type(content) is str for _, content in operands):
                    raise TypeError("a calculation gets text")
                name = one_of(FUNCTIONS, given["function"])
                return "calculate", name, operands, self._number(given["to"])
            case "read":
                return "read", self._variable(given["from"]), self._number(given["to"])
            case "require":
                name = given["error"] if given["error"] in _ERRORS else "RuntimeError"
                error = getattr(builtins, name), brief(given["message"], 1000)
                return "require", self._variable(given["test"]), of_type(bool, given["is"]), *error
            case "move":
                moves = [(self._variable(a), self._operand(b)) for a, b in given["moves"]]
                self.numbers.update(
                    [a for a, (how, b) in moves if how == "value" or b in self.numbers]
                )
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
            options = [(integer(code), self._recipe(each)) for code, each in given["choice"]]
            return "choice", self._variable(given["by"]), tuple(options[:-1]), options[-1][1]
        ((kind, content),) = given.items()
        if kind in ("array", "rows", "numbers"):
            return kind, self._operand(content)
        if kind in ("list", "tuple"):
            return kind, tuple(map(self._recipe, content))
        if kind == "shared":
            return kind, integer(content[0]), self._recipe(content[1])
        if kind == "starting":
            return kind, tuple(map(self._recipe, content[0])), self._recipe(content[1])
        if kind == "row":
            row, base, at = content
            path = tuple([(self._operand(n), self._operand(rank)) for n, rank in at])
            return kind, ("array", self._operand(row)), self._recipe(base), path
        if kind == "dict":
            return kind, tuple([(scalar(k), self._recipe(v)) for k, v in content])
        return "operand", self._operand(given)


_WHO = "The saved function"
MAX_BITS = 4096


def run(
    program: SavedProgram,
    kind: type[TensorBase],
    weights: Sequence[TensorBase],
    args: Sequence[Any],
    keywords: Mapping[str, Any],
    rows: Any = None,
) -> Any:
    """`rows` is the front end, if its arrays may be rows of others."""
    variables: list[Any] = [None] * program.variables
    for weight, tensor in zip(program.weights, weights, strict=True):
        variables[weight.variable] = tensor
    _bind_arguments(program, args, dict(keywords), variables)
    _check_distinct(program, variables)
    element_writes = () if rows is None else program.element_writes
    for target in element_writes:
        if rows.has_parent(variables[target]):
            raise ValueError(
                f"{_WHO} writes elements of an array, which must not be another's row."
            )
    if program.random is not None:
        key, start, end = program.random
        variables[key], variables[start] = GENERATOR.take(0)
    _run_block(program.block, kind, variables)
    results = _Results(kind, rows, variables)
    result = results.built(program.result)
    if program.random is not None:
        GENERATOR.take(variables[end] - variables[start])
    sources = [results.built(("array", source)) for _, source, _ in program.effects]
    for (target, _, keeps_grad_fn), source in zip(program.effects, sources, strict=True):
        variables[target]._assign(source, keep_grad_fn=keeps_grad_fn)
    for target in element_writes:
        variables[target]._element_writes += 1
    return result


def _bind_arguments(
    program: SavedProgram, args: Sequence[Any], keywords: dict[str, Any], variables: list[Any]
) -> None:
    """The arguments that were saved as constants may be left out."""
    expected = program.arguments
    if len(args) > len(expected):
        raise TypeError(f"{_WHO} takes {len(expected)} arguments, but got {len(args)}.")
    arrays = [each for each in expected if each[1][0] != "value"]
    if not keywords and len(args) == len(arrays):
        expected = tuple(arrays)
    for n, (name, wanted) in enumerate(expected):
        if n < len(args):
            _bind_argument(name, wanted, args[n], variables)
        elif name in keywords:
            _bind_argument(name, wanted, keywords.pop(name), variables)
        elif wanted[0] != "value":
            raise TypeError(f"{_WHO} needs the argument {name}.")
    if keywords:
        raise TypeError(f"{_WHO} cannot take the keyword {min(keywords)!r}.")


def _bind_argument(what: str, wanted: Any, given: Any, variables: list[Any]) -> None:
    match wanted:
        case "array", spec, target, extents:
            spec.check(_WHO, what, given)
            if target is not None:
                variables[target] = given
            for n, size, name in zip(
                extents, given._stored.type.shape, spec.named_shape, strict=False
            ):
                if n is not None and variables[n] is not None and variables[n] != size:
                    raise ShapeError(
                        f"{_WHO} got both {variables[n]} and, in {what}, {size} as {name}."
                    )
                if n is not None:
                    variables[n] = size
        case "value", value:
            if type(given) is not type(value) or given != value:
                raise ValueError(f"{_WHO} was saved with {what}={value!r}, but got {given!r}.")
        case "list", items:
            if not isinstance(given, list | tuple) or len(given) != len(items):
                raise TypeError(f"{_WHO} expects {what} to be a list or tuple of {len(items)}.")
            for n, each in enumerate(items):
                _bind_argument(f"{what}[{n}]", each, given[n], variables)
        case "dict", pairs, seen:
            _check_keys(what, [key for key, _ in pairs], seen, given)
            for key, each in pairs:
                _bind_argument(f"{what}[{key!r}]", each, given[key], variables)


def _check_keys(what: str, keys: list[Any], seen: str | None, given: Any) -> None:
    for key in keys:
        if not isinstance(given, dict) or key not in given:
            raise TypeError(f"{_WHO} expects {what} to be a dict with the key {key!r}.")
    if (seen == "absence" and len(given) > len(keys)) or (seen == "order" and list(given) != keys):
        raise TypeError(
            f"{_WHO} looks at the keys of {what}, and was saved for {keys}, but got {list(given)}."
        )


def _check_distinct(program: SavedProgram, variables: list[Any]) -> None:
    """The function was saved for inputs that are distinct, so a write to one reaches no other."""
    if not program.effects and not program.is_for_distinct_arrays:
        return
    inputs = [each for each in variables if isinstance(each, TensorBase)]
    for target, _, _ in program.effects:
        if sum(each is variables[target] for each in inputs) > 1:
            raise ValueError(f"{_WHO} changes an array in place, which it must not be given twice.")
    if program.is_for_distinct_arrays and len(set(inputs)) < len(inputs):
        raise ValueError(f"{_WHO} tells its arrays apart, so none may be given twice.")


def _value(operand: Any, kind: type[TensorBase], variables: list[Any]) -> Any:
    how, content = operand
    if how == "value":
        return content
    value = variables[content]
    is_stopped = how == "stopped" and value is not None
    return kind._of(value._storage.value, STOPPED) if is_stopped else value


def _host_op(name: str, operands: list[Any]) -> Any:
    is_power = name in ("pow", "lshift") and isinstance(operands[-1], int)
    if is_power and isinstance(operands[0], int) and operands[-1] > MAX_BITS:
        raise OverflowError(f"{_WHO} works out an integer that is too large.")
    return FUNCTIONS[name](*operands)


def _run_block(block: Any, kind: type[TensorBase], variables: list[Any]) -> None:
    for instruction in block:
        match instruction:
            case "stage", op, inputs, sizes, outputs, flows, _:
                attributes = (("sizes", tuple([variables[n] for n in sizes])),)
                results = apply(kind, op, [variables[n] for n in inputs], attributes)
                for n, result in zip(outputs, results, strict=True):
                    variables[n] = result
                for n, parents in flows:
                    variables[n] = _stopped_as_saved(variables[n], parents, variables)
                if len(outputs) > 1:  # together, or each later read would compute the segment again
                    LIVE_TENSORS.flush_all()
            case "calculate", name, operands, target:
                values = [_value(each, kind, variables) for each in operands]
                variables[target] = _host_op(name, values)
            case "read", source, target:
                variables[target] = variables[source]._read().item()
            case "require", test, expected, error, message:
                if bool(variables[test]) != expected:
                    raise error(message)
            case "move", moves:
                values = [_value(source, kind, variables) for _, source in moves]
                for (target, _), value in zip(moves, values, strict=True):
                    variables[target] = value
            case "if", test, then, otherwise:
                if variables[test]:
                    _run_block(then, kind, variables)
                else:
                    _run_block(otherwise, kind, variables)
            case "loop", test, body, back_edge:
                _run_block(body, kind, variables)
                while variables[test]:
                    _run_block(back_edge, kind, variables)
                    _run_block(body, kind, variables)


def _stopped_as_saved(output: TensorBase, parents: Any, variables: list[Any]) -> TensorBase:
    """A segment is one op, so the engine gives every output a gradient if any input has one."""
    value, grad_fn = output._tracked()
    if parents is None:
        return output._of(value, fresh_leaf(value.type.dtype)) if grad_fn.stopped else output
    if grad_fn.stopped or any(not variables[n]._grad_fn.stopped for n in parents):
        return output
    return output._of(value, STOPPED)


class _Results:
    def __init__(self, kind: type[TensorBase], rows: Any, variables: list[Any]) -> None:
        self.kind, self.rows, self.variables = kind, rows, variables
        self.shared: dict[int, Any] = {}

    def value(self, operand: Any) -> Any:
        return _value(operand, self.kind, self.variables)

    def built(self, recipe: Any) -> Any:
        match recipe:
            case "array", operand:
                return apply(self.kind, identity, [self.value(operand)])
            case "row", row, _, _ if self.rows is None:
                return self.built(row)
            case "row", row, base, path:
                indices = [(self.value(position), self.value(rank)) for position, rank in path]
                return self.rows.attach(self.built(row), self.built(base), *indices)
            case "rows", operand:
                return list(self.value(operand))
            case "numbers", operand:
                return self.value(operand)._read().tolist()
            case "starting", first, rows:
                return [self.built(each) for each in first] + self.built(rows)[len(first) :]
            case "shared", number, inner:
                if number not in self.shared:
                    self.shared[number] = self.built(inner)
                return self.shared[number]
            case "list" | "tuple", items:
                built = [self.built(each) for each in items]
                return built if recipe[0] == "list" else tuple(built)
            case "dict", pairs:
                return {key: self.built(each) for key, each in pairs}
            case "choice", selector, options, last:
                for code, option in options:
                    if self.variables[selector] == code:
                        return self.built(option)
                return self.built(last)
        return self.value(recipe[1])
