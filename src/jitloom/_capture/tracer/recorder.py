"""The program builder: calculations on symbolic numbers, and the ops that the engine records."""

from __future__ import annotations

from bisect import bisect_right
from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import count
from types import CodeType, FunctionType
from typing import Any, NamedTuple, Protocol

from jitloom._capture.program.instructions import (
    Array,
    Assume,
    Block,
    Edge,
    Gradient,
    HostOp,
    Instruction,
    Item,
    Op,
    Unread,
    Warn,
)
from jitloom._capture.program.numbers import (
    FUNCTIONS,
    BindingTime,
    Condition,
    DynamicCall,
    Host,
    Number,
    hint_of,
    is_same,
    numbers_in,
    replace_numbers,
)
from jitloom._capture.tracer.shape_env import ShapeEnv
from jitloom._engine.ir.autodiff import WithGradient
from jitloom._engine.ir.call import Call, call_for
from jitloom._engine.ir.capture import GraphBreak
from jitloom._engine.ir.composite import Attributes, Composite, OperandTypes, composite
from jitloom._engine.ir.dtypes import Scalar
from jitloom._engine.ir.node import ArrayType, Node
from jitloom._engine.runtime.call_sites import Site
from jitloom._engine.runtime.checks import FAILED
from jitloom._engine.runtime.value import Value, next_serial
from jitloom._engine.tensor.context import PLACEMENT
from jitloom._engine.tensor.tape import STOPPED, GradNode, Leaf, Tracked, ancestry

_NEUTRAL = {"add": 0, "mul": 1}
_FALLIBLE = frozenset(
    """truediv floordiv mod pow int round floor ceil trunc sqrt exp log log2 log10 log1p""".split()  # noqa: SIM905
)
_OF_EQUAL_INTS = {"eq": True, "le": True, "ge": True, "ne": False, "lt": False, "gt": False}


class CallFrame(Protocol):
    """What the recorder needs of an interpreter frame, to attribute ops and errors to a line."""

    function: FunctionType
    code: CodeType
    line: int
    is_library: bool
    is_user_code: bool


@lru_cache(maxsize=4096)
def _site_of(code: CodeType, line: int) -> Site | None:
    for start, _, own in code.co_lines():
        if own == line:
            return code, start
    inner = (_site_of(each, line) for each in code.co_consts if isinstance(each, CodeType))
    return next(filter(None, inner), None)


