"""Generate the source of `replay(args, keywords)`: guards, instructions, effects and result."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple, TypeAlias

from jitloom._capture.front_end import FrontEnd
from jitloom._capture.program import instructions as ir
from jitloom._capture.program.guards import GuardLine, Guards, Source, listed
from jitloom._capture.program.instructions import Array, Block, Edge, Variable, reads, walk, writes
from jitloom._capture.program.numbers import FUNCTIONS, OPERATORS, BindingTime, Number, is_same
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
from jitloom._capture.replay import intrinsics
from jitloom._capture.replay.autograd import Activity, AutogradRunner
from jitloom._capture.replay.guard_groups import GuardGroup, MemoizedGuards, grouped
from jitloom._capture.replay.segments import (
    Clock,
    LateGuardMiss,
    ReplayAborted,
    Segment,
    SegmentRunner,
    partition,
    refresh_racing_readers,
)
from jitloom._capture.tracer.side_effects import with_attributes
from jitloom._engine.backends.base import Device
from jitloom._engine.backends.signals import SIGNALS
from jitloom._engine.tensor.base import TensorBase, new_tensor
from jitloom._engine.tensor.tape import STOPPED, GradNode


def emit(
    program: Program, front_end: FrontEnd, device: Device, clock: Clock, *, dry_run: bool = False
) -> Replay:
    """A replay for a `dry_run` has no effects, and returns a `DryRun`."""
    emitter = _Emitter(program, front_end, device, clock)
    source, epilogue = emitter.source, emitter.epilogue
    emitter.declare()
    if dry_run:
        emitter.write(emitter.block)
        source.add(f"return {epilogue.dry_run(front_end.tensor_class)}")
    else:
        emitter.write_with_effects()
    return source.finish()


def _has_same_type(a: Array, b: Array) -> bool:
    old, new = a.type, b.type
    has_same_rank = len(old.shape) == len(new.shape)
    return old.dtype is new.dtype and has_same_rank and all(map(is_same, old.shape, new.shape))


class _Emitter:
    def __init__(self, program: Program, front_end: FrontEnd, device: Device, clock: Clock) -> None:
        self.program, self.front_end, self.device, self.clock = program, front_end, device, clock
        self.block, self.dead_after = partition(program.block, program.live_out())
        self.activity = Activity(program)
        self.source = ProgramSource(program, self.activity)
        self.epilogue = Epilogue(program, self.source, front_end)

    def declare(self) -> None:
        """A variable may be moved or tested on a path that has not set it, to no effect."""
        program = self.program
        for origin, number in program.numbers.items():
            is_float = number.__class__ is float  # it may arrive as NumPy's
            value = f"float({origin.name})" if is_float else origin.name
            self.source.add(f"{number.name} = {value}")
        branches = [each for each in self.block if type(each) in (ir.If, ir.Loop)]
        moves = [each for each in walk(self.block) if type(each) is ir.Moves]
        variables = {x for each in walk([*branches, *moves]) for x in writes(each)}
        variables |= {x for each in moves for x in reads(each)} | program.live_out()
        variables -= {*[edge.array for edge in program.arrays.values()], *program.numbers.values()}
        names = list(self.epilogue.shared.values())
        for each in variables:
            if type(each) is not Array or each.constant is None:
                names.append(each.name)
                if type(each) is Array and self.source.has_grad_fn(each):
                    names.append(each.grad_fn_name)
        self.source.clear(names)

    def write_with_effects(self) -> None:
        program, last = self.program, self.block[-1] if self.block else None
        rebinds = [each for each in program.effects if type(each) is Rebind and each.has_new_value]
        if rebinds and type(last) is Segment and not self._is_taped(last):
            self.write(self.block[:-1])
            self._update_in_place(last, rebinds)
            return
        if note := self.activity.results and self.front_end.note_replay:
            edges = program.arrays.values()
            tensors = [source.name for source in program.arrays]
            read = tensors, map(self.source.value, edges), map(self.source.grad_fn, edges)
            self.source.add(f"inputs = {listed(f'[{listed(each)}]' for each in read)}")
        self.write(self.block)
        if program.effects and program.has_backward_pass and self.activity.results:
            written = [each.edge for each in all_parts(program.effects) if hasattr(each, "edge")]
            values = f"[{listed(map(self.source.value, written))}]"
            self.source.add(self.source.call(intrinsics.pass_checks, values))
        self.epilogue.make_effects()
        self.source.add(f"result = {self.epilogue.result()}")
        if note:
            given = listed(map(self.source.grad_fn, program.escaping()))
            self.source.add(self.source.call(note, "*inputs", f"[{given}]"))
        self.source.add("return result")

    def _update_in_place(self, segment: Segment, rebinds: list[Rebind]) -> None:
        """Once an input is overwritten, its tensor must be rebound even if an interrupt comes.

        Until then no signal handler may look at it.
        """
        tensors = {
            old: each.tensor.name
            for each in rebinds
            if _has_same_type(old := self.program.arrays[each.tensor].array, each.edge.array)
        }
        source, runner = self.source, SegmentRunner(segment, self.device, self.clock, set(tensors))
        arguments = self._arguments(segment)
        successors = f"({listed(tensors.get(each, 'None') for each in segment.arrays)})"
        source.continue_through(SIGNALS.deferred)
        source.add("state, outputs, interrupt = [], None, None")
        with source.indented("try:"):
            source.add(f"outputs = {source.call(runner.run, *arguments, 'state')}")
        with source.indented("finally:"), source.indented("while len(state) > 1:"):
            with source.indented("try:"):
                source.add(f"outputs = outputs or {source.call(runner.outputs, 'state')}")
                self._take_outputs(segment, "outputs")
                self.epilogue.make_effects(set(segment.outputs))
                source.add(source.call(refresh_racing_readers, "state[0]", "values", successors))
                source.add("state = ()")
            source.add("except KeyboardInterrupt as error: interrupt = error")
        source.add("if interrupt: raise interrupt")
        source.add(f"return {self.epilogue.result()}")

    def write(self, block: Block) -> None:
        source = self.source
        for each, following in zip_longest(block, block[1:]):
            match each:
                case Segment() if self._is_taped(each):
                    self._taped_segment(each, is_read=type(following) is ir.Item)
                case Segment():
                    runner = SegmentRunner(each, self.device, self.clock, set())
                    self._take_outputs(each, source.call(runner.run, *self._arguments(each), "[]"))
                case ir.HostOp():
                    source.add(f"{each.target.name} = {self._calculation(each)}")
                case ir.Item():
                    element = source.call(intrinsics.element, self.source.value(each.array))
                    source.add(f"{each.target.name} = {element}")
                case ir.Assume():
                    self._assumption(each)
                case ir.Warn():
                    source.add(source.call(each.give))
                case ir.PythonCall():
                    self._python_call(each)
                case ir.Moves():
                    self._moves(each)
                case ir.If():
                    with source.indented(f"if {each.condition.name}:"):
                        self.write(each.then)
                    with source.indented("else:"):
                        self.write(each.otherwise)
                case ir.Loop():
                    with source.indented("while True:"):
                        self.write(each.body)
                        source.add(f"if not {each.condition.name}: break")
                        self.write(each.back_edge)
                case ir.Gradient():
                    self._gradient(each)

    def _calculation(self, calculate: ir.HostOp) -> str:
        operands = [f"({self.source.value(each)})" for each in calculate.operands]
        if calculate.function in OPERATORS:
            return f" {OPERATORS[calculate.function]} ".join(operands)
        return self.source.call(FUNCTIONS[calculate.function], *operands)

    def _assumption(self, assume: ir.Assume) -> None:
        source, condition = self.source, assume.condition
        kind = ReplayAborted if condition.binding_time is BindingTime.VARYING else LateGuardMiss
        fails = f"not {condition.name}" if assume.expected else condition.name
        source.add(f"if {fails}: raise {source.call(kind, source.constant(assume.reason))}")

    def _python_call(self, call: ir.PythonCall) -> None:
        source, value = self.source, self.source.value
        types = [(listed(map(value, x.type.shape)), value(x.type.dtype)) for x in call.outputs]
        given = listed(map(value, call.operands)), listed(f"(({a}), {b})" for a, b in types)
        result = source.call(call.function, *[f"[{each}]" for each in given])
        source.assign([each.name for each in call.outputs], result)

    def _moves(self, moves: ir.Moves) -> None:
        targets, values = [], []
        for target, origin in moves.moves:
            targets.append(target.name)
            values.append(self.source.value(origin))
            if type(target) is Array and type(origin) is Edge and self.source.has_grad_fn(target):
                targets.append(target.grad_fn_name)
                values.append(self.source.grad_fn(origin))
        self.source.assign(targets, listed(values))
        self._release(self.dead_after[moves])

    def _release(self, arrays: list[Array]) -> None:
        self.source.clear([each.name for each in dict.fromkeys(arrays) if each.constant is None])

    def _is_taped(self, segment: Segment) -> bool:
        return not self.activity.results.isdisjoint(segment.outputs)

    def _arguments(self, segment: Segment) -> list[str]:
        """The list is the replay's only reference to a dead input, so that it can be donated."""
        value = self.source.value
        self.source.add(f"values = [{listed(map(value, segment.arrays))}]")
        self._release(segment.dead)
        numbers, sizes = listed(map(value, segment.numbers)), listed(map(value, segment.sizes))
        return ["values", f"[{numbers}]", f"({sizes})"]

    def _take_outputs(self, segment: Segment, outputs: str) -> None:
        """Of a segment off the tape: an output that needs an autograd node becomes a leaf."""
        self.source.assign([array.name for array in segment.outputs], outputs)
        for array in filter(self.source.has_grad_fn, segment.outputs):
            leaf = self.source.call(segment.leaves.get(array, GradNode))
            self.source.add(f"{array.grad_fn_name} = {leaf}")

    def _taped_segment(self, segment: Segment, *, is_read: bool) -> None:
        source = self.source
        runner = SegmentRunner(segment, self.device, self.clock, None)
        autograd = AutogradRunner(runner, self.activity, self._probe_calls(), is_read)
        grad_fns = listed(source.grad_fn_or(source.constant(STOPPED), segment.arrays))
        call = source.call(autograd.run, f"[{grad_fns}]", *self._arguments(segment))
        source.assign(source.targets(segment.outputs), call)

    def _probe_calls(self) -> int | None:
        """How many calls run op by op to see whether a backward pass comes. None is all."""
        if self.activity.runs_backward or not self.front_end.tracks_by_default:
            return None
        tracked = [origin for origin, edge in self.program.arrays.items() if edge.requires_grad]
        has_parameters = any(len(origin.path) > 2 for origin in tracked)  # beyond `args[n]`
        return 1 if has_parameters else 0

    def _gradient(self, gradient: ir.Gradient) -> None:
        source = self.source
        seeds = [
            f"({source.grad_fn(root)}, {source.tracked(seed)})" for root, seed in gradient.seeds
        ]
        zeros_on = self.device if self.front_end.tracks_by_default else None
        call = source.call(
            intrinsics.gradients,
            f"[{listed(seeds)}]",
            f"[{listed(map(source.tracked, gradient.targets))}]",
            f"differentiable={gradient.differentiable}",
            f"retain={gradient.witness.inputs is not None}",
            f"zeros_on={source.constant(zeros_on)}",
        )
        source.assign(source.targets(gradient.results), call)


