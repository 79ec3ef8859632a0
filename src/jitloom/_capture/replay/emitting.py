"""Write a program's instructions as the source of its replay."""

from __future__ import annotations

from itertools import zip_longest

from jitloom._capture.front_end import FrontEnd
from jitloom._capture.program.guards import listed
from jitloom._capture.program.instructions import (
    Array,
    Assume,
    Block,
    Edge,
    Gradient,
    HostOp,
    If,
    Item,
    Loop,
    Moves,
    Warn,
    reads,
    walk,
    writes,
)
from jitloom._capture.program.numbers import FUNCTIONS, OPERATORS, BindingTime, is_same
from jitloom._capture.program.program import Program
from jitloom._capture.program.results import Rebind, all_parts
from jitloom._capture.replay import support
from jitloom._capture.replay.direct import Clock, SegmentRunner, refresh_racing_readers
from jitloom._capture.replay.ending import Epilogue
from jitloom._capture.replay.errors import LateGuardMiss, ReplayAborted
from jitloom._capture.replay.naming import Names
from jitloom._capture.replay.source import Replay, ReplaySource
from jitloom._capture.replay.stages import Segment, partition
from jitloom._capture.replay.tape import Activity
from jitloom._capture.replay.taped import AutogradRunner
from jitloom._engine.backends.base import Device
from jitloom._engine.backends.signals import SIGNALS
from jitloom._engine.tensor.records import STOPPED, GradNode