class BlockBuilder:
    def __init__(self, is_for_saving: bool, item_hint: int) -> None:
        self.is_for_saving, self.item_hint = is_for_saving, item_hint
        self.may_specialize = not is_for_saving
        self._shapes = ShapeEnv()
        self._extents: dict[str, Number] = {}
        self.block: Block = []
        self.frames: list[CallFrame] = []
        """The interpreter's call stack, outermost first."""
        self.next_index = count().__next__
        self.has_numbers = False
        self._known: ChainMap[Any, Any] = ChainMap()
        """Common subexpressions and known conditions, scoped by the open blocks."""
        self._definitions: dict[Number, HostOp] = {}
        self._switches: list[tuple[int, Block]] = [(-1, self.block)]
        """Each change of the insertion block, with the serial at which it happened."""

    def _user_frame(self) -> CallFrame | None:
        own = (frame for frame in reversed(self.frames) if frame.is_user_code)
        return next(own, self.frames[0] if self.frames else None)

    def where(self) -> str:
        frame = self._user_frame()
        if frame is None:
            return "the call"
        callees = self.frames[self.frames.index(frame) + 1 :] if self.is_for_saving else []
        op = next(
            (x.function.__qualname__ for x in callees if "._" not in x.function.__module__), None
        )
        return f"{frame.code.co_filename}:{frame.line}" + (f", in {op}" if op else "")

    def site(self) -> Site | None:
        frame = self._user_frame()
        return None if frame is None else _site_of(frame.code, frame.line)

    def emit(self, instruction: Instruction) -> None:
        self.block.append(instruction)

    @contextmanager
    def emitting_to(self, block: Block) -> Iterator[None]:
        outer, known = self.block, self._known
        self._switch(block)
        self._known = known.new_child()
        try:
            yield
        finally:
            self._switch(outer)
            self._known = known

    def _switch(self, block: Block) -> None:
        self.block = block
        self._switches.append((next_serial(), block))

    def block_at(self, serial: int) -> Block:
        """The insertion block at the time when the engine issued this serial."""
        return self._switches[bisect_right(self._switches, serial, key=lambda s: s[0]) - 1][1]

    def inline(self, block: Block) -> None:
        self.block += block
        self._switches = [(n, self.block if b is block else b) for n, b in self._switches]

    def number(self, hint: Scalar, binding_time: BindingTime) -> Number:
        self.has_numbers = True
        return Number(self.next_index(), hint, binding_time)

    def extent(self, hint: int, binding_time: BindingTime, name: str | None) -> Number:
        """For one that the user has called dynamic. Those of one name are one number."""
        if name is not None and name in self._extents:
            return self._extents[name]
        number = self.number(hint, binding_time)
        if self.is_for_saving:
            self._shapes.add_extent(number)
            self._known[self._shapes.of(number)] = number
        return number if name is None else self._extents.setdefault(name, number)

    def calculate(self, name: str, *operands: Any) -> Any:
        """One of `FUNCTIONS`: its result, or a `Number` if only a replay will know that."""
        function = FUNCTIONS[name]
        numbers = [each for each in operands if type(each) is Number]
        if not numbers:
            return function(*operands)
        if (simpler := _simplified(name, operands)) is not None:
            return simpler
        key: Any = name, *[id(each) if type(each) is Number else repr(each) for each in operands]
        symbolic = self._shapes.operands(operands) if self.is_for_saving else None
        value = None if symbolic is None else self._shapes.evaluate(name, symbolic)
        if isinstance(value, int):
            return value
        key = key if value is None else value
        if key in self._known:
            return self._known[key]
        binding_time = max(each.binding_time for each in numbers)
        try:
            hint = function(*map(hint_of, operands))
        except (ArithmeticError, ValueError):
            if binding_time is BindingTime.GUARDED:  # the hints are true, and so is the error
                return function(*map(self.specialize, operands))
            hint = function(*[x.__class__(1) if type(x) is Number else x for x in operands])
        if type(hint) not in (bool, int, float):
            raise GraphBreak(f"a calculation gives a {type(hint).__name__}")
        if name == "pow" and all(isinstance(each, int) for each in operands):
            self.guard_bool(self.calculate("ge", operands[1], 0))  # or it gives a float
        is_rounded = type(hint) is int and isinstance(operands[0], float)
        if is_rounded and binding_time is BindingTime.VARYING:
            hint = max(hint, self.item_hint)  # it may well be a size, which 1 would fix
        result = self.number(hint, binding_time)
        if symbolic is not None:
            self._shapes.define(result, name, symbolic, value)
        self._definitions[result] = HostOp(result, name, operands)
        self.emit(self._definitions[result])
        if name != "choose":  # which is also applied, before a loop, to what the loop changes
            self._known[key] = result
        return result

    def keep_for_its_error(self, result: Any) -> None:
        """A calculation that raises must do so even if its result is not used."""
        definition = self._definitions.get(result) if type(result) is Number else None
        if definition is not None and definition.function in _FALLIBLE:
            definition.may_raise = True

    def _without_negation(self, condition: Number) -> tuple[Number, bool]:
        """`x`, if the condition is `not x`, and whether it is negated an odd number of times."""
        op = self._definitions.get(condition)
        if op is None or op.function != "not" or type(operand := op.operands[0]) is not Number:
            return condition, False
        inner, is_negated = self._without_negation(operand)
        return inner, not is_negated

    def learn(self, condition: Number, outcome: bool) -> None:
        inner, is_negated = self._without_negation(condition)
        self._known[id(inner)] = outcome != is_negated

    def known(self, condition: Number) -> bool | None:
        inner, is_negated = self._without_negation(condition)
        return self._known[id(inner)] != is_negated if id(inner) in self._known else None

    def decide(self, value: Host) -> Condition:
        """The truth of `value`: a bool if it is known or can be guarded, and else a `Number`."""
        condition = self.calculate("bool", value)
        if type(condition) is not Number:
            return bool(condition)
        if (outcome := self.known(condition)) is not None:
            return outcome
        if self._is_oblivious_to(condition):
            return bool(condition.hint)
        is_guarded = condition.binding_time is BindingTime.GUARDED
        return self.guard_bool(condition) if is_guarded else condition

    def _is_oblivious_to(self, condition: Number) -> bool:
        if not self.is_for_saving or condition.binding_time is BindingTime.VARYING:
            return False
        return any(hasattr(frame.function, "_is_size_oblivious") for frame in self.frames)

    def guard_bool(self, value: Host) -> bool:
        """The truth of `value` in this call, with a guard that a replay finds the same."""
        condition = self.calculate("bool", value)
        if type(condition) is not Number:
            return bool(condition)
        if self.known(condition) is None:
            reason = f"a size or a number that is used at {self.where()} has changed"
            self.assume(Assume(condition, bool(condition.hint), reason))
        return bool(self.known(condition))

    def assume(self, assumption: Assume) -> None:
        self.emit(assumption)
        self.learn(assumption.condition, assumption.expected)

    def specialize(self, value: Any) -> Any:
        """The hint of a symbolic number, with a guard that a replay finds the same."""
        if type(value) is not Number:
            return value
        if value.binding_time is BindingTime.VARYING:
            raise GraphBreak("Python needs the value of a number that depends on data")
        is_guarded_test = type(value.hint) is bool and value.binding_time is BindingTime.GUARDED
        if not (self.may_specialize or is_guarded_test):
            raise GraphBreak("Python needs the value of an extent that may vary")
        test = "same" if type(value.hint) is float else "eq"
        self.guard_bool(self.calculate(test, value, value.hint))
        return value.hint


