"""Run a stage: at once, on a plan that is already bound, or op by op where a tape is wanted."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from sys import getrefcount
from time import perf_counter
from typing import Any, NamedTuple

from jitloom._engine.bounded import BoundedCache
from jitloom._engine.counters import COUNTERS
from jitloom._engine.devices.base import Device, Fault, Run
from jitloom._engine.devices.pool import Memory
from jitloom._engine.devices.settings import SETTINGS
from jitloom._engine.handles.backward import free as free_records
from jitloom._engine.handles.backward import propagate
from jitloom._engine.handles.records import STOPPED, Record, taped
from jitloom._engine.ir.call import Call, call_for
from jitloom._engine.ir.composite import Composite
from jitloom._engine.ir.elementwise import constant
from jitloom._engine.ir.node import ArrayType
from jitloom._engine.ir.reindex import broadcast_to
from jitloom._engine.runtime.flush import flush
from jitloom._engine.runtime.pending import gather
from jitloom._engine.runtime.plans import Binding, Wiring
from jitloom._engine.runtime.transfer import move
from jitloom._engine.runtime.turns import in_turns, only_planning, waiting_values
from jitloom._engine.runtime.value import WEAK_TYPES, Value, computed, is_virtual, number, record
from jitloom._engine.runtime.watching import WATCHERS, PlanRun, watched
from jitloom.static._program.instructions import Array, Edge, Step, Unread
from jitloom.static._program.numbers import Nature, Number, replace_numbers
from jitloom.static._replay.stages import ShapeSurpriseError, Stage
from jitloom.static._replay.tape import Tape
from jitloom.static._tracing.shapes import with_sizes

_ORDER = attrgetter("order")
_IN_THE_LIST = (lambda values: getrefcount(values[0]))([object()])
MAX_BINDINGS = 256


class Abandoned(Exception):  # noqa: N818
    """A replay cannot go on. It has changed nothing, so the function can be run in its place."""


class Mismatch(Abandoned):
    """The cause was known at the call, so another capture would do."""


@dataclass
class Clock:
    seconds: float = 0.0


class _Bound(NamedTuple):
    run: Run
    binding: Binding
    call: Call
    layouts: list[tuple[ArrayType, Any]]
    collectives: list[tuple[Call, Any]]


class Direct:
    """`overwritten` inputs are held by a cell that is about to be given another value."""

    def __init__(
        self, stage: Stage, device: Device, clock: Clock, overwritten: set[Array] | None
    ) -> None:
        self.stage, self.device, self.clock = stage, device, clock
        self.site = stage.steps[0].site
        sizes = {_bulk(array) for array in stage.outputs}
        self.spare = [
            (n, _IN_THE_LIST + (array in overwritten))
            for n, array in enumerate(stage.arrays)
            if overwritten is not None and array in stage.spent and _bulk(array) in sizes
        ]
        """The inputs that an output might be written over, and their counts if they are free."""
        self._calls: BoundedCache[tuple[int, ...], Call | str] = BoundedCache(4 * MAX_BINDINGS)
        self._bound: BoundedCache[Any, _Bound] = BoundedCache(MAX_BINDINGS)

    def call(self, sizes: tuple[int, ...]) -> Call:
        stage, found = self.stage, self._calls.get(sizes)
        if found is None:
            size_of = dict(zip(stage.sizes, sizes, strict=True)).__getitem__
            types = [with_sizes(array.type, size_of) for array in stage.arrays]
            types += [WEAK_TYPES[type(each.hint)] for each in stage.numbers]
            try:
                found = call_for(stage.op, tuple(types), (("sizes", sizes),))
            except (ShapeSurpriseError, ValueError, IndexError, ArithmeticError) as error:
                found = f"its sizes do not suit the capture: {error}"
            self._calls.put(sizes, found)
        if isinstance(found, str):
            is_known = all(size.nature is not Nature.VARYING for size in stage.sizes)
            raise (Mismatch if is_known else Abandoned)(found)
        return found

    def run(
        self, values: list[Value], numbers: list[Any], sizes: tuple[int, ...], done: list[Value]
    ) -> list[Value]:
        """Add the outputs to `done`, as soon as an input may have been overwritten."""
        if self.stage.collectives:
            flush(waiting_values())
        try:
            orders = tuple(map(_ORDER, values))
        except AttributeError:  # only a computed value has one
            flush(values)
            orders = tuple(map(_ORDER, values))
        free = tuple([n for n, count in self.spare if getrefcount(values[n]) == count])
        key, device = (orders, free, sizes, SETTINGS.plan_key), self.device
        bound = self._bound.get(key)
        if bound is None:
            call = self.call(sizes)
            if call.forwarded is not None:
                done += [values[n] for n in call.forwarded]  # type: ignore[index]
                return done
            bound = self._bound.put(key, self._bind(call, orders, free, sizes))
        run, binding, call, layouts, collectives = bound
        inputs = [x.memory if x.device is device else move(x, device) for x in values] + numbers
        if not call.uses_all:
            inputs = [inputs[n] for n in call.used]

        def commit(results: list[Memory]) -> None:
            made = []
            for memory, (type, order) in zip(results, layouts, strict=True):
                made.append(value := Value(None, (), type, device, self.site))
                value.memory, value.order = memory, order
            done[:] = made  # all or nothing, since an interrupt makes the device call again

        COUNTERS.flushes += 1
        if WATCHERS.of_runs:
            origins = [(call, self.site)] * (1 + len(layouts))
            run = watched(run, PlanRun(device, binding.plan, binding.sizes, origins))
        if collectives:
            run = in_turns(run, collectives, device)
        try:
            run(inputs, commit)
        except Fault as fault:
            raise Abandoned(f"an {fault}") from None
        return done

    def _bind(
        self, call: Call, orders: tuple[Any, ...], free: tuple[int, ...], sizes: tuple[int, ...]
    ) -> _Bound:
        start, device = perf_counter(), self.device
        all_orders = [*orders, *[()] * len(self.stage.numbers)]
        pairs: Any = zip(call.operands, all_orders, strict=True)
        with only_planning():
            inputs = [computed(None, a, b, device) for a, b in pairs]
            outputs = record(call, inputs, device, self.site)
        pending = gather(outputs)
        wanted = range(1, len(pending.calls))
        kept = [~n for n, position in enumerate(call.used) if position not in free]
        binding = Wiring(pending).bind(pending, device, wanted, [*wanted, *kept])
        run = binding.plan.bind(binding.sizes)
        self.clock.seconds += perf_counter() - start
        layouts: Any = zip(call.outputs, binding.plan.orders, strict=True)
        size_of = dict(zip(self.stage.sizes, sizes, strict=True)).__getitem__
        collectives = [(_call_at(step, size_of), step.site) for step in self.stage.collectives]
        return _Bound(run, binding, call, list(layouts), collectives)


def _call_at(step: Step, size_of: Callable[[Number], int]) -> Call:
    call = step.call
    if not step.sizes():
        return call
    types = tuple([each and with_sizes(each, size_of) for each in call.operands])
    return call_for(call.op, types, replace_numbers(call.attributes, size_of))


def _bulk(array: Array) -> Any:
    """Equal for arrays that may take the same bytes."""
    type = array.type
    is_fixed = all(size.__class__ is int and not isinstance(size, Number) for size in type.shape)
    return type.dtype.itemsize, type.size if is_fixed else None


class Taped:
    """For a stage whose outputs may be differentiated later.

    Op by op, the tape is the very one that lazy execution makes, so a backward pass shares its
    flush and its activations with the forward pass. As long as no backward pass comes, the stage
    runs at once instead, and leaves a record from which a gradient would compute it again.
    """

    def __init__(self, direct: Direct, tape: Tape, trials: int | None, is_read: bool) -> None:
        self.direct, self.tape, self.is_read = direct, tape, is_read
        self.stage = stage = direct.stage
        made = {array for step in stage.steps for array in step.outputs}
        has_inner_target = any(
            edge.array in made and edge.array in tape.visible
            for step in stage.steps
            for edge in self._flowing(step)
        )
        # A gradient of the whole stage would repeat its collectives.
        self.trials = None if has_inner_target or stage.collectives else trials
        """How many more calls run op by op to see whether a backward pass comes. None is all."""
        self._sensor = Composite(lambda x: x, name="identity")
        self._scripts: BoundedCache[tuple[int, ...], list[Any]] = BoundedCache(MAX_BINDINGS)
        self._slots = {each: n for n, each in enumerate([*stage.arrays, *stage.numbers])}
        self._leaves = {
            step.outputs[0]: type(step.records[0]) for step in stage.steps if step.starts_history
        }

    def _flowing(self, step: Step) -> list[Edge]:
        if self.tape.results.isdisjoint(step.outputs):
            return []
        edges = [each for each in step.operands if type(each) is Edge]
        return [edge for edge in edges if edge.flows and edge.array in self.tape.arrays]

    def run(
        self,
        values: list[Value],
        histories: list[Record],
        numbers: list[Any],
        sizes: tuple[int, ...],
    ) -> list[Any]:
        """The outputs' values, and then their records."""
        device = self.direct.device
        if self.trials is not None:
            if self._sensor.is_differentiated or self.stage.op.is_differentiated:
                self.trials = None
            elif self.trials:
                self.trials -= 1
                return self._sensed(self._op_by_op(values, histories, numbers, sizes))
            else:
                outputs = self.direct.run(values, numbers, sizes, [])
                if numbers:
                    values += [number(each, device) for each in numbers]
                    histories += [STOPPED] * len(numbers)
                return outputs + self._records(self.direct.call(sizes), histories, values, outputs)
        return self._op_by_op(values, histories, numbers, sizes)

    def _records(self, call: Call, parents: Any, inputs: Any, outputs: list[Value]) -> list[Any]:
        """Each output has a step of its own, so that freeing one leaves the others whole."""
        found = []
        for position, array in enumerate(self.stage.outputs):
            if array not in self.tape.results:
                found.append(self._leaves.get(array, Record)())
            else:
                step = Record(call, parents, inputs, outputs)
                found.append(step if len(outputs) == 1 else Record(position, (step,)))
        return found

    def _sensed(self, found: list[Any]) -> list[Any]:
        count = len(self.stage.outputs)
        for n, array in enumerate(self.stage.outputs):
            if array in self.tape.results:
                call, value = call_for(self._sensor, (found[n].type,), ()), found[n : n + 1]
                (found[count + n],) = taped(call, [found[count + n]], value, value)
        return found

    def _op_by_op(
        self, values: list[Any], histories: list[Record], numbers: list[Any], sizes: tuple[int, ...]
    ) -> list[Any]:
        device = self.direct.device
        script, constants, outputs = self._scripts.get(sizes) or self._scripts.put(
            sizes, self._script(sizes)
        )
        values += [*[number(each, device) for each in numbers], *constants]
        histories += [STOPPED] * (len(values) - len(histories))
        for call, site, operands, parents, leaf in script:
            inputs = [values[n] for n in operands]
            values += (made := record(call, inputs, device, site))
            if parents is None:
                histories += [leaf()] if leaf else [STOPPED] * len(made)
            else:
                behind = [STOPPED if n is None else histories[n] for n in parents]
                histories += taped(call, behind, inputs, made)
        found = [values[n] for n in outputs] + [histories[n] for n in outputs]
        values.clear()
        if self.is_read:  # all at once, or each later read would compute the stage again
            histories.clear()
            flush([value for value in found[: len(outputs)] if not is_virtual(value)])
        return found

    def _script(self, sizes: tuple[int, ...]) -> list[Any]:
        """Each step's call, with the positions of its operands in one growing list."""
        stage, device = self.stage, self.direct.device
        if sizes:
            self.direct.call(sizes)  # which checks the shapes
        size_of: Callable[[Number], int] = dict(zip(stage.sizes, sizes, strict=True)).__getitem__
        slots: dict[Any, int] = dict(self._slots)
        constants: list[Value | None] = []
        for step in stage.steps:
            for n, each in enumerate(step.operands):
                if type(each) not in (Edge, Number):
                    slots[step, n] = len(slots)
                    constants.append(_constant(each, size_of, device))
        script, count = [], len(slots)
        for step in stage.steps:
            call, flowing = _call_at(step, size_of), self._flowing(step)
            keys = [
                x.array if type(x) is Edge else x if type(x) is Number else (step, n)
                for n, x in enumerate(step.operands)
            ]
            operands = [slots[key] for key in keys]
            parents = [
                slot if type(each) is Edge and each in flowing else None
                for slot, each in zip(operands, step.operands, strict=True)
            ]
            is_leaf = step.starts_history and step.outputs[0] in self.tape.arrays
            leaf = self._leaves[step.outputs[0]] if is_leaf else None
            if not flowing and not leaf and step.records and len(step.outputs) == 1:
                leaf = Record if step.outputs[0] in self.tape.arrays else None
            is_taped = flowing or (not leaf and not self.tape.arrays.isdisjoint(step.outputs))
            script.append((call, step.site, operands, parents if is_taped else None, leaf))
            slots |= {array: count + n for n, array in enumerate(step.outputs)}
            count += len(step.outputs)
        return [script, constants, [slots[array] for array in stage.outputs]]