class DryRun(NamedTuple):
    """What a replay returns in place of making its effects."""

    result: Any
    effects: list[tuple[Write | Rebind, Any, Any, Any]]
    """Each with its object, its key, and the value that it would set."""


class Epilogue:
    """Writes the end of a replay: its effects, and the construction of its result."""

    def __init__(self, program: Program, source: ProgramSource, front_end: FrontEnd) -> None:
        self.program, self.source, self._attach = program, source, front_end.attach
        moves = [each for each in walk(program.block) if type(each) is ir.Moves]
        self._phis = {variable for each in moves for variable in writes(each)}
        uses = Counter(map(id, program.parts()))
        self.shared = {key: f"t{n}" for n, (key, count) in enumerate(uses.items()) if count > 1}
        """By the identity of a recipe that is used twice, the variable that keeps its object."""

    def make_effects(self, computed: Collection[Array] = ()) -> None:
        for effect in self.program.effects:
            if isinstance(effect, Write):
                self._write(effect)
            elif effect.edge.array in computed and self._is_plain_update(effect):
                self._update(effect)
            elif self._may_be_unwritten(effect):
                tensor, value = effect.tensor.name, self.source.value(effect.edge)
                grad_fn = self._grad_fn(effect)
                test = f"{value} is not {tensor}._stored or {grad_fn} is not {tensor}._grad_fn"
                with self.source.indented(f"if {test}:"):  # written on the path that was taken
                    self._rebind(effect)
            else:
                self._rebind(effect)

    def result(self) -> str:
        return self._built(self.program.result)

    def dry_run(self, kind: type[TensorBase]) -> str:
        self._attach = None  # or its results would follow the function's own writes
        effects = listed(self._planned_effect(each, kind) for each in self.program.effects)
        return self.source.call(DryRun, self.result(), f"[{effects}]")

    def _planned_effect(self, effect: Write | Rebind, kind: type[TensorBase]) -> str:
        if isinstance(effect, Rebind):
            owner, key = effect.tensor.name, "None"
            value = self._tensor(NewTensor(kind, Edge(effect.edge.array, STOPPED), {}))
        else:
            owner, key = effect.owner.name, self._built(effect.key)
            value = "None" if effect.value is None else self._built(effect.value)
        return f"({self.source.constant(effect)}, {owner}, {key}, {value})"

    def _write(self, write: Write) -> None:
        source, owner, key = self.source, write.owner.name, self._built(write.key)
        if write.value is None and write.is_slot:
            source.add(source.call(object.__delattr__, owner, key))
        elif write.value is None:
            source.add(f"{owner}.pop({key}, None)")
        elif write.is_slot:
            source.add(source.call(object.__setattr__, owner, key, self._built(write.value)))
        else:
            source.add(f"{owner}[{key}] = {self._built(write.value)}")

    def _is_plain_update(self, rebind: Rebind) -> bool:
        """Whether the tensor only takes a value, and keeps its `grad_fn` or becomes a new leaf."""
        is_leaf = self.source.grad_fn(rebind.edge) == self.source.call(GradNode)
        is_plain = rebind.has_new_value and rebind.rebinder is None and not rebind.was_stopped
        return is_plain and (is_leaf or not rebind.has_new_grad_fn)

    def _update(self, rebind: Rebind) -> None:
        """`_rebind`, inlined for a computed value: a training step has one for each parameter."""
        tensor, value = rebind.tensor.name, self.source.value(rebind.edge)
        self.source.add(f"storage = {tensor}._storage; storage.version += 1")
        self.source.add(f"if storage.backing is None: storage.stored = {value}")
        self.source.add(f"else: storage.value = {value}")
        if rebind.has_new_grad_fn:
            self.source.add(f"{tensor}._start_gradient()")

    def _may_be_unwritten(self, rebind: Rebind) -> bool:
        return rebind.has_new_value and rebind.edge.array in self._phis and not rebind.was_stopped

    def _grad_fn(self, rebind: Rebind) -> str:
        own = f"{rebind.tensor.name}._grad_fn"
        return self.source.grad_fn(rebind.edge) if rebind.has_new_grad_fn else own

    def _rebind(self, rebind: Rebind) -> None:
        source, tensor = self.source, rebind.tensor.name
        if rebind.was_stopped:
            source.add(f"{tensor}._stop_gradient()")
        grad_fn = self._grad_fn(rebind)
        if rebind.has_new_value and rebind.rebinder is not None:
            source.add(
                source.call(rebind.rebinder, tensor, self.source.value(rebind.edge), grad_fn)
            )
        elif rebind.has_new_value:
            source.add(f"{tensor}._rebind({self.source.value(rebind.edge)}, {grad_fn})")
        elif rebind.has_new_grad_fn:
            source.add(source.call(intrinsics.assign_grad_fn, tensor, grad_fn))

    def _built(self, recipe: Recipe) -> str:
        if type(recipe) is Number or type(recipe) is Source:
            return recipe.name
        if type(recipe) is Constant:
            return self.source.constant(recipe.value)
        code, name = self._new(recipe), self.shared.get(id(recipe))
        return code if name is None else f"({name} if {name} is not None else ({name} := {code}))"

    def _new(self, recipe: Recipe) -> str:
        match recipe:
            case Choice(selector=selector):
                *others, (_, last) = recipe.options.items()
                tests = [f"{self._built(x)} if {selector.name} == {n} else " for n, x in others]
                return f"({''.join(tests)}{self._built(last)})"
            case NewList():
                stacked, *first = map(self._built, (recipe.stacked, *recipe.first))
                are_numbers = repr(recipe.are_numbers)
                return self.source.call(intrinsics.unstack, stacked, are_numbers, *first)
            case NewTensor():
                return self._tensor(recipe)
        return self._object(recipe)

    def _tensor(self, recipe: NewTensor) -> str:
        source, edge = self.source, recipe.edge
        grad_fn = self.source.grad_fn(edge)
        if edge.requires_grad and edge.array in self._phis:
            grad_fn = source.call(intrinsics.unowned, grad_fn)
        kind = source.constant(recipe.kind)
        code = source.call(new_tensor, kind, self.source.value(edge), grad_fn)
        if recipe.link and self._attach is not None:
            code = source.call(self._attach, code, *map(self._built, recipe.link))
        if recipe.attributes:
            return source.call(with_attributes, code, self._attributes(recipe))
        return code

    def _object(self, recipe: NewObject) -> str:
        items = listed(map(self._built, recipe.items or ()))
        if recipe.kind is tuple:
            return f"({items})"
        if recipe.kind is list:
            return f"[{items}]"
        kind = self.source.constant(recipe.kind)
        items = "None" if recipe.items is None else f"[{items}]"
        return self.source.call(intrinsics.new_object, kind, items, self._attributes(recipe))

    def _attributes(self, recipe: NewTensor | NewObject) -> str:
        constant, pairs = self.source.constant, recipe.attributes.items()
        return "{" + listed(f"{constant(name)}: {self._built(x)}" for name, x in pairs) + "}"


