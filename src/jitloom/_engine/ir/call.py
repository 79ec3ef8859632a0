"""A composite applied to operands of known types: all that recording needs to know of it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, Literal, TypeAlias
from weakref import WeakValueDictionary

from jitloom._engine.bounded import BoundedCache
from jitloom._engine.counters import COUNTERS
from jitloom._engine.ir.autodiff import WithGradient
from jitloom._engine.ir.capture import CAPTURES, capturing
from jitloom._engine.ir.checks import host_checks
from jitloom._engine.ir.collective import Start
from jitloom._engine.ir.composite import Attributes, Body, Composite, OperandTypes, P, R
from jitloom._engine.ir.dtypes import DType
from jitloom._engine.ir.elementwise import (
    ADD,
    CAST,
    DIV,
    MUL,
    NEG,
    SUB,
    WHERE,
    CheckIndex,
    Elementwise,
)
from jitloom._engine.ir.node import ArrayType, Constant, Node, Parameter, Stored
from jitloom._engine.ir.reindex import Reindex, ReindexReduce
from jitloom._engine.ir.sizes import SizeCache, compile_sizes
from jitloom._engine.purity import intrinsic, opaque

ErasedType: TypeAlias = "tuple[int, DType, bool] | None"
"""A type without its extents: rank, dtype and weakness."""


def erase_shape(type: ArrayType | None) -> ErasedType:
    return None if type is None else type.erased


def restore_shape(erased: ErasedType, extents: Iterator[int]) -> ArrayType | None:
    if erased is None:
        return None
    return ArrayType(islice(extents, erased[0]), erased[1], erased[2])


@dataclass(frozen=True, eq=False)
class CallStructure:
    """A call without its sizes. Equal ones are one object, so they hash by identity."""

    op: Composite[..., Any]
    attributes: Attributes
    operands: tuple[ErasedType, ...]
    used: tuple[int, ...]


_STRUCTURES: WeakValueDictionary[object, CallStructure] = WeakValueDictionary()


_VIEWS: set[Composite[..., Any]] = set()


def as_view(op: Composite[P, R]) -> Composite[P, R]:
    """Declare that its result is another form of its operands, and is never stored unasked."""
    _VIEWS.add(op)
    return op


class _Signature:
    """The shape-erased summary of a trace, which holds for every call that it covers."""

    def __init__(self, erased: tuple[Any, Any, Any], body: Body) -> None:
        types = [None if output is None else output.type for output in body.outputs]
        positions = {
            n: n.primitive.position for n in body.nodes if isinstance(n.primitive, Parameter)
        }
        self.outputs = [erase_shape(type) for type in types]
        self.has_0d_output = any(type and not type.extents for type in types)
        self.extents = compile_sizes([extent for type in types if type for extent in type.extents])
        self.returns_tuple = body.returns_tuple
        self.used = tuple(sorted(positions.values()))
        operands = erased[2]
        self.uses = [position in self.used for position in range(len(operands))]
        self.unread = [n for n, each in enumerate(operands) if each and not self.uses[n]]
        self.has_floats, self.has_indices = operand_kinds(operands)
        fields = *erased, self.used
        self.structure = _STRUCTURES.setdefault(fields, CallStructure(*fields))
        self.forwarded = self.partly_forwarded = None
        sources = tuple([positions.get(o) if o is not None else None for o in body.outputs])
        if all(output is None or output in positions for output in body.outputs):
            self.forwarded = sources
        elif any(each is not None for each in sources):
            self.partly_forwarded = sources
        self.kind = "view" if erased[0] in _VIEWS else _kind(body.nodes)
        self.is_scatter = self.kind == "other" and _is_scatter(body)
        self.is_linear = _is_linear(body.nodes)
        self.start = start_in(body)
        self.checks = host_checks(body.nodes)
        self.moves = body.nodes if _casts_and_moves(body) else None


def operand_kinds(operands: Iterable[ErasedType]) -> tuple[bool, bool]:
    """Whether there is an array of floats among them, and whether there is one of another dtype."""
    are_floats = {each[1].is_float for each in operands if each and not each[2]}
    return True in are_floats, False in are_floats


def _trace(key: tuple[Composite[..., Any], Attributes, Any], vector: list[int]) -> Body:
    COUNTERS.traces += 1
    (op, erased, types), remaining = key, iter(vector)
    symbolic = op.with_sizes(erased, remaining)
    return op.trace(tuple([restore_shape(each, remaining) for each in types]), symbolic)


@opaque
@intrinsic
class Call:
    """Calls are interned, so a plan's key can hold them by identity."""

    __slots__ = (
        "attributes",
        "backward",
        "checks",
        "forwarded",
        "has_0d_output",
        "has_floats",
        "has_indices",
        "is_linear",
        "is_scatter",
        "kind",
        "moves",
        "op",
        "operands",
        "outputs",
        "partly_forwarded",
        "returns_tuple",
        "sizes",
        "start",
        "structure",
        "symbols",
        "used",
        "uses",
        "uses_all",
    )

    def __init__(self, op: Composite[..., Any], operands: OperandTypes, attributes: Attributes):
        erased, sizes = op.erase_sizes(attributes)
        vector, types = sizes.copy(), list[ErasedType]()
        for type in operands:
            types.append(None if type is None else type.erased)
            vector += type.shape if type else ()
        key = op, erased, tuple(types)
        builders = partial(_trace, key), partial(_Signature, key)
        signature, symbols = _SIGNATURES.lookup(key, vector, *builders)
        extents = iter(signature.extents(symbols))
        self.op, self.operands, self.attributes = op, operands, attributes
        self.outputs = tuple([restore_shape(each, extents) for each in signature.outputs])
        self._describe(signature, sizes, symbols)

    @classmethod
    def of_body(
        cls,
        op: Composite[..., Any],
        operands: OperandTypes,
        attributes: Attributes,
        body: Body,
        outputs: Iterable[ArrayType | None],
    ) -> Call:
        """For sizes that are `SymbolicNumber`s, on which the caller has traced `body`."""
        self, (erased, sizes) = cls.__new__(cls), op.erase_sizes(attributes)
        self.op, self.operands, self.attributes = op, operands, attributes
        self.outputs = tuple(outputs)
        self._describe(_Signature((op, erased, tuple(map(erase_shape, operands))), body), sizes, [])
        return self

    def _describe(self, signature: _Signature, sizes: list[int], symbols: list[int]) -> None:
        operands = self.operands
        self.has_0d_output = signature.has_0d_output
        self.has_floats, self.has_indices = signature.has_floats, signature.has_indices
        """As `operand_kinds` gives them."""
        self.returns_tuple = signature.returns_tuple
        self.used = signature.used
        """The operands whose elements are read. Of the others only the type matters."""
        self.uses = signature.uses
        self.uses_all = len(self.used) == len(operands)
        self.forwarded = signature.forwarded
        """If each output is just an operand or None, which one; then nothing needs recording."""
        self.partly_forwarded = signature.partly_forwarded
        """If only some outputs are just an operand: which one, and None for the other outputs."""
        self.kind = signature.kind
        self.is_scatter = signature.is_scatter
        """Whether it only adds elements into zeros at places that it looks up."""
        self.is_linear = signature.is_linear
        """Whether its gradient reads none of its float arrays, nor its outputs."""
        self.start = signature.start
        """Of the collective that it is, if it is one."""
        self.checks = signature.checks
        self.moves = signature.moves
        """Its nodes, with the output last, if they only cast and move elements."""
        self.symbols = symbols
        """The values of the symbols in `checks` and `moves`."""
        self.structure = signature.structure
        for position in signature.unread:
            sizes += operands[position].shape  # type: ignore[union-attr]
        self.sizes = sizes
        """This call's share of a plan's side vector."""
        self.backward: dict[tuple[tuple[bool, ...], tuple[bool, ...]], Call] = {}

    def derivative(self, wanted: tuple[bool, ...], seeded: tuple[bool, ...]) -> Call:
        """The call of `Composite.derivative` that goes with this one."""
        call = self.backward.get((wanted, seeded))
        if call is None:
            seeds = [
                type for type, is_seeded in zip(self.outputs, seeded, strict=True) if is_seeded
            ]
            operands = (*self.operands, *self.outputs, *seeds)
            call = call_for(self.op.derivative(wanted, seeded), operands, self.attributes)
            self.backward[wanted, seeded] = call
        return call


