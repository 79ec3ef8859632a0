"""What the C writer and the CUDA writer have in common."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

from jitloom._engine.compiler.nest import Schedule, Store
from jitloom._engine.compiler.terms import Accumulator, Buffer, Check, Indirect, Term
from jitloom._engine.ir.algebra import is_nonnegative
from jitloom._engine.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT64, UINT8, UINT16, DType, Scalar
from jitloom._engine.ir.expr import Atom, Axis, Function, Index, Mask, coefficients, to_infix

INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "and": "&",
    "or": "|",
    "xor": "^",
    "lt": "<",
    "le": "<=",
    "eq": "==",
    "ne": "!=",
}
STORAGE = {BOOL: UINT8, FLOAT16: UINT16, BFLOAT16: UINT16}
"""The dtypes that have another representation in memory than in registers."""
_BITWISE = {"bitand": "&", "bitor": "|", "bitxor": "^"}


class FaultRecord:
    """As an argument: where a kernel reports a failed check."""


class Shifted(NamedTuple):
    """As an argument: the address of an element other than the first."""

    buffer: Buffer
    elements: Index


class FrameSlot(NamedTuple):
    """As an argument: the address of the slot that a cursor's buffer is found through."""

    buffer: Buffer


Argument: TypeAlias = "Buffer | Shifted | FrameSlot | Check | type[FaultRecord] | Index"
Named: TypeAlias = "Buffer | Check | Index"


def short_name(dtype: DType) -> str:
    """f32, i64, u8 and so on: the suffix of a dtype's types and functions in the headers."""
    if dtype in (BOOL, BFLOAT16):
        return "b8" if dtype is BOOL else "bf16"
    return f"{dtype.kind[0]}{8 * dtype.itemsize}"


def decoded(text: str, dtype: DType) -> str:
    return f"decode_{short_name(dtype)}({text})" if dtype in STORAGE else text


def encoded(text: str, dtype: DType) -> str:
    return f"encode_{short_name(dtype)}({text})" if dtype in STORAGE else text


def c_literal(value: Scalar, dtype: DType) -> str:
    """Floats are written in hexadecimal where decimal would not be exact."""
    if not dtype.is_float:
        number = int(value)
        if abs(number) < 1 << 31:
            return str(number)
        return f"{number}ULL" if number > 0 else f"({number + 1}LL - 1)"
    if not math.isfinite(value):
        return "NOT_A_NUMBER" if math.isnan(value) else "-" * (value < 0) + "INFINITE"
    is_exact = float(value * 1024).is_integer() and abs(value) < 1e6
    text = repr(float(value)) if is_exact else float(value).hex()
    return text if dtype is FLOAT64 else f"{text}f"


class NestWriter(ABC):
    """Owns indentation, names, arguments, and the scope in which each term is computed."""

    def __init__(self, schedule: Schedule) -> None:
        self.nest = nest = schedule.nest
        self.lines: list[str] = []
        self.arguments: dict[Named, str] = {}
        self._scopes: list[dict[Term, str]] = [{}]
        self._count = 0
        # A constant offset goes into the pointer, so that the slices of a loop share a kernel.
        self._starts = {
            a.buffer: coefficients(a.offset).get((), 0) for a in reversed(nest.accesses)
        }
        self._awaited: dict[Term, frozenset[Term]] = {}
        """The accumulators that each term depends on."""
        for term in nest.terms:
            own = frozenset([term] if isinstance(term, Accumulator) else [])
            self._awaited[term] = own.union(*(self._awaited[x] for x in term.inputs))

    @abstractmethod
    def compute(self, term: Term) -> str:
        """Write the statements that compute `term`, and return its name."""

    @abstractmethod
    def store(self, store: Store) -> None: ...

    @abstractmethod
    def varying_atom(self, atom: Axis | Indirect) -> str: ...

    def line(self, text: str) -> None:
        self.lines.append("    " * len(self._scopes) + text)

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header} {{".lstrip())
        self._scopes.append({})
        yield
        self._scopes.pop()
        self.line("}")

    def fresh(self, prefix: str = "v") -> str:
        self._count += 1
        return f"{prefix}{self._count - 1}"

    def argument(self, what: Named) -> str:
        prefix = "p" if isinstance(what, Buffer) else "check" if isinstance(what, Check) else "n"
        return self.arguments.setdefault(what, f"{prefix}{len(self.arguments)}")

    def element(self, buffer: Buffer, offset: Index) -> str:
        return f"{self.argument(buffer)}[{self.offset(buffer, offset)}]"

    def address(self, buffer: Buffer, offset: Index) -> str:
        return f"{self.argument(buffer)} + ({self.offset(buffer, offset)})"

    def offset(self, buffer: Buffer, offset: Index) -> str:
        """Counted from the pointer that the kernel is given for `buffer`."""
        return self.index(offset - self._starts[buffer])

    def argument_values(self) -> list[Argument]:
        """What to pass for each of `arguments`."""
        return [
            Shifted(what, self._starts[what]) if isinstance(what, Buffer) else what
            for what in self.arguments
        ]

    def pointer_type(self, buffer: Buffer) -> str:
        is_written = any(store.buffer is buffer for store in self.nest.stores)
        return f"{'' if is_written else 'const '}{short_name(buffer.dtype)}_t *"

    def known(self, term: Term) -> str | None:
        return next((scope[term] for scope in self._scopes if term in scope), None)

    def define(self, term: Term, name: str) -> str:
        self._scopes[-1][term] = name
        return name

    def value(self, term: Term) -> str:
        name = self.known(term)
        if name is None:
            for each in term.inputs:
                self.value(each)
            name = self.define(term, self.compute(term))
        return name

    def hoist(self, roots: Iterable[Term], unbound: Iterable[Axis]) -> None:
        """Compute now whatever under `roots` is invariant in the loops still to be opened."""
        axes, seen = frozenset(unbound), set()

        def visit(term: Term) -> None:
            if term in seen or self.known(term):
                return
            seen.add(term)
            if axes.isdisjoint(term.axes) and all(map(self.known, self._awaited[term])):
                self.value(term)
            elif not isinstance(term, Accumulator):
                for each in term.inputs:
                    visit(each)

        for root in roots:
            visit(root)

    def write_stores(self, stores: Sequence[Store]) -> None:
        # Every load comes before the first store, which may overwrite its buffer.
        for term in (term for store in stores for term in store.inputs):
            self.value(term)
        for store in stores:
            self.store(store)

    def index(self, index: Index) -> str:
        return to_infix(index, self._atom)

    def size(self, size: Index) -> str:
        """A loop bound: a number, or one argument for a whole size expression."""
        return str(size) if isinstance(size, int) else self.argument(size)

    def condition(self, mask: Mask) -> str:
        return " && ".join(f"{self.index(each)} >= 0" for each in mask)

    def guard(self, mask: Mask) -> str:
        return f"if ({self.condition(mask)}) " if mask else ""

    def _atom(self, atom: Atom) -> str:
        if atom.is_size:
            return self.argument(atom)
        if isinstance(atom, Axis | Indirect):
            return self.varying_atom(atom)
        assert isinstance(atom, Function)
        args = [self.index(arg) for arg in atom.args]
        if atom.name == "nonnegative":
            return f"(index_t)({args[0]} >= 0)"
        if atom.name in _BITWISE:
            return f"(({args[0]}) {_BITWISE[atom.name]} ({args[1]}))"
        is_plain = atom.name in ("floordiv", "mod") and is_nonnegative(atom.args[0])
        return f"{'unsigned' if is_plain else 'index'}_{atom.name}({', '.join(args)})"
