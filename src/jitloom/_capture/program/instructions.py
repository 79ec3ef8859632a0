"""A program is a block of instructions. Its variables are `Array`s and `Number`s.

Each variable is set in one place, except for phis, which a `Move` on each incoming path sets. A
variable stays readable after its block, on the paths that ran the block.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from jitloom._capture.program.numbers import Host, Number, numbers_in
from jitloom._engine.ir.call import Call
from jitloom._engine.ir.node import ArrayType
from jitloom._engine.runtime.call_sites import Site
from jitloom._engine.runtime.value import Value
from jitloom._engine.tensor.tape import GradNode


@dataclass(eq=False, slots=True)
class Array:
    index: int
    type: ArrayType
    constant: Value | None = None
    problem: str = ""
    """Why its elements are not known, if they are not. It must then turn out to be unused."""
    may_be_stopped: bool = False
    """Whether it has a gradient on some paths only."""
    saves: tuple[tuple[str, Array], ...] = ()
    """What a composed function saves for its gradient, each with that function's name."""

    @property
    def name(self) -> str:
        """In a listing, and in the source of a replay."""
        return f"v{self.index}"

    @property
    def grad_fn_name(self) -> str:
        return f"r{self.index}"


class Edge(NamedTuple):
    """A use of an array, with the autograd node that it had in the capture."""

    array: Array
    grad_fn: GradNode

    @property
    def requires_grad(self) -> bool:
        """Whether gradients pass. Only the end of the capture tells: a stop acts on the past."""
        return not self.grad_fn.stopped

    @property
    def is_detached(self) -> bool:
        return self.array.type.dtype.is_float and not self.requires_grad


class Unread(NamedTuple):
    """An operand of which only the type matters."""

    type: ArrayType


Variable: TypeAlias = Array | Number


class Move(NamedTuple):
    target: Variable
    source: Edge | Host


@dataclass(eq=False)
class Op:
    """One recorded op."""

    call: Call
    operands: list[Any]
    """Each an `Edge`, an `Unread`, a number or None."""
    outputs: list[Array | None]
    site: Site | None
    grad_fns: list[GradNode] = field(default_factory=list)
    """The outputs' autograd nodes, if the op was taped."""
    creates_leaf: bool = False
    has_python_gradient: bool = False
    is_always_run: bool = False
    """Even if nothing reads its outputs."""

    @property
    def may_be_stopped(self) -> bool:
        return any(each is not None and each.may_be_stopped for each in self.outputs)

    def sizes(self) -> list[Number]:
        """The numbers that its attributes and the types of its arrays are written in."""
        types = (*self.call.operands, *self.call.outputs)
        return numbers_in((self.call.attributes, *[each.shape for each in types if each]))


@dataclass(eq=False)
class HostOp:
    """Arithmetic on Python numbers."""

    target: Number
    function: str
    operands: tuple[Host | None, ...]
    may_raise: bool = False
    """Then it runs even if nothing uses its result."""


@dataclass(eq=False)
class Item:
    """The only element of an array."""

    target: Number
    array: Array


@dataclass(eq=False)
class Assume:
    """The replay aborts unless `condition` is `expected`."""

    condition: Number
    expected: bool
    reason: str
    error: BaseException | None = None
    """What the function raises otherwise, if it is to be saved. Its traceback holds the capture."""


@dataclass(eq=False)
class Warn:
    """A warning, given as if from the user's line."""

    message: str
    filename: str
    line: int
    globals: dict[str, Any]
    category: type[Warning] = UserWarning

    def give(self) -> None:
        module, seen = self.globals.get("__name__"), "__warningregistry__"
        registry = self.globals.setdefault(seen, {})
        warnings.warn_explicit(
            self.message, self.category, self.filename, self.line, module, registry
        )


@dataclass(eq=False)
class PythonCall:
    """`function(operands, the outputs' shapes and dtypes)` gives the outputs' values."""

    name: str
    function: Callable[[list[Any], list[Any]], list[Value]]
    operands: list[Edge | Number]
    outputs: list[Array]

    @property
    def reads(self) -> list[Variable]:
        sizes = numbers_in(tuple([each.type.shape for each in self.outputs]))
        return variables_in(*self.operands, *sizes)


@dataclass(eq=False)
class Moves:
    """A parallel copy: all sources are read before any target is written."""

    moves: list[Move]


@dataclass(eq=False)
class If:
    condition: Number
    then: Block
    otherwise: Block


@dataclass(eq=False)
class Loop:
    """A do-while loop. `back_edge` runs between one iteration of `body` and the next."""

    body: Block
    condition: Number
    back_edge: Block


@dataclass(eq=False)
class Gradient:
    """A backward pass through a branch or a loop, whose tape each replay must walk."""

    seeds: list[tuple[Edge, Edge]]
    """Each root, and its gradient."""
    targets: list[Edge]
    results: list[Array]
    differentiable: bool
    witness: GradNode
    """Stood for the nodes that were crossed: if it was freed, so must they be."""


Instruction: TypeAlias = Any
"""One of the classes above or, once ops are grouped, a segment, which has `reads` and `outputs`."""
Block: TypeAlias = list[Instruction]


def walk(block: Block) -> Iterator[Instruction]:
    for instruction in block:
        yield instruction
        if type(instruction) is If:
            yield from walk(instruction.then + instruction.otherwise)
        elif type(instruction) is Loop:
            yield from walk(instruction.body + instruction.back_edge)


def variables_in(*operands: Any) -> list[Variable]:
    found = [each.array if type(each) is Edge else each for each in operands]
    return [each for each in found if type(each) is Array or type(each) is Number]


def reads(instruction: Instruction) -> list[Variable]:
    """Apart from what its blocks read."""
    match instruction:
        case Op():
            return variables_in(*instruction.operands, *instruction.sizes())
        case HostOp():
            return variables_in(*instruction.operands)
        case Item():
            return [instruction.array]
        case Assume() | If() | Loop():
            return [instruction.condition]
        case Moves():
            return variables_in(*[source for _, source in instruction.moves])
        case Gradient():
            seeds = [edge for pair in instruction.seeds for edge in pair]
            return variables_in(*seeds, *instruction.targets)
        case Warn():
            return []
    return list(instruction.reads)


def writes(instruction: Instruction) -> list[Variable]:
    """Apart from what its blocks write."""
    match instruction:
        case HostOp() | Item():
            return [instruction.target]
        case Moves():
            return [target for target, _ in instruction.moves]
        case Gradient():
            return list(instruction.results)
        case Assume() | If() | Loop() | Warn():
            return []
    return variables_in(*instruction.outputs)