def _simplified(name: str, operands: tuple[Any, ...]) -> Any:
    """The result, if an algebraic identity gives it. Otherwise None."""
    first, last = operands[0], operands[-1]
    if len(operands) == 1 and name == first.__class__.__name__:
        return first
    if len(operands) == 2 and first.__class__ is int and last.__class__ is int:
        if first is last and name in _OF_EQUAL_INTS:
            return _OF_EQUAL_INTS[name]
        if name in _NEUTRAL and any(is_same(each, _NEUTRAL[name]) for each in operands):
            return next(each for each in operands if type(each) is Number)
    return None


@composite
def first(x: Node, *others: Node) -> Node:
    return x


@composite
def with_grad_fn_of(x: Node, node: Node) -> Node:
    return Node(WithGradient(lambda grad, out, _: (grad,)), (x, node), x.type)


def opaque_grad_fn(*parents: GradNode) -> GradNode:
    """Stands for a grad_fn that only a replay knows."""

    def rule(_: object) -> Any:
        raise GraphBreak("a gradient leaves the function through the grad_fn of an input")

    return GradNode(rule, [parent for parent in parents if not parent.stopped])


def _dropped(gradients: Any) -> Any:
    raise AssertionError("A replay calls no rule in Python.")


class BackwardPass(NamedTuple):
    """A backward pass inside the function."""

    behind: set[GradNode]
    """The autograd nodes behind its roots."""
    targets: list[GradNode] | None
    """None if it is for every leaf."""


