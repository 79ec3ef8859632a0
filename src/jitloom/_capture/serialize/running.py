"""Run a loaded program. This is ordinary lazy code, so `to_static` can capture it in turn."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from jitloom._capture.program.numbers import FUNCTIONS
from jitloom._capture.serialize.reading import SavedProgram
from jitloom._engine.ops.shapes import identity
from jitloom._engine.tensor.generator import GENERATOR
from jitloom._engine.tensor.handle import TensorBase, apply, fresh_leaf
from jitloom._engine.tensor.records import STOPPED
from jitloom._engine.tensor.upkeep import LIVE_TENSORS

WHO = "The saved function"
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
    _take_arguments(program, args, dict(keywords), variables)
    _check_distinct(program, variables)
    for target in program.element_writes:
        if rows.has_parent(variables[target]):
            raise ValueError(f"{WHO} writes elements of an array, which must not be another's row.")
    if program.random is not None:
        key, start, end = program.random
        variables[key], variables[start] = GENERATOR.take(0)
    _run_block(program.block, kind, variables)
    results = _Results(kind, rows, variables)
    result = results.built(program.result)
    if program.random is not None:
        GENERATOR.take(variables[end] - variables[start])
    sources = [results.built(("array", source)) for _, source, _ in program.effects]
    for (target, _, keeps_history), source in zip(program.effects, sources, strict=True):
        variables[target]._assign(source, keep_history=keeps_history)
    for target in program.element_writes:
        variables[target]._element_writes += 1
    return result


def _take_arguments(
    program: SavedProgram, args: Sequence[Any], keywords: dict[str, Any], variables: list[Any]
) -> None:
    """The arguments that were saved as constants may be left out."""
    expected = program.arguments
    if len(args) > len(expected):
        raise TypeError(f"{WHO} takes {len(expected)} arguments, but got {len(args)}.")
    arrays = [each for each in expected if each[1][0] != "value"]
    if not keywords and len(args) == len(arrays):
        expected = tuple(arrays)
    for n, (name, wanted) in enumerate(expected):
        if n < len(args):
            _take(name, wanted, args[n], variables)
        elif name in keywords:
            _take(name, wanted, keywords.pop(name), variables)
        elif wanted[0] != "value":
            raise TypeError(f"{WHO} needs the argument {name}.")
    if keywords:
        raise TypeError(f"{WHO} cannot take the keyword {min(keywords)!r}.")


def _take(what: str, wanted: Any, given: Any, variables: list[Any]) -> None:
    match wanted:
        case "array", spec, target, extents:
            spec.check(WHO, what, given)
            values = given, *given._stored.type.shape
            for n, value in zip((target, *extents), values, strict=False):
                if n is not None:
                    variables[n] = value
        case "value", value:
            if type(given) is not type(value) or given != value:
                raise ValueError(f"{WHO} was saved with {what}={value!r}, but got {given!r}.")
        case "list", items:
            if not isinstance(given, list | tuple) or len(given) != len(items):
                raise TypeError(f"{WHO} expects {what} to be a list or tuple of {len(items)}.")
            for n, each in enumerate(items):
                _take(f"{what}[{n}]", each, given[n], variables)
        case "dict", pairs, seen:
            _check_keys(what, [key for key, _ in pairs], seen, given)
            for key, each in pairs:
                _take(f"{what}[{key!r}]", each, given[key], variables)


def _check_keys(what: str, keys: list[Any], seen: str | None, given: Any) -> None:
    for key in keys:
        if not isinstance(given, dict) or key not in given:
            raise TypeError(f"{WHO} expects {what} to be a dict with the key {key!r}.")
    if (seen == "absence" and len(given) > len(keys)) or (seen == "order" and list(given) != keys):
        raise TypeError(
            f"{WHO} looks at the keys of {what}, and was saved for {keys}, but got {list(given)}."
        )


def _check_distinct(program: SavedProgram, variables: list[Any]) -> None:
    """The function was saved for inputs that are distinct, so a write to one reaches no other."""
    if not program.effects and not program.is_for_distinct_arrays:
        return
    inputs = [each for each in variables if isinstance(each, TensorBase)]
    for target, _, _ in program.effects:
        if sum(each is variables[target] for each in inputs) > 1:
            raise ValueError(f"{WHO} changes an array in place, which it must not be given twice.")
    if program.is_for_distinct_arrays and len(set(inputs)) < len(inputs):
        raise ValueError(f"{WHO} tells its arrays apart, so none may be given twice.")


def _value(operand: Any, kind: type[TensorBase], variables: list[Any]) -> Any:
    how, content = operand
    if how == "value":
        return content
    value = variables[content]
    return (
        kind._of(value._storage.value, STOPPED) if how == "stopped" and value is not None else value
    )


def _calculated(name: str, operands: list[Any]) -> Any:
    is_power = name in ("pow", "lshift") and isinstance(operands[-1], int)
    if is_power and isinstance(operands[0], int) and operands[-1] > MAX_BITS:
        raise OverflowError(f"{WHO} works out an integer that is too large.")
    return FUNCTIONS[name](*operands)


def _run_block(block: Any, kind: type[TensorBase], variables: list[Any]) -> None:
    for instruction in block:
        match instruction:
            case "stage", op, inputs, sizes, outputs, flows:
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
                variables[target] = _calculated(name, values)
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
