"""Run a stage whose outputs may be differentiated later."""

from __future__ import annotations

from typing import Any, NamedTuple

from jitloom._engine.bounded import BoundedCache
from jitloom._engine.devices.base import Device
from jitloom._engine.handles.records import STOPPED, Record, taped
from jitloom._engine.ir.call import Call, call_for
from jitloom._engine.ir.composite import Composite
from jitloom._engine.ir.node import ArrayType
from jitloom._engine.runtime.flush import flush
from jitloom._engine.runtime.sites import Site
from jitloom._engine.runtime.value import Value, is_virtual, number, record
from jitloom.static._program.instructions import Edge, Step, Unread
from jitloom.static._program.numbers import Number
from jitloom.static._replay import expanding
from jitloom.static._replay.direct import MAX_BINDINGS, Direct
from jitloom.static._replay.tape import Tape
from jitloom.static._tracing.shapes import call_at, with_sizes

_ZEROS = Composite(expanding.zeros)


def zeros(type: ArrayType, device: Device) -> Value:
    value: Value = record(call_for(_ZEROS, (), (("type", type),)), [], device, None)[0]
    return value


class _Line(NamedTuple):
    """Operands and parents are positions in one list of values, which each line adds to."""

    call: Call
    site: Site | None
    operands: list[int]
    parents: list[int | None] | None
    """None if the outputs are not taped."""
    leaf: type[Record] | None


class _Script(NamedTuple):
    lines: list[_Line]
    constants: list[Value | None]
    outputs: list[int]