class Recorder(BlockBuilder):
    # Callbacks into the trace, which sets them.
    draw: Callable[..., tuple[Any, Any]]
    """Stands in for `Generator.take`."""
    will_mutate: Callable[[Any], None]
    call_back: Callable[[Any, Any], Any]
    """Calls a hook, or a gradient's rule in Python, for the backward walk."""

    def __init__(self, is_for_saving: bool, item_hint: int) -> None:
        super().__init__(is_for_saving, item_hint)
        self.device = PLACEMENT.device
        self.open_branches: list[int] = []
        """The serial at which each began."""
        self.handlers = 0
        """How many `try` blocks are open."""
        self.saw_small_size = False
        """Whether a size that varies was taken for 0 or 1, which may have fixed a shape."""
        self.phis: dict[GradNode, bool] = {}
        """The grad_fns of phis, each with whether it is loop-carried."""
        self.passes: list[BackwardPass] = []
        self._start = next_serial()
        self._arrays: dict[Value, Array] = {}
        self._grad_fns: dict[GradNode, tuple[Value, Array]] = {}
        self._outputs: dict[tuple[GradNode, int], GradNode] = {}
        """Of each op with several outputs. A derivative that reads one makes a twin of it."""
        self._latest: tuple[Call, Op, Sequence[Any]] | None = None
        """The op that was last recorded, which the engine may be about to tape."""

    # Called by the engine

    def warn(self, message: str) -> None:
        frame = self._user_frame()
        warning = Warn(message, "<to_static>", 1, {"__name__": "jitloom"})
        if frame is not None:
            warning = Warn(message, frame.code.co_filename, frame.line, frame.function.__globals__)
        if self.is_for_saving:
            warning.give()
        else:
            self.emit(warning)

    def symbolic_call(
        self, op: Composite[..., Any], operands: OperandTypes, attributes: Attributes
    ) -> Call | None:
        shapes = [each.shape for each in operands if each]
        if not (numbers := numbers_in((attributes, *shapes))):
            return None
        self.saw_small_size |= any(
            n.binding_time is BindingTime.VARYING and abs(n.hint) < 2 for n in numbers
        )

        def as_size(number: Number) -> Any:
            return number if type(number.hint) is int else self.specialize(number)

        attributes = tuple(
            (k, replace_numbers(v, as_size if k in op.sizes else self.specialize))
            for k, v in attributes
        )
        if not numbers_in((attributes, *shapes)):
            return call_for(op, operands, attributes)
        try:
            return DynamicCall(op, operands, attributes, self.calculate)
        except Exception as error:
            if self.is_for_saving:
                raise GraphBreak(f"{op} fails: {error}".rstrip(".")) from error
            if self.handlers:
                raise GraphBreak(f"{op} may fail at some sizes, inside `try`") from error
            raise

    def recorded(self, call: Call, operands: Sequence[Any], outputs: Sequence[Any]) -> None:
        if PLACEMENT.device is not self.device:
            raise GraphBreak("it changes the device")
        for value in filter(None, outputs):
            value.status = FAILED  # so that no later flush takes it for pending work
        op = self._emit_op(call, self._operands(call, operands, ()))
        for value, array in zip(outputs, op.outputs, strict=True):
            if array is not None:
                self._arrays[value] = array
        self._latest = call, op, outputs

    def taped(
        self,
        call: Call,
        parents: Sequence[GradNode],
        inputs: Sequence[Any],
        grad_fns: list[GradNode],
    ) -> None:
        operands = self._operands(call, inputs, parents)
        latest, self._latest = self._latest, None
        if latest is not None and latest[0] is call and call.forwarded is None:
            _, op, values = latest
            # An operand's leaf may have been emitted after the op.
            position = next(n for n in reversed(range(len(self.block))) if self.block[n] is op)
            self.block.append(self.block.pop(position))
            op.operands = operands
        else:
            op = self._emit_op(call, operands)
            values = [None if n is None else inputs[n] for n in call.forwarded or (0,)]
        op.grad_fns = grad_fns
        may_be_stopped = all(map(self.may_be_stopped, parents))
        may_be_stopped &= not all(parent.stopped for parent in parents)
        for value, array, grad_fn in zip(values, op.outputs, grad_fns, strict=True):
            if array is not None and grad_fn is not STOPPED:
                self._grad_fns[grad_fn] = value, array
                array.may_be_stopped = may_be_stopped
                if type(grad_fn.step) is int:
                    self._outputs[grad_fn.parents[0], grad_fn.step] = grad_fn

    def rebinding(self, tensor: object, value: Value) -> None:
        """The trace finds the writes to its tensors when it ends."""

    def knows(self, value: Value) -> bool:
        return value in self._arrays

    def saved(self, who: str, grad_fn: GradNode, values: Sequence[Value]) -> None:
        if grad_fn in self._grad_fns:
            arrays = filter(None, map(self._arrays.get, values))
            self._grad_fns[grad_fn][1].saves = tuple([(who, array) for array in arrays])

    def propagate(
        self,
        seeds: Sequence[tuple[GradNode, Tracked]],
        wanted: Collection[GradNode] | None,
        *,
        differentiable: bool,
    ) -> tuple[dict[GradNode, Tracked], list[GradNode]] | None:
        """None lets the engine walk the tape, and so record the backward pass op by op."""
        behind = ancestry([root for root, _ in seeds])
        asked = {each for each in behind if type(each) is Leaf} if wanted is None else set(wanted)
        targets = [grad_fn for grad_fn in behind if grad_fn in asked]
        self.passes.append(BackwardPass(set(behind), None if wanted is None else list(wanted)))
        if self._crosses_a_phi(behind, targets):
            return self._gradient_in_replay(seeds, targets, differentiable)
        for grad_fn in behind:
            if self.open_branches and grad_fn.serial < self.open_branches[-1]:
                self.will_mutate(grad_fn)  # the other arm needs it, even if this one frees it
        return None

    def _crosses_a_phi(self, behind: list[GradNode], targets: list[GradNode]) -> bool:
        active = set(targets)
        for grad_fn in behind:
            if not active.isdisjoint(grad_fn.parents):
                active.add(grad_fn)
        # What a loop carries may gain parents once its iteration has ended.
        return any(self.phis[each] or each in active for each in behind if each in self.phis)

    def _gradient_in_replay(
        self,
        seeds: Sequence[tuple[GradNode, Tracked]],
        targets: list[GradNode],
        differentiable: bool,
    ) -> tuple[dict[GradNode, Tracked], list[GradNode]]:
        roots = [(self._grad_edge(root), self.edge(*seed)) for root, seed in seeds]
        edges = [self._grad_edge(target) for target in targets]
        found = [self.placeholder(edge.array.type) for edge in edges]
        gradient = Gradient(roots, edges, [array for _, array in found], differentiable, GradNode())
        self.emit(gradient)
        grads: dict[GradNode, Tracked] = {}
        for target, (value, array) in zip(targets, found, strict=True):
            grad_fn = opaque_grad_fn(*[root for root, _ in seeds]) if differentiable else STOPPED
            grads[target] = value, self.add_phi(grad_fn, value, array, is_carried=True)
        return grads, [gradient.witness]

    # Variables

    def placeholder(self, type: ArrayType, problem: str = "") -> tuple[Value, Array]:
        value = Value(None, (), type, self.device, None)
        self._arrays[value] = array = Array(self.next_index(), type, problem=problem)
        return value, array

    def name_grad_fn(self, grad_fn: GradNode, value: Value, array: Array) -> None:
        if not grad_fn.stopped:
            self._grad_fns[grad_fn] = value, array

    def add_phi(
        self, grad_fn: GradNode, value: Value, array: Array, *, is_carried: bool
    ) -> GradNode:
        self.name_grad_fn(grad_fn, value, array)
        if not grad_fn.stopped:
            self.phis[grad_fn] = is_carried
        return grad_fn

    def may_be_stopped(self, grad_fn: GradNode) -> bool:
        """Whether its gradient is stopped on some path."""
        named = self._grad_fns.get(grad_fn)
        return grad_fn.stopped or (named is not None and named[1].may_be_stopped)

    def is_partly_stopped(self, grad_fn: GradNode) -> bool:
        return not grad_fn.stopped and self.may_be_stopped(grad_fn)

    def read(self, value: Value) -> Number:
        dtype = value.type.dtype
        hint = 1.0 if dtype.is_float else self.item_hint if dtype.is_integer else True
        number = self.number(hint, BindingTime.VARYING)
        self.emit(Item(number, self.edge(value, STOPPED).array))
        return number

    def edge(self, value: Value, grad_fn: GradNode) -> Edge:
        """An operand that has the elements of `value`, and whose gradient goes to `grad_fn`."""
        array = self._array_of(value)
        if array is None:
            raise GraphBreak("it reaches a tensor in a way that cannot be guarded")
        if grad_fn.stopped:
            return Edge(array, STOPPED)
        if type(grad_fn.step) is int and grad_fn not in self._grad_fns:
            grad_fn = self._outputs.get((grad_fn.parents[0], grad_fn.step), grad_fn)
        if grad_fn not in self._grad_fns:
            self._name_new_grad_fn(value, array, grad_fn)
        own_value, own = self._grad_fns[grad_fn]
        if own_value is value:
            return Edge(own, grad_fn)
        call = call_for(with_grad_fn_of, (array.type, own.type), ())
        both = Array(self.next_index(), array.type, may_be_stopped=own.may_be_stopped)
        operands = [Edge(array, STOPPED), Edge(own, grad_fn)]
        self.emit(Op(call, operands, [both], self.site(), [grad_fn]))
        return Edge(both, grad_fn)

    def check_late_stops(self) -> None:
        """Stopping a node acts on its earlier uses, but must not reach a finished backward pass."""
        if self.phis and any(each.stopped for one in self.passes for each in one.behind):
            raise GraphBreak("it stops a gradient that has already been taken through a branch")

    def close(self) -> None:
        """Detach the captured values from their calls, so that no flush takes them for pending."""
        for value in self._arrays:
            value.call, value.args = None, ()

    def drop_python(self) -> None:
        """Drop hooks and rules, which would keep the capture and the call's arguments alive."""
        for grad_fn in ancestry(self._grad_fns):
            if grad_fn.hook is not None:
                grad_fn.hook = _dropped
            if not isinstance(grad_fn.step, Call | int | None):
                grad_fn.step, grad_fn.inputs = _dropped, grad_fn.inputs and ()

    def _name_new_grad_fn(self, value: Value, array: Array, grad_fn: GradNode) -> None:
        """A leaf or a Python gradient rule is first seen at a use, which may be inside a branch."""
        behind = grad_fn.parents[0].parents if type(grad_fn.step) is int else grad_fn.parents
        parents = [self._grad_edge(each) for each in behind if each in self._grad_fns]
        call = call_for(first, (array.type, *[each.array.type for each in parents]), ())
        own = Array(self.next_index(), array.type)
        op = Op(call, [Edge(array, STOPPED), *parents], [own], self.site(), [grad_fn])
        op.has_python_gradient = grad_fn.step is not None
        op.creates_leaf = grad_fn.step is None
        self.block_at(max(grad_fn.serial, value.serial)).append(op)
        self._grad_fns[grad_fn] = value, own

    def _grad_edge(self, grad_fn: GradNode) -> Edge:
        if type(grad_fn.step) is int and grad_fn not in self._grad_fns:
            grad_fn = self._outputs.get((grad_fn.parents[0], grad_fn.step), grad_fn)
        if grad_fn not in self._grad_fns:
            raise GraphBreak("a gradient that is written in Python meets a branch or a loop")
        return Edge(self._grad_fns[grad_fn][1], grad_fn)

    def _array_of(self, value: Value) -> Array | None:
        array = self._arrays.get(value)
        if array is None and value.serial > self._start and hasattr(value, "memory"):
            self._arrays[value] = array = Array(self.next_index(), value.type, constant=value)
        return array

    def _operands(
        self, call: Call, values: Sequence[Any], parents: Sequence[GradNode]
    ) -> list[Any]:
        return [
            self._operand(value, parents[n] if parents else STOPPED, is_read=n in call.used)
            for n, value in enumerate(values)
        ]

    def _operand(self, value: Value | None, grad_fn: GradNode, *, is_read: bool) -> Any:
        if value is None:
            return None
        if value.type.weak and value not in self._arrays:
            return value.memory
        # Of some operands the tape has kept only the type.
        has_elements = value in self._arrays or value.call is not None or hasattr(value, "memory")
        # A leaf that is made of `vmap`'s slices has no array here.
        is_absent = type(grad_fn) is Leaf and grad_fn not in self._grad_fns and not has_elements
        if (grad_fn.stopped or is_absent) and not (is_read and has_elements):
            return Unread(value.type)
        return self.edge(value, grad_fn) if has_elements else self._grad_edge(grad_fn)

    def _emit_op(self, call: Call, operands: list[Any]) -> Op:
        outputs = [Array(self.next_index(), each) if each else None for each in call.outputs]
        self.emit(op := Op(call, operands, outputs, self.site()))
        return op
