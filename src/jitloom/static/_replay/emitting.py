"""Write a program as the source of one function, `replay(args, keywords)`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from jitloom._engine.devices.base import Device
from jitloom._engine.handles.records import STOPPED, Record
from jitloom.static._front_end import FrontEnd
from jitloom.static._program.guards import Guards, Line, Source
from jitloom.static._program.instructions import (
    Array,
    Assume,
    Block,
    Calculate,
    Edge,
    Gradient,
    If,
    Loop,
    Moves,
    Read,
    reads,
    walk,
    writes,
)
from jitloom.static._program.numbers import FUNCTIONS, OPERATORS, Nature, Number
from jitloom.static._program.program import Program
from jitloom.static._program.results import (
    Choice,
    Constant,
    NewHandle,
    NewObject,
    Rebind,
    Recipe,
    Rows,
    Write,
)
from jitloom.static._replay import support
from jitloom.static._replay.direct import Clock, Direct
from jitloom.static._replay.errors import Abandoned, Mismatch
from jitloom.static._replay.stages import Stage, staged
from jitloom.static._replay.tape import Tape
from jitloom.static._replay.taped import Taped

Replay = Callable[[tuple[Any, ...], dict[str, Any]], Any]


@dataclass(frozen=True)
class Miss:
    """What a replay returns if a guard fails."""

    reason: str


class Rehearsal(NamedTuple):
    """What a replay returns that leaves its effects unmade."""

    result: Any
    effects: list[tuple[Write | Rebind, Any, Any, Any]]
    """Each with its object, its key, and the value that it would set."""


class _Writer:
    def __init__(self, guards: Guards, lines: list[Line]) -> None:
        self.constant, self.namespace = guards.constant, guards.namespace
        self.lines = ["def replay(args, keywords):"]
        self._depth = 1
        misses: dict[int, Miss] = {}
        with self.indented("try:"):
            for code, failure, is_test in lines:
                miss = misses[len(self.lines) + 1] = Miss(failure)
                self.add(f"if not ({code}): return {self.constant(miss)}" if is_test else code)
        with self.indented("except Exception as error:"):
            self.add(f"return {self.constant(misses)}[error.__traceback__.tb_lineno]")

    def add(self, line: str) -> None:
        self.lines.append(" " * self._depth + line)

    @contextmanager
    def indented(self, header: str) -> Iterator[None]:
        self.add(header)
        self._depth += 1
        count = len(self.lines)
        yield
        if len(self.lines) == count:
            self.add("pass")
        self._depth -= 1

    def call(self, function: Any, *args: str) -> str:
        return f"{self.constant(function)}({', '.join(args)})"

    def finish(self) -> Replay:
        namespace = dict(self.namespace)
        exec(compile("\n".join(self.lines), "<to_static>", "exec"), namespace)
        return namespace["replay"]  # type: ignore[no-any-return]


def guarded(guards: Guards, lines: list[Line], result: object) -> Replay:
    """A replay that only checks `lines`, and then returns `result`."""
    writer = _Writer(guards, lines)
    writer.add(f"return {guards.constant(result)}")
    return writer.finish()


def emit(
    program: Program, front_end: FrontEnd, device: Device, clock: Clock, *, rehearses: bool = False
) -> Replay:
    return _Emitter(program, front_end, device, clock, rehearses).run()


def _listed(items: Any) -> str:
    return "".join(f"{each}, " for each in items)


class _Emitter(_Writer):
    def __init__(
        self, program: Program, front_end: FrontEnd, device: Device, clock: Clock, rehearses: bool
    ) -> None:
        super().__init__(program.guards, program.guards.lines)
        self.program, self.front_end, self.rehearses = program, front_end, rehearses
        self.device, self.clock, self.tape = device, clock, Tape(program)
        self.block, self.spent = staged(program.block, program.needed())
        self.inputs = {edge.array: source for source, edge in program.arrays.items()}
        self.joined = {x for each in walk(self.block) if type(each) is Moves for x in writes(each)}
        self.uses = Counter(map(id, program.parts()))

    def run(self) -> Replay:
        program, block = self.program, self.block
        for source, number in program.numbers.items():
            is_float = number.__class__ is float
            self.add(f"n{number.index} = " + (f"float({source.name})" if is_float else source.name))
        self._declare()
        last = block[-1] if block and type(block[-1]) is Stage else None
        rebound = {e.handle for e in program.effects if type(e) is Rebind and e.has_new_value}
        if last is None or self._is_taped(last) or self.rehearses or not rebound:
            self._block(block)
            self._effects()
            return self.finish()
        # Inputs may be overwritten, so their handles must move on even if an interrupt comes.
        self._block(block[:-1])
        overwritten = {array for array, source in self.inputs.items() if source in rebound}
        arguments = self._arguments(last)
        self.add("done, interrupt = [], None")
        with self.indented("try:"):
            direct = Direct(last, self.device, self.clock, overwritten)
            self.add(self.call(direct.run, *arguments, "done"))
        with self.indented("finally:"), self.indented("while done:"):
            with self.indented("try:"):
                self.add(f"{_listed(map(self._value, last.outputs))} = done")
                self._start_histories(last)
                self._effects(returns=False)
                self.add("done = None")
            self.add("except KeyboardInterrupt as error: interrupt = error")
        self.add("if interrupt: raise interrupt")
        self.add(f"return {self._recipe(program.result)}")
        return self.finish()

    def _declare(self) -> None:
        """A variable may be moved or tested on a path that has not set it, to no effect."""
        given = {*self.inputs, *self.program.numbers.values()}
        branches = [each for each in self.block if type(each) in (If, Loop)]
        inner = [x for each in walk(branches) for x in writes(each)]
        moved = [x for each in walk(self.block) if type(each) is Moves for x in reads(each)]
        inner += [x for x in (*moved, *self.program.needed()) if not getattr(x, "constant", None)]
        names = [name for each in {*inner, *self.joined} - given for name in self._names(each)]
        shared = [f"t{key}" for key, count in self.uses.items() if count > 1]
        for each in (
            *[x for step in walk(self.block) for x in reads(step)],
            *self.program.needed(),
        ):
            if type(each) is Array and each.constant is not None:
                self.namespace[f"v{each.index}"] = each.constant
        for start in range(0, len(names + shared), 100):
            self.add(" = ".join([*(names + shared)[start : start + 100], "None"]))

    def _names(self, variable: Any) -> list[str]:
        has_record = type(variable) is Array and variable in self.tape.arrays
        return [self._value(variable), *[f"r{variable.index}"] * has_record]

    def _value(self, operand: Any) -> str:
        if type(operand) is Edge:
            operand = operand.array
        if type(operand) in (Array, Number):
            return f"{'v' if type(operand) is Array else 'n'}{operand.index}"
        return self.constant(operand)

    def _record(self, edge: Edge) -> str:
        if not edge.flows:
            return self.constant(STOPPED)
        if edge.array in self.tape.arrays:
            return f"r{edge.array.index}"
        return self.call(support.freed if edge.array in self.tape.freed else type(edge.record))

    def _forget(self, arrays: list[Array]) -> None:
        names = [self._value(each) for each in dict.fromkeys(arrays) if each.constant is None]
        for start in range(0, len(names), 100):
            self.add(" = ".join([*names[start : start + 100], "None"]))

    # Instructions

    def _block(self, block: Block) -> None:
        for n, each in enumerate(block):
            match each:
                case Stage():
                    self._stage(each, is_read=any(type(x) is Read for x in block[n + 1 : n + 2]))
                case Calculate():
                    self.add(f"{self._value(each.target)} = {self._calculation(each)}")
                case Read():
                    element = self.call(support.element, self._value(each.array))
                    self.add(f"{self._value(each.target)} = {element}")
                case Assume():
                    is_known = each.condition.nature is not Nature.VARYING
                    error = self.call(
                        Mismatch if is_known else Abandoned, self.constant(each.reason)
                    )
                    self.add(
                        f"if {'not ' * each.expected}{self._value(each.condition)}: raise {error}"
                    )
                case Moves():
                    self._moves(each)
                case If():
                    with self.indented(f"if {self._value(each.condition)}:"):
                        self._block(each.then)
                    with self.indented("else:"):
                        self._block(each.otherwise)
                case Loop():
                    with self.indented("while True:"):
                        self._block(each.body)
                        self.add(f"if not {self._value(each.again)}: break")
                        self._block(each.carry)
                case Gradient():
                    self._gradient(each)

    def _calculation(self, calculate: Calculate) -> str:
        operands = [f"({self._value(each)})" for each in calculate.operands]
        if calculate.function in OPERATORS:
            return f" {OPERATORS[calculate.function]} ".join(operands)
        return self.call(FUNCTIONS[calculate.function], *operands)

    def _moves(self, moves: Moves) -> None:
        targets, sources = [], []
        for target, source in moves.moves:
            targets += (names := self._names(target))
            sources += [self._value(source), *[self._record(source) for _ in names[1:]]]  # type: ignore[arg-type]
        self.add(f"{_listed(targets)} = {_listed(sources)}")
        self._forget(self.spent[moves])

    def _is_taped(self, stage: Stage) -> bool:
        return not self.tape.results.isdisjoint(stage.outputs)

    def _arguments(self, stage: Stage) -> list[str]:
        """The list is all that holds a spent input, so its count tells who else does."""
        self.add(f"values = [{_listed(map(self._value, stage.arrays))}]")
        self._forget(stage.spent)
        numbers, sizes = (_listed(map(self._value, each)) for each in (stage.numbers, stage.sizes))
        return ["values", f"[{numbers}]", f"({sizes})"]

    def _stage(self, stage: Stage, *, is_read: bool) -> None:
        values, *others = self._arguments(stage)
        outputs = list(map(self._value, stage.outputs))
        if not self._is_taped(stage):
            direct = Direct(stage, self.device, self.clock, set())
            self.add(f"[{_listed(outputs)}] = {self.call(direct.run, values, *others, '[]')}")
            return self._start_histories(stage)
        direct = Direct(stage, self.device, self.clock, None)
        taped = Taped(direct, self.tape, self._trials(), is_read)
        stopped = self.constant(STOPPED)
        given = [f"r{x.index}" if x in self.tape.arrays else stopped for x in stage.arrays]
        outputs += [f"r{x.index}" if x in self.tape.arrays else "_" for x in stage.outputs]
        call = self.call(taped.run, values, f"[{_listed(given)}]", *others)
        return self.add(f"[{_listed(outputs)}] = {call}")

    def _start_histories(self, stage: Stage) -> None:
        for array in self.tape.arrays.intersection(stage.outputs):
            self.add(f"r{array.index} = {self.call(stage.leaves.get(array, Record))}")

    def _trials(self) -> int | None:
        if self.tape.is_walked or not self.front_end.tracks_by_default:
            return None
        tracked = [source for source, edge in self.program.arrays.items() if edge.flows]
        return int(any(len(source.path) > 2 for source in tracked))  # such as parameters

    def _gradient(self, gradient: Gradient) -> None:
        def tracked(edge: Edge) -> str:
            return f"({self._value(edge)}, {self._record(edge)})"

        seeds = [f"({self._record(root)}, {tracked(seed)})" for root, seed in gradient.seeds]
        outputs = list(map(self._value, gradient.results))
        outputs += [f"r{x.index}" if x in self.tape.arrays else "_" for x in gradient.results]
        call = self.call(
            support.gradients,
            f"[{_listed(seeds)}]",
            f"[{_listed(map(tracked, gradient.targets))}]",
            repr(gradient.differentiable),
            repr(gradient.witness.inputs is not None),
            self.constant(self.device if self.front_end.tracks_by_default else None),
        )
        self.add(f"[{_listed(outputs)}] = {call}")

    # Results

    def _effects(self, *, returns: bool = True) -> None:
        effects, result = self.program.effects, self._recipe(self.program.result)
        if self.rehearses:
            listed = _listed(map(self._rehearsed, effects))
            return self.add(f"return {self.call(Rehearsal, result, f'[{listed}]')}")
        for each in effects:
            self._write(each) if type(each) is Write else self._rebind(each)  # type: ignore[arg-type]
        return self.add(f"return {result}") if returns else None

    def _rehearsed(self, effect: Write | Rebind) -> str:
        if isinstance(effect, Rebind):
            value = self._recipe(
                NewHandle(self.front_end.handle, Edge(effect.edge.array, STOPPED), {})
            )
            return f"({self.constant(effect)}, {effect.handle.name}, None, {value})"
        key = self._recipe(effect.key)
        value = "None" if effect.value is None else self._recipe(effect.value)
        return f"({self.constant(effect)}, {effect.owner.name}, {key}, {value})"

    def _write(self, write: Write) -> None:
        owner, key = write.owner.name, self._recipe(write.key)
        value = [] if write.value is None else [self._recipe(write.value)]
        if write.is_slot:
            self.add(
                self.call(object.__setattr__ if value else object.__delattr__, owner, key, *value)
            )
        else:
            self.add(f"{owner}[{key}] = {value[0]}" if value else f"{owner}.pop({key}, None)")

    def _rebind(self, rebind: Rebind) -> None:
        name = rebind.handle.name
        if rebind.was_stopped:
            self.add(f"{name}._stop_gradient()")
        record = self._record(rebind.edge) if rebind.has_new_record else f"{name}._record"
        if rebind.has_new_value:
            self.add(f"{name}._rebind({self._value(rebind.edge)}, {record})")
        elif rebind.has_new_record:
            self.add(self.call(support.give_record, name, record))

    def _recipe(self, recipe: Recipe) -> str:
        if type(recipe) is Number:
            return self._value(recipe)
        if type(recipe) is Source:
            return recipe.name
        if type(recipe) is Constant:
            return self.constant(recipe.value)
        code, name = self._new(recipe), f"t{id(recipe)}"
        return (
            f"({name} if {name} is not None else ({name} := {code}))"
            if self.uses[id(recipe)] > 1
            else code
        )

    def _new(self, recipe: Recipe) -> str:
        if type(recipe) is Choice:
            *others, (_, code) = [(n, self._recipe(each)) for n, each in recipe.options.items()]
            selector = self._value(recipe.selector)
            return f"({''.join(f'{x} if {selector} == {n} else ' for n, x in others)}{code})"
        if type(recipe) is Rows:
            return self.call(support.rows, self._recipe(recipe.stacked), repr(recipe.are_numbers))
        pairs = [f"{self.constant(k)}: {self._recipe(v)}" for k, v in recipe.attributes.items()]
        kind, attributes = self.constant(recipe.kind), f"{{{_listed(pairs)}}}"
        if type(recipe) is NewHandle:
            edge, record = recipe.edge, self._record(recipe.edge)
            if edge.flows and edge.array in self.joined:
                record = self.call(support.unowned, record)
            code = self.call(support.plain_handle, kind, self._value(edge), record)
            return self.call(support.with_attributes, code, attributes) if pairs else code
        assert type(recipe) is NewObject
        items = _listed(map(self._recipe, recipe.items or ()))
        if recipe.kind in (tuple, list):
            return f"({items})" if recipe.kind is tuple else f"[{items}]"
        listed = "None" if recipe.items is None else f"[{items}]"
        return self.call(support.new_object, kind, listed, attributes)