class Taped:
    """Op by op, the tape is the very one that lazy execution makes, so a backward pass shares its
    flush and its activations with the forward pass. As long as no backward pass comes, the stage
    runs at once instead, and leaves a record from which a gradient would compute it again.
    """

    def __init__(self, direct: Direct, tape: Tape, trials: int | None, is_read: bool) -> None:
        self.direct, self.tape, self.is_read = direct, tape, is_read
        self.stage = stage = direct.stage
        made = {array for step in stage.steps for array in step.outputs}
        flowing = {edge.array for step in stage.steps for edge in self._flowing(step)}
        # One record for the stage would hide an inner target, and repeat collectives.
        needs_every_op = stage.collectives or flowing & made & tape.visible
        self.trials = None if needs_every_op else trials
        """How many more calls run op by op to see whether a backward pass comes. None is all."""
        self._sensor = Composite(lambda x: x, name="identity")
        self._calls: BoundedCache[tuple[int, ...], Call] = BoundedCache(MAX_BINDINGS)
        self._scripts: BoundedCache[tuple[int, ...], _Script] = BoundedCache(MAX_BINDINGS)
        self._leaves = [
            None if array in tape.results else stage.leaves.get(array, Record)
            for array in stage.outputs
        ]

    def run(
        self,
        values: list[Value],
        histories: list[Record],
        numbers: list[Any],
        sizes: tuple[int, ...],
    ) -> list[Any]:
        """The outputs' values, and then their records."""
        if self.trials is not None and (
            self._sensor.is_differentiated or self.stage.op.is_differentiated
        ):
            self.trials = None
        if self.trials is None:
            return self._op_by_op(values, histories, numbers, sizes)
        if self.trials:
            self.trials -= 1
            return self._sensed(self._op_by_op(values, histories, numbers, sizes))
        outputs = self.direct.run(values, numbers, sizes, [])
        if numbers:
            values += [number(each, self.direct.device) for each in numbers]
            histories += [STOPPED] * len(numbers)
        call = self._calls.get(sizes) or self._whole_call(sizes)
        found: list[Any] = outputs.copy()
        for position, leaf in enumerate(self._leaves):
            # Each output has a step of its own, so that freeing one leaves the others whole.
            step = leaf() if leaf else Record(call, histories, values, outputs)
            found.append(step if leaf or len(outputs) == 1 else Record(position, (step,)))
        return found

    def _whole_call(self, sizes: tuple[int, ...]) -> Call:
        types = tuple(expanding.input_types(self.stage, self.stage.size_of(sizes)))
        return self._calls.put(sizes, call_for(self.stage.op, types, (("sizes", sizes),)))

    def _sensed(self, found: list[Any]) -> list[Any]:
        count = len(self._leaves)
        for n, leaf in enumerate(self._leaves):
            if leaf is None:
                call, value = call_for(self._sensor, (found[n].type,), ()), found[n : n + 1]
                (found[count + n],) = taped(call, [found[count + n]], value, value)
        return found

    def _op_by_op(
        self, values: list[Any], histories: list[Record], numbers: list[Any], sizes: tuple[int, ...]
    ) -> list[Any]:
        device = self.direct.device
        if (script := self._scripts.get(sizes)) is None:
            with self.direct.tracing_at(sizes):
                script = self._scripts.put(sizes, self._script(sizes))
        values += [*[number(each, device) for each in numbers], *script.constants]
        histories += [STOPPED] * (len(values) - len(histories))
        for call, site, operands, parents, leaf in script.lines:
            inputs = [values[n] for n in operands]
            values += (made := record(call, inputs, device, site))
            if parents is None:
                histories += [leaf()] if leaf else [STOPPED] * len(made)
            else:
                behind = [STOPPED if n is None else histories[n] for n in parents]
                histories += taped(call, behind, inputs, made)
        outputs = [values[n] for n in script.outputs]
        found = outputs + [histories[n] for n in script.outputs]
        values.clear()
        if self.is_read:  # all at once, or each later read would compute the stage again
            flush([value for value in outputs if not is_virtual(value)])
        return found

    def _flowing(self, step: Step) -> list[Edge]:
        if self.tape.results.isdisjoint(step.outputs):
            return []
        edges = [each for each in step.operands if type(each) is Edge]
        return [edge for edge in edges if edge.flows and edge.array in self.tape.arrays]

    def _script(self, sizes: tuple[int, ...]) -> _Script:
        stage, device, size_of = self.stage, self.direct.device, self.stage.size_of(sizes)
        slots: dict[Any, int] = {each: n for n, each in enumerate(stage.inputs)}
        constants: list[Value | None] = []
        for step in stage.steps:
            for n, each in enumerate(step.operands):
                if type(each) is Unread:
                    constants.append(zeros(with_sizes(each.type, size_of), device))
                elif type(each) not in (Edge, Number):
                    constants.append(None if each is None else number(each, device))
                else:
                    continue
                slots[step, n] = len(slots)
        lines, count = [], len(slots)
        for step in stage.steps:
            lines.append(line := self._line(step, call_at(step.call, size_of), slots))
            if line.call.outputs != tuple(
                [x and with_sizes(x, size_of) for x in step.call.outputs]
            ):
                raise expanding.ShapeSurpriseError(f"{line.call.op} gives a shape of another form")
            slots |= {array: count + n for n, array in enumerate(step.outputs)}
            count += len(step.outputs)
        return _Script(lines, constants, [slots[array] for array in stage.outputs])

    def _line(self, step: Step, call: Call, slots: dict[Any, int]) -> _Line:
        flowing = self._flowing(step)
        operands = [
            slots[x.array if type(x) is Edge else x if type(x) is Number else (step, n)]
            for n, x in enumerate(step.operands)
        ]
        if not flowing and self.tape.arrays.isdisjoint(step.outputs):
            return _Line(call, step.site, operands, None, None)
        if not flowing and len(step.outputs) == 1:
            leaf = self.stage.leaves.get(step.outputs[0], Record)
            return _Line(call, step.site, operands, None, leaf)
        pairs = zip(operands, step.operands, strict=True)
        parents = [slot if type(x) is Edge and x in flowing else None for slot, x in pairs]
        return _Line(call, step.site, operands, parents, None)