def emit(
    program: Program, front_end: FrontEnd, device: Device, clock: Clock, *, dry_run: bool = False
) -> Replay:
    """A replay for a `dry_run` has no effects, and returns a `DryRun`."""
    emitter = _Emitter(program, front_end, device, clock)
    source, epilogue = emitter.source, emitter.epilogue
    emitter.declare()
    if dry_run:
        emitter.write(emitter.block)
        source.add(f"return {epilogue.dry_run(front_end.handle)}")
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
        self.source = ReplaySource(program.guards, program.guards.lines)
        self.names = Names(self.source, self.activity)
        self.epilogue = Epilogue(program, self.source, self.names, front_end)

    def declare(self) -> None:
        """A variable may be moved or tested on a path that has not set it, to no effect."""
        program = self.program
        for origin, number in program.numbers.items():
            is_float = number.__class__ is float  # it may arrive as NumPy's
            self.source.add(
                f"{number.name} = {f'float({origin.name})' if is_float else origin.name}"
            )
        branches = [each for each in self.block if type(each) in (If, Loop)]
        moves = [each for each in walk(self.block) if type(each) is Moves]
        variables = {x for each in walk([*branches, *moves]) for x in writes(each)}
        variables |= {x for each in moves for x in reads(each)} | program.live_out()
        variables -= {*[edge.array for edge in program.arrays.values()], *program.numbers.values()}
        names = list(self.epilogue.shared.values())
        for each in variables:
            if type(each) is not Array:
                names.append(each.name)
            elif each.constant is None:
                names += (
                    [each.name, each.grad_fn_name] if self.names.has_grad_fn(each) else [each.name]
                )
        self.source.clear(names)

    def write_with_effects(self) -> None:
        program, last = self.program, self.block[-1] if self.block else None
        rebinds = [each for each in program.effects if type(each) is Rebind and each.has_new_value]
        if rebinds and type(last) is Segment and not self._is_taped(last):
            self.write(self.block[:-1])
            self._update_in_place(last, rebinds)
            return
        if note := self.activity.results and self.front_end.note_replay:
            names, edges = self.names, program.arrays.values()
            read = (
                [x.name for x in program.arrays],
                map(names.value, edges),
                map(names.grad_fn, edges),
            )
            self.source.add(f"inputs = {listed(f'[{listed(each)}]' for each in read)}")
        self.write(self.block)
        if program.effects and program.has_backward_pass and self.activity.results:
            written = [each.edge for each in all_parts(program.effects) if hasattr(each, "edge")]
            values = f"[{listed(map(self.names.value, written))}]"
            self.source.add(self.source.call(support.pass_checks, values))
        self.epilogue.make_effects()
        self.source.add(f"result = {self.epilogue.result()}")
        if note:
            given = listed(map(self.names.grad_fn, program.escaping()))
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
                    self._taped_segment(each, is_read=type(following) is Item)
                case Segment():
                    runner = SegmentRunner(each, self.device, self.clock, set())
                    self._take_outputs(each, source.call(runner.run, *self._arguments(each), "[]"))
                case HostOp():
                    source.add(f"{each.target.name} = {self._calculation(each)}")
                case Item():
                    element = source.call(support.element, self.names.value(each.array))
                    source.add(f"{each.target.name} = {element}")
                case Assume():
                    self._assumption(each)
                case Warn():
                    source.add(source.call(each.give))
                case Moves():
                    self._moves(each)
                case If():
                    with source.indented(f"if {each.condition.name}:"):
                        self.write(each.then)
                    with source.indented("else:"):
                        self.write(each.otherwise)
                case Loop():
                    with source.indented("while True:"):
                        self.write(each.body)
                        source.add(f"if not {each.condition.name}: break")
                        self.write(each.back_edge)
                case Gradient():
                    self._gradient(each)

    def _calculation(self, calculate: HostOp) -> str:
        operands = [f"({self.names.value(each)})" for each in calculate.operands]
        if calculate.function in OPERATORS:
            return f" {OPERATORS[calculate.function]} ".join(operands)
        return self.source.call(FUNCTIONS[calculate.function], *operands)

    def _assumption(self, assume: Assume) -> None:
        source, condition = self.source, assume.condition
        kind = ReplayAborted if condition.binding_time is BindingTime.VARYING else LateGuardMiss
        fails = f"not {condition.name}" if assume.expected else condition.name
        source.add(f"if {fails}: raise {source.call(kind, source.constant(assume.reason))}")

    def _moves(self, moves: Moves) -> None:
        targets, values = [], []
        for target, origin in moves.moves:
            targets.append(target.name)
            values.append(self.names.value(origin))
            if type(target) is Array and type(origin) is Edge and self.names.has_grad_fn(target):
                targets.append(target.grad_fn_name)
                values.append(self.names.grad_fn(origin))
        self.source.assign(targets, listed(values))
        self._release(self.dead_after[moves])

    def _release(self, arrays: list[Array]) -> None:
        self.source.clear([each.name for each in dict.fromkeys(arrays) if each.constant is None])

    def _is_taped(self, segment: Segment) -> bool:
        return not self.activity.results.isdisjoint(segment.outputs)

    def _arguments(self, segment: Segment) -> list[str]:
        """The list is the replay's only reference to a dead input, so that it can be donated."""
        value = self.names.value
        self.source.add(f"values = [{listed(map(value, segment.arrays))}]")
        self._release(segment.dead)
        numbers, sizes = listed(map(value, segment.numbers)), listed(map(value, segment.sizes))
        return ["values", f"[{numbers}]", f"({sizes})"]

    def _take_outputs(self, segment: Segment, outputs: str) -> None:
        """Of a segment off the tape: an output that needs an autograd node becomes a leaf."""
        self.source.assign([array.name for array in segment.outputs], outputs)
        for array in filter(self.names.has_grad_fn, segment.outputs):
            leaf = self.source.call(segment.leaves.get(array, GradNode))
            self.source.add(f"{array.grad_fn_name} = {leaf}")

    def _taped_segment(self, segment: Segment, *, is_read: bool) -> None:
        source, names = self.source, self.names
        runner = SegmentRunner(segment, self.device, self.clock, None)
        autograd = AutogradRunner(runner, self.activity, self._probe_calls(), is_read)
        stopped = source.constant(STOPPED)
        grad_fns = listed(
            x.grad_fn_name if names.has_grad_fn(x) else stopped for x in segment.arrays
        )
        call = source.call(autograd.run, f"[{grad_fns}]", *self._arguments(segment))
        source.assign(names.targets(segment.outputs), call)

    def _probe_calls(self) -> int | None:
        """How many calls run op by op to see whether a backward pass comes. None is all."""
        if self.activity.runs_backward or not self.front_end.tracks_by_default:
            return None
        tracked = [origin for origin, edge in self.program.arrays.items() if edge.requires_grad]
        has_parameters = any(len(origin.path) > 2 for origin in tracked)  # beyond `args[n]`
        return 1 if has_parameters else 0

    def _gradient(self, gradient: Gradient) -> None:
        source, names = self.source, self.names
        seeds = [f"({names.grad_fn(root)}, {names.tracked(seed)})" for root, seed in gradient.seeds]
        zeros_on = self.device if self.front_end.tracks_by_default else None
        call = source.call(
            support.gradients,
            f"[{listed(seeds)}]",
            f"[{listed(map(names.tracked, gradient.targets))}]",
            f"differentiable={gradient.differentiable}",
            f"retain={gradient.witness.inputs is not None}",
            f"zeros_on={source.constant(zeros_on)}",
        )
        source.assign(names.targets(gradient.results), call)
