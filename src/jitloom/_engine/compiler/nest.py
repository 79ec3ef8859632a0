"""The loop IR. A graph is lowered to `Stages`, which are fused into a `LoopProgram`.

Each of its kernels has a `Nest`, and at last a `Schedule`, from which a writer prints the code.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Literal, NamedTuple, TypeVar, cast

from jitloom._engine.compiler import terms
from jitloom._engine.compiler.terms import (
    Accumulator,
    Buffer,
    Check,
    Load,
    Substitution,
    Term,
    is_inner,
)
from jitloom._engine.ir.dtypes import FLOAT32
from jitloom._engine.ir.expr import Axis, Index, Mask, axes_of, hint, stride_along, volume
from jitloom._engine.ir.graph import Order
from jitloom._engine.ir.node import Node, Primitive


@dataclass(eq=False)
class Stage:
    """buffer[offset] = value at each point of `axes`, or its `op` over the points of `reduced`."""

    buffer: Buffer
    axes: tuple[Axis, ...]
    offset: Index
    value: Term
    origins: set[int]
    op: str | None = None
    reduced: tuple[Axis, ...] = ()
    split: Axis | None = None
    """Counts the partial results of a split reduction; each has its own place in the buffer."""
    base: Buffer | None = None
    """Makes this a scatter: it updates this buffer, which then becomes `buffer`."""
    mask: Mask = ()
    colliding: tuple[Axis, ...] = ()
    """The axes of a scatter that must run in order, since two of their points may hit one place."""

    @cached_property
    def terms(self) -> list[Term]:
        return terms.terms_under([self.value, *terms.indirect_terms((self.offset, *self.mask))])

    @cached_property
    def loads(self) -> list[Load]:
        return [term for term in self.terms if isinstance(term, Load)]

    @property
    def reads(self) -> list[Buffer]:
        return [load.buffer for load in self.loads] + ([self.base] if self.base else [])

    @property
    def writes(self) -> list[Buffer]:
        return [self.buffer]


@dataclass(eq=False)
class ExternCall:
    """A node that is no loop nest: a library call, an op along rows, a collective or a loop."""

    buffer: Buffer
    node: Node
    reads: list[Buffer]
    extras: tuple[Buffer, ...] = ()
    """Further results, which projections select."""

    @property
    def writes(self) -> list[Buffer]:
        return [self.buffer, *self.extras]

    @property
    def primitive(self) -> Primitive:
        return self.node.primitive


class Stages(NamedTuple):
    stages: list[Stage | ExternCall]
    inputs: list[Buffer]
    outputs: list[Buffer]
    orders: list[Order]
    donated: set[Buffer]


@dataclass(frozen=True)
class Store:
    buffer: Buffer
    offset: Index
    value: Term
    mask: Mask = ()
    combine: str | None = None
    """In a scatter, the op that combines the value with the old one."""

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.offset, *self.mask)

    @cached_property
    def inputs(self) -> tuple[Term, ...]:
        return (self.value, *terms.indirect_terms(self.indices))

    @property
    def is_per_element(self) -> bool:
        """Whether it belongs inside the inner loops."""
        return self.combine is not None or any(map(is_inner, axes_of(self.offset)))

    def substituted(self, by: Substitution) -> Store:
        offset, value, mask = by.index(self.offset), by.term(self.value), by.mask(self.mask)
        return Store(self.buffer, offset, value, mask, self.combine)


def is_strided(access: Store | Load, axis: Axis) -> bool:
    return stride_along(access.offset, axis) not in {0, 1}


@dataclass(frozen=True)
class Sweep:
    """One pass through the inner loops."""

    accumulators: tuple[Accumulator, ...]
    stores: tuple[Store, ...]

    @property
    def roots(self) -> list[Term]:
        """What it needs at each element."""
        return [t.args[0] for t in self.accumulators] + [x for s in self.stores for x in s.inputs]


@dataclass(frozen=True)
class Nest:
    """Points of `outer` are independent. At each, the `inner` loops run once for every sweep."""

    outer: tuple[Axis, ...]
    inner: tuple[Axis, ...]
    stores: tuple[Store, ...]
    split: Axis | None = None
    """An outer axis that says which slice of the first inner loop to run."""
    vector: Axis | None = None
    """The last outer or the last inner axis: the one that vector lanes run along."""
    base: Buffer | None = None
    """The buffer that a scatter updates."""

    @cached_property
    def terms(self) -> list[Term]:
        return terms.terms_under(term for store in self.stores for term in store.inputs)

    @cached_property
    def loads(self) -> list[Load]:
        return [term for term in self.terms if isinstance(term, Load)]

    @cached_property
    def checks(self) -> list[Check]:
        return [term for term in self.terms if isinstance(term, Check)]

    @cached_property
    def indices(self) -> list[Index]:
        holders: list[Store | Term] = [*self.stores, *self.terms]
        return list(dict.fromkeys(index for each in holders for index in each.indices))

    @property
    def accesses(self) -> list[Store | Load]:
        return [*self.stores, *self.loads]

    @property
    def strided_accesses(self) -> list[Store | Load]:
        """The gathers and scatters: those whose lanes are not adjacent in memory."""
        return [x for x in self.accesses if self.vector and is_strided(x, self.vector)]

    @property
    def rows(self) -> tuple[Axis, ...]:
        """The outer axes but `split`, which is always the first."""
        return self.outer[self.split is not None :]

    @property
    def points(self) -> Index:
        return volume(self.rows + self.inner)

    @property
    def reduction_length(self) -> Index:
        return volume(self.inner)

    @property
    def splits(self) -> int:
        return hint(self.split.extent) if self.split else 1

    @property
    def loops_text(self) -> str:
        outer, inner = (
            ", ".join(f"{a.name} < {a.extent}" + " in vectors" * (a == self.vector) for a in axes)
            for axes in (self.outer, self.inner)
        )
        return f"{outer}; reduce {inner}".lstrip("; ") if inner else outer or "one point"

    @cached_property
    def sweeps(self) -> list[Sweep]:
        """Each accumulator goes in the first sweep after those that it depends on."""
        ready: dict[Term, int] = {}
        accumulators: dict[Accumulator, int] = {}
        for term in self.terms:
            ready[term] = max((ready[x] for x in term.inputs), default=0)
            if isinstance(term, Accumulator):
                accumulators[term] = ready[term]
                ready[term] += 1
        stores = {s: max(ready[x] for x in s.inputs) for s in self.stores if s.is_per_element}
        return [
            Sweep(
                tuple(acc for acc in accumulators if accumulators[acc] == number),
                tuple(store for store in stores if stores[store] == number),
            )
            for number in range(max((*accumulators.values(), *stores.values()), default=-1) + 1)
        ]

    def reindexed(
        self, rows: tuple[Axis, ...], inner: tuple[Axis, ...], values: Mapping[Axis, Index]
    ) -> Nest:
        """The same work over other loops, given the old axes in terms of the new."""
        by = Substitution(values)
        stores = tuple([store.substituted(by) for store in self.stores]) if values else self.stores
        outer = (self.split, *rows) if self.split else rows
        return replace(self, outer=outer, inner=inner, stores=stores)


@dataclass(frozen=True, repr=False)
class Schedule:
    """Every decision about how a nest runs. The SIMD and SIMT schedules add their own fields."""

    nest: Nest
    """After register blocking, so it may hold several copies of the kernel's."""
    blocked_rows: int = 1
    """The rows that are reduced side by side, and share their loads."""
    float64_sums: bool = False
    """Whether float32 sums are so long that they accumulate in float64."""
    has_tail: bool = False
    """Whether the vector axis may end in less than a whole vector."""
    unrolled: tuple[Axis, ...] = ()

    def is_widened(self, acc: Accumulator) -> bool:
        return self.float64_sums and acc.op == "add" and acc.dtype is FLOAT32

    def __repr__(self) -> str:
        """The loops, and each decision that differs from its default."""
        values = ((each, getattr(self, each.name)) for each in fields(self)[1:])
        decisions = (f"{each.name}={value}" for each, value in values if value != each.default)
        return f"for {self.nest.loops_text}: {', '.join(decisions)}"