def _constant(operand: Any, size_of: Callable[[Number], int], device: Device) -> Value | None:
    if type(operand) is Unread:
        call = call_for(_blank, (), (("type", with_sizes(operand.type, size_of)),))
        return record(call, [], device, None)[0]  # type: ignore[no-any-return]
    return None if operand is None else number(operand, device)


def _blank_body(*, type: ArrayType) -> Any:
    return broadcast_to(constant(0, type.dtype), type.shape)


_blank = Composite(_blank_body, name="zeros")


def element(value: Value) -> Any:
    if value.call is not None:
        flush([value])
    return value.device.read(value.memory, value.type.dtype, 1).item()


def gradients(
    seeds: Sequence[tuple[Record, tuple[Value, Record]]],
    targets: Sequence[tuple[Value, Record]],
    differentiable: bool,
    retain: bool,
    zeros: Device | None,
) -> list[Any]:
    """Their values and then their records. `zeros` is where those are made that have no path."""
    wanted = {history for _, history in targets if not history.stopped}
    live = [(root, seed) for root, seed in seeds if not root.stopped]
    found, path = propagate(live, wanted, differentiable=differentiable)
    if not retain:
        free_records(path)
    results = []
    for value, history in targets:
        if history not in found and zeros is None:
            raise Abandoned("the loss does not reach a parameter on this path")
        results.append(found.get(history) or (_constant(Unread(value.type), int, zeros), STOPPED))  # type: ignore[arg-type]
    return [each[0] for each in results] + [each[1] for each in results]