_SIGNATURES: SizeCache[_Signature] = SizeCache(capacity=8192)
CALLS: BoundedCache[tuple[Any, ...], Call] = BoundedCache(capacity=32768)
"""By `(op, attributes, *operand types)`."""


@intrinsic
def call_for(op: Composite[..., Any], operands: OperandTypes, attributes: Attributes) -> Call:
    """Raises if the operands do not suit `op`."""
    key = (op, attributes, *operands)
    call = CALLS.get(key)
    if call is None and CAPTURES and (recorder := capturing()):
        call = recorder.symbolic_call(op, operands, attributes)
    return call or CALLS.put(key, Call(op, operands, attributes))


def start_in(body: Body) -> Start | None:
    return next((n.primitive for n in body.nodes if isinstance(n.primitive, Start)), None)


def _only_moves(node: Node) -> bool:
    if isinstance(node.primitive, Reindex):
        return len(node.args) == 1
    is_scalar_cast = node.primitive is CAST and not node.extents
    return is_scalar_cast or isinstance(node.primitive, Parameter | Constant | WithGradient)


def _casts_and_moves(body: Body) -> bool:
    return not body.returns_tuple and all(n.primitive is CAST or _only_moves(n) for n in body.nodes)


def _kind(nodes: list[Node]) -> Literal["view", "pointwise", "other"]:
    computing = [node for node in nodes if not _only_moves(node)]
    if not computing:
        return "view"
    return "pointwise" if all(isinstance(n.primitive, Elementwise) for n in computing) else "other"


def _is_scatter(body: Body) -> bool:
    """As an embedding's gradient is. Its operands may take element-wise ops and gathers first."""
    simple = Elementwise | CheckIndex | Reindex
    rest = [n for n in body.nodes if not (_only_moves(n) or isinstance(n.primitive, simple))]
    return bool(rest and not body.returns_tuple) and all(
        isinstance(scatter := node.primitive, ReindexReduce)
        and scatter.op in ("add", "or")
        and len(node.args) > 1
        and not scatter.onto
        for node in rest
    )


def _is_linear(nodes: list[Node]) -> bool:
    varying: set[Node] = set()
    for node in nodes:
        primitive, moved = node.primitive, [arg in varying for arg in node.args]
        if isinstance(primitive, WithGradient) and primitive.rule:
            return False
        if isinstance(primitive, Parameter) and node.dtype.is_float and not node.type.weak:
            varying.add(node)
        elif any(moved):
            if isinstance(primitive, ReindexReduce):
                keeps = primitive.op in ("add", "set")
            elif primitive is MUL or primitive is DIV:
                keeps = not all(moved) and (primitive is MUL or moved[0])
            else:
                keeps = isinstance(primitive, Reindex | Stored) or primitive in _LINEAR
            if not (keeps and node.dtype.is_float):
                return False
            varying.add(node)
    return True


_LINEAR = ADD, SUB, NEG, CAST, WHERE