Replay: TypeAlias = Callable[[tuple[Any, ...], dict[str, Any]], Any]

_NAMES_IN_A_LINE = 100
_VARIABLE = re.compile(r"(?<![\w'.])(?:[nortv]\d+(?:_\w+)?|values)\b")


@dataclass(frozen=True)
class GuardMiss:
    """What a replay returns if a guard fails."""

    reason: str


class ReplaySource:
    def __init__(
        self, guards: Guards, checks: list[GuardLine], written: Collection[str] = ()
    ) -> None:
        self.constant = guards.constant
        self._namespace = guards.namespace
        self._lines = ["def replay(args, keywords):"]
        self._depth = 1
        self._rest: tuple[int, str] | None = None
        self._groups: list[tuple[GuardGroup, MemoizedGuards, int]] = []
        """Each with the line that takes its variables, once it is known which are needed."""
        self._add_guards(grouped(checks, guards.modules, written))

    def _add_guards(self, checks: Sequence[GuardLine | GuardGroup]) -> None:
        misses_by_line: dict[int, GuardMiss] = {}
        with self.indented("try:"):
            for each in checks:
                failure = each.failure if isinstance(each, GuardLine) else "a module has changed"
                miss = misses_by_line[len(self._lines) + 1] = GuardMiss(failure)
                if isinstance(each, GuardGroup):
                    memoized = MemoizedGuards()
                    self.add(f"found = {self.call(memoized.run, each.root)}")
                    self.add("if type(found) is not list: return found")
                    self._groups.append((each, memoized, len(self._lines)))
                    self.add("")
                elif each.is_test:
                    self.add(f"if not ({each.text}): return {self.constant(miss)}")
                else:
                    self.add(each.code)
        with self.indented("except Exception as error:"):
            self.add(f"return {self.constant(misses_by_line)}[error.__traceback__.tb_lineno]")

    def add(self, line: str) -> None:
        self._lines.append(" " * self._depth + line)

    @contextmanager
    def indented(self, header: str) -> Iterator[None]:
        self.add(header)
        self._depth += 1
        count = len(self._lines)
        yield
        if len(self._lines) == count:
            self.add("pass")
        self._depth -= 1

    def assign(self, targets: Iterable[str], values: str) -> None:
        self.add(f"[{listed(targets)}] = {values}")

    def clear(self, names: Sequence[str]) -> None:
        for start in range(0, len(names), _NAMES_IN_A_LINE):
            self.add(" = ".join([*names[start : start + _NAMES_IN_A_LINE], "None"]))

    def call(self, function: Callable[..., Any], *args: str) -> str:
        return f"{self.constant(function)}({', '.join(args)})"

    def continue_through(self, caller: Callable[..., Any]) -> None:
        """Make the lines that follow a function `rest`, to be run by `caller(rest, *args)`."""
        self._rest = len(self._lines), self.constant(caller)

    def finish(self) -> Replay:
        lines = self._lines
        roots = {group.root for group, _, _ in self._groups}
        used = _variables(lines) | roots if self._groups else set()
        needed = [[x for x in group.variables if x in used] for group, _, _ in self._groups]
        for names, (_, _, line) in zip(needed, self._groups, strict=True):
            lines[line] += f"[{listed(names)}] = found; found = None"
        if self._rest is not None:
            start, caller = self._rest
            before, after = (_variables(part) for part in (lines[:start], lines[start:]))
            passed = listed(sorted(before & after))
            joint = f" return {caller}(rest, {passed})", f"def rest({passed}):"
            lines[start:start] = joint
        for number, (names, (group, _, _)) in enumerate(zip(needed, self._groups, strict=True)):
            lines.append(f"def group{number}({group.root}, lists_inspected):")
            self._add_guards(group.lines)
            self.add(f"found = [{listed(names)}]")
            self.add(f"return (found, [{listed(group.inspected)}]) if lists_inspected else found")
        namespace = dict(self._namespace)
        exec(compile("\n".join(lines), "<to_static>", "exec"), namespace)
        for number, (_, memoized, _) in enumerate(self._groups):
            memoized.check = namespace[f"group{number}"]
        replay: Replay = namespace["replay"]
        return replay