@dataclass(frozen=True)
class Kernel:
    """One launch: a nest, an extern call, or a library call with a nest as its epilogue."""

    nest: Nest | None
    extern: ExternCall | None
    origins: frozenset[int]
    is_operand_copy: bool = False
    """Whether a pass has made it to lay an operand out for the next kernel."""
    schedule: Schedule | None = None
    renamed: Mapping[Buffer, Buffer] = field(default_factory=dict)
    """Where it shares an earlier kernel's nest: its own buffer for each that the nest names."""

    def own(self, buffer: Buffer) -> Buffer:
        return self.renamed.get(buffer, buffer)

    @property
    def reads(self) -> list[Buffer]:
        result = self.extern.buffer if self.extern else None
        buffers = list(self.extern.reads) if self.extern else []
        if self.nest:
            loaded = [self.own(load.buffer) for load in self.nest.loads]
            buffers += [buffer for buffer in loaded if buffer is not result]
            buffers += [self.own(self.nest.base)] if self.nest.base else []
        return buffers

    @property
    def writes(self) -> list[Buffer]:
        if self.nest:
            return [self.own(store.buffer) for store in self.nest.stores]
        assert self.extern is not None
        return self.extern.writes


T = TypeVar("T")


def once_per_nest(rule: Callable[[Kernel, Nest], T]) -> Callable[[Kernel, Nest], T]:
    """Kernels that share a nest get the result of the first, whose buffers the nest names."""
    results: dict[int, T] = {}

    def apply(kernel: Kernel, nest: Nest) -> T:
        if id(nest) not in results:
            results[id(nest)] = rule(kernel, nest)
        return results[id(nest)]

    return apply


class Place(NamedTuple):
    region: Literal["input", "output", "arena", "cursor"]
    number: int = 0
    offset: Index = 0


class MemoryPlan(NamedTuple):
    places: dict[Buffer, Place]
    arena_bytes: Index


class LoopProgram(NamedTuple):
    kernels: list[Kernel]
    inputs: list[Buffer]
    outputs: list[Buffer]
    orders: list[Order]
    donated: set[Buffer]
    memory: MemoryPlan = MemoryPlan({}, 0)

    def with_schedules(self, schedule: Callable[[Kernel, Nest], Schedule]) -> LoopProgram:
        schedule = once_per_nest(schedule)
        pairs = ((each, schedule(each, each.nest) if each.nest else None) for each in self.kernels)
        kernels = [k if new is k.schedule else replace(k, schedule=new) for k, new in pairs]
        return self._replace(kernels=kernels)

    def overwrites_input(self, kernel: Kernel) -> bool:
        return any(self.memory.places[buffer].region == "input" for buffer in kernel.writes)


S = TypeVar("S", bound=Schedule)


def schedule_pass(rule: Callable[[S, T], S]) -> Callable[[LoopProgram, T], LoopProgram]:
    """A pass that applies `rule` to each kernel's schedule."""
    return lambda ir, target: ir.with_schedules(lambda k, _: rule(cast("S", k.schedule), target))