class ProgramSource(ReplaySource):
    """Also knows what the program's variables are called in it."""

    def __init__(self, program: Program, activity: Activity) -> None:
        written = {(x.owner if isinstance(x, Write) else x.tensor).name for x in program.effects}
        super().__init__(program.guards, program.guards.lines, written)
        self._activity = activity

    def value(self, operand: object) -> str:
        """Of a variable, an edge or a constant."""
        if type(operand) is Edge:
            operand = operand.array
        if type(operand) is Array:
            return operand.name if operand.constant is None else self.constant(operand.constant)
        return operand.name if type(operand) is Number else self.constant(operand)

    def has_grad_fn(self, variable: Variable) -> bool:
        return type(variable) is Array and variable in self._activity.arrays

    def grad_fn(self, edge: Edge) -> str:
        if not edge.requires_grad:
            return self.constant(STOPPED)
        if self.has_grad_fn(edge.array):
            return edge.array.grad_fn_name
        is_freed = edge.array in self._activity.freed
        return self.call(intrinsics.freed if is_freed else type(edge.grad_fn))

    def tracked(self, edge: Edge) -> str:
        return f"({self.value(edge)}, {self.grad_fn(edge)})"

    def targets(self, arrays: list[Array]) -> list[str]:
        """For a call that gives the values of `arrays`, and then their autograd nodes."""
        return [each.name for each in arrays] + self.grad_fn_or("_", arrays)

    def grad_fn_or(self, default: str, arrays: list[Array]) -> list[str]:
        return [each.grad_fn_name if self.has_grad_fn(each) else default for each in arrays]


def _variables(lines: list[str]) -> set[str]:
    return set(_VARIABLE.findall("\n".join(lines)))


def guarded(guards: Guards, checks: list[GuardLine], result: object) -> Replay:
    """A replay that only makes the `checks`, and then returns `result`."""
    source = ReplaySource(guards, checks)
    source.add(f"return {guards.constant(result)}")
    return source.finish()
