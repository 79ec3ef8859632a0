"""Write terms and stores as operations on vectors, whose lanes run along the nest's vector axis.

Every value is a vector. One that does not vary along that axis has the same number in each lane.

Write a nest's loops as a C function over a range of tasks, or as a contraction's epilogue.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

from jitloom._engine.backends.compiled import FaultRecord
from jitloom._engine.backends.cpu.host import instruction_set
from jitloom._engine.backends.cpu.launch import Launch, LaunchArgument
from jitloom._engine.backends.kernel_cache import NAME, KernelSource
from jitloom._engine.compiler.codegen.writer import (
    INFIX,
    STORAGE,
    NestWriter,
    c_literal,
    header,
    short_name,
)
from jitloom._engine.compiler.loop_passes import prefetching
from jitloom._engine.compiler.loop_passes.register_blocking import (
    MAX_ACCUMULATORS,
    Blocked,
    blocked,
)
from jitloom._engine.compiler.loop_passes.simd_schedule import carried_terms, interior_of
from jitloom._engine.compiler.nest import Nest, Store, Sweep
from jitloom._engine.compiler.terms import (
    Accumulator,
    Apply,
    Buffer,
    Check,
    Indirect,
    Literal,
    Load,
    Position,
    Predicate,
    Term,
    indirect_terms,
    is_inner,
    predicate,
)
from jitloom._engine.ir.algebra import ceildiv, divide_exactly
from jitloom._engine.ir.dtypes import BOOL, FLOAT32, INT32, INT64, DType
from jitloom._engine.ir.elementwise import CAST, EXPENSIVE, MUL, OPS
from jitloom._engine.ir.expr import Axis, Index, Mask, axes_of, hint, product, stride_along
from jitloom._engine.ir.reindex import identity_of
from jitloom._engine.ir.sizes import as_size

ALL_LANES = "LANES"


def splat(text: str, dtype: DType) -> str:
    if dtype is BOOL:
        return f"splat_i32(-({text} != 0))"
    return f"splat_{short_name(dtype.working)}({text})"


def operation(name: str, dtype: DType, args: list[str]) -> str:
    """`dtype` is that of the arguments."""
    if OPS[name].compares:
        a, b = (f"-{arg}" for arg in args) if dtype is BOOL else args
        if dtype.itemsize == 8:
            return f"COMPARE_HALVES({short_name(dtype)}, {a}, {INFIX[name]}, {b})"
        return f"CONVERT({a} {INFIX[name]} {b}, b8)"
    if name in INFIX:
        return f" {INFIX[name]} ".join(args)
    if name in ("neg", "invert"):
        return ("-" if name == "neg" else "~") + args[0]
    return f"{'select' if name == 'where' else name}_{short_name(dtype)}({', '.join(args)})"


def conversion(value: str, source: DType, target: DType) -> str:
    if target is BOOL:
        return operation("ne", source, [value, splat("0", source)])
    if source is BOOL:
        value, source = f"-{value}", INT32
    if source.is_float and target.is_integer and target not in (INT32, INT64):
        value = (
            f"CONVERT({value}, {'i32' if target.itemsize < 4 else 'i64'})"  # wrap, as NumPy does
        )
    elif source.is_integer and source.itemsize < 4 and target.is_float:
        value = f"CONVERT({value}, i32)"
    if source.working is not target.working:
        value = f"CONVERT({value}, {short_name(target.working)})"
    name = short_name(target)
    return value if target is target.working else f"decode_{name}(encode_{name}({value}))"


class LaneWriter(NestWriter):
    def __init__(self, nest: Nest) -> None:
        super().__init__(nest)
        self.lanes = ALL_LANES
        """How many lanes are in use: fewer than all in a loop's tail."""
        self.assumed: frozenset[Index] = frozenset()
        """The conditions that an enclosing test has shown to hold."""
        self._in_lane_loop = False

    def varies(self, *indices: Index) -> bool:
        return self.nest.vector in axes_of(*indices)

    def in_doubt(self, mask: Mask) -> Mask:
        return tuple([condition for condition in mask if condition not in self.assumed])

    def stride(self, index: Index) -> Index | None:
        return stride_along(index, self.nest.vector) if self.nest.vector else 0

    def varying_atom(self, atom: Axis | Indirect) -> str:
        per_lane = self._in_lane_loop and self.nest.vector in atom.axes
        if isinstance(atom, Indirect):
            return f"(index_t){self.value(atom.term)}[{'l' if per_lane else 0}]"
        return f"({atom.name} + l)" if per_lane else atom.name

    @contextmanager
    def each_lane(self) -> Iterator[str]:
        """Indices written inside are those of lane `l`. Gives the head of the loop."""
        self._in_lane_loop = True
        yield f"EACH_LANE({self.lanes})"
        self._in_lane_loop = False

    def declare(self, dtype: DType, text: str) -> str:
        name = self.fresh()
        self.line(f"const {short_name(dtype)} {name} = {text};")
        return name

    def by_lane(self, dtype: DType, element: str, loop: str) -> str:
        name = self.fresh()
        self.line(f"{short_name(dtype)} {name} = {{0}};")
        self.line(f"{loop} {name}[l] = {element};")
        return name

    def compute(self, term: Term) -> str:
        args = [self.value(arg) for arg in term.args]
        match term:
            case Literal():
                text = c_literal(term.constant.value, term.dtype)
                return self.declare(term.dtype, splat(text, term.dtype))
            case Apply() if term.op is CAST:
                return self.declare(term.dtype, conversion(args[0], term.args[0].dtype, term.dtype))
            case Apply():
                return self.declare(term.dtype, operation(term.op.name, term.args[-1].dtype, args))
            case Load():
                return self.load(term.buffer, term.offset, self.in_doubt(term.mask))
            case Predicate():
                return self.declare(BOOL, self.lanes_where(self.in_doubt(term.mask)))
            case Position():
                return self.position(term)
            case Check():
                value, failed, size = args
                count = self.lanes if self.nest.vector in term.axes else "1"
                report = f"report_fault(fault, {self.argument(term)}, {value}[l], {size}[l])"
                self.line(f"if (any_lane({failed})) EACH_LANE({count}) if ({failed}[l]) {report};")
                return value
        raise AssertionError(f"{term} is computed by its loop")

    def position(self, term: Position) -> str:
        dtype = INT32 if term.dtype is INT32 else INT64
        stride, kind = self.stride(term.expr), short_name(dtype)
        if stride is None:
            with self.each_lane() as loop:
                value = self.by_lane(dtype, self.index(term.expr), loop)
        else:
            value = splat(self.index(term.expr), dtype)
            if stride != 0:
                value = f"({value} + ({kind}){{IOTA}} * ({kind}_t)({self.index(stride)}))"
        return self.declare(term.dtype, conversion(value, dtype, term.dtype))

    def lanes_where(self, mask: Mask) -> str:
        uniform = tuple(condition for condition in mask if not self.varies(condition))
        parts = [f"splat_i32(-({self.condition(uniform)}))"] if uniform else []
        for condition in (condition for condition in mask if condition not in uniform):
            stride = self.stride(condition)
            if isinstance(stride, int) and abs(stride) < 1 << 20:
                parts.append(f"ramp_mask({self.index(condition)}, {stride})")
            else:
                with self.each_lane() as loop:
                    parts.append(self.by_lane(BOOL, f"-({self.condition((condition,))})", loop))
        return " & ".join(parts) or "splat_i32(-1)"

    def load(self, buffer: Buffer, offset: Index, mask: Mask) -> str:
        storage = STORAGE.get(buffer.dtype, buffer.dtype)
        kind, pointer, stride = short_name(storage), self.argument(buffer), self.stride(offset)
        if stride == 1 or not self.varies(offset, *mask):
            address = f"{pointer} + ({self.offset(buffer, offset)})"
            if stride == 0:
                text = f"splat_{kind}({pointer}[{self.offset(buffer, offset)}])"
            elif self.varies(*mask) or self.lanes != ALL_LANES:
                wanted = [self.value(predicate(mask))] if self.varies(*mask) else []
                wanted += [f"tail_mask({self.lanes})"] * (self.lanes != ALL_LANES)
                text = f"load_masked_{kind}({address}, {' & '.join(wanted)})"
            else:
                text = f"load_{kind}({address})"
            if mask and not self.varies(*mask):
                text = f"{self.condition(mask)} ? {text} : splat_{kind}(0)"
        elif not mask and self.lanes == ALL_LANES:
            with self.each_lane():
                text = f"GATHER({kind}, {pointer}[{self.offset(buffer, offset)}])"
        else:
            with self.each_lane() as loop:
                guarded = f"{loop} if ({self.condition(mask)})" if mask else loop
                text = self.by_lane(storage, f"{pointer}[{self.offset(buffer, offset)}]", guarded)
        if storage is not buffer.dtype:
            text = f"decode_{short_name(buffer.dtype)}({text})"
        return self.declare(buffer.dtype, text)

    def store(self, store: Store) -> None:
        dtype, value = store.buffer.dtype, self.value(store.value)
        if store.combine not in (None, "set"):
            old = self.load(store.buffer, store.offset, store.mask)
            value = self.declare(dtype, operation(store.combine, dtype, [old, value]))
        storage, pointer = STORAGE.get(dtype, dtype), self.argument(store.buffer)
        if storage is not dtype:
            value = self.declare(storage, f"encode_{short_name(dtype)}({value})")

        def offset() -> str:
            return self.offset(store.buffer, store.offset)

        def guard() -> str:
            return f"if ({self.condition(store.mask)}) " if store.mask else ""

        if not self.varies(*store.indices) and any(indirect_terms(store.mask)):
            # A branch on data is hard to foresee, so what the mask refuses goes to a spare place.
            held = " & ".join(f"({self.condition((each,))})" for each in store.mask)
            place = f"select_address({held}, {pointer}, ({offset()}) * {storage.itemsize}, scratch)"
            self.line(f"*({short_name(storage)}_t *){place} = {value}[0];")
        elif not self.varies(*store.indices):
            self.line(f"{guard()}{pointer}[{offset()}] = {value}[0];")
        elif self.stride(store.offset) == 1 and not self.varies(*store.mask):
            address, kind = f"{pointer} + ({offset()})", short_name(storage)
            if self.lanes == ALL_LANES:
                self.line(f"{guard()}store_{kind}({address}, {value});")
            else:
                self.line(f"{guard()}store_partial_{kind}({address}, {value}, {self.lanes});")
        else:
            with self.each_lane() as loop:
                self.line(f"{loop} {guard()}{pointer}[{offset()}] = {value}[l];")


TASK_ELEMENTS = 2048
LONGEST_NARROW_SUM = 128
"""A float32 accumulator that might take more terms than this is kept in float64."""
MOST_CARRIED_STEPS = 1 << 14
"""Each carried term has scratch memory for so many of the widest vectors."""


def nest_launch(nest: Nest) -> Launch:
    if _scatters_across_rows(nest):
        nest = replace(nest, vector=None)
    writer = _LoopWriter(nest, blocked(nest, _lanes_for(nest)))
    tasks = writer.write_tasks()
    work = nest.points * (
        len(nest.loads) + sum(t.op.cost for t in nest.terms if isinstance(t, Apply)) + 2
    )
    return writer.finish("index_t begin, index_t end, void *scratch", tasks, work)


def epilogue_launch(nest: Nest, tile: Buffer) -> Launch:
    writer = _EpilogueWriter(replace(nest, vector=nest.outer[-1]), tile)
    writer.write_block()
    parameters = f"const {short_name(tile.dtype)}_t *block, index_t pitch, index_t i0, "
    return writer.finish(
        parameters + "index_t row, index_t rows, index_t column, index_t columns", 1, 0
    )


def _is_dear(term: Term) -> bool:
    return isinstance(term, Apply) and term.op.cost >= EXPENSIVE


def _lanes_for(nest: Nest) -> int:
    """Half as many for 64-bit work: a vector that takes two registers ends up in memory."""
    lanes, axis = instruction_set().lanes, nest.vector
    varying = [
        t for t in nest.terms if isinstance(t, Accumulator) or (axis in t.axes if axis else t.axes)
    ]
    wide = [term for term in varying if term.dtype.itemsize == 8]
    is_wide = any(isinstance(t, Accumulator) or t.dtype.is_float or _is_dear(t) for t in wide)
    is_serial = axis is None and bool(wide)
    return max(lanes // 2, 4) if is_wide or is_serial else lanes


def _scatters_across_rows(nest: Nest) -> bool:
    """Then each lane would have a cache line of its own, and only dear arithmetic repays that."""
    if not (nest.start and nest.inner and nest.vector):
        return False
    is_dear = any(map(_is_dear, nest.terms))
    return stride_along(nest.stores[0].offset, nest.vector) != 1 and not is_dear


def _has_long_sums(nest: Nest, lanes: int) -> bool:
    length = product(axis.extent for axis in nest.inner)
    sharers = hint(nest.part.extent) if nest.part else 1
    sharers *= lanes if nest.vector and is_inner(nest.vector) else 1
    # Where data is reused, arithmetic is the cost; such a sum is as exact as a matmul's.
    if hint(nest.points) >= 8 * max(hint(access.buffer.size) for access in nest.accesses):
        sharers *= 8
    return not isinstance(length, int) or length > LONGEST_NARROW_SUM * sharers


@cache
def _prelude(lanes: int) -> str:
    halved = f"#undef LANES\n#define LANES {lanes}\n#define WIDE_ELEMENTS\n"
    files = "cpu/base.h", "index.h", "scalar.h", "cpu/vector.h", "cpu/vector_math.h"
    return halved * (lanes != instruction_set().lanes) + header(*files)


class _LoopWriter(LaneWriter):
    def __init__(self, unblocked: Nest, blocked: Blocked) -> None:
        nest = blocked.nest
        super().__init__(nest)
        self.blocked = blocked
        self.step = blocked.step
        self.sums_are_long = _has_long_sums(unblocked, blocked.lanes)
        self.interior = interior_of(nest)
        self.row_prefetches = prefetching.in_row(blocked)
        self.carried = carried_terms(nest)
        steps = product(
            ceildiv(axis.extent, self.blocked.lanes if axis == nest.vector else 1)
            for axis in nest.inner
        )
        if self.carried and as_size(steps) > MOST_CARRIED_STEPS:
            self.carried = {}

    def finish(self, parameters: str, tasks: Index, work: Index) -> Launch:
        arguments: list[LaunchArgument] = [*self.passed()]
        head = []
        for number, (what, name) in enumerate(self.arguments.items()):
            if isinstance(what, Buffer):
                kind = self.pointer_type(what)
                head.append(f"    {kind}{name} = ({kind})args[{number}];")
            else:
                head.append(f"    const index_t {name} = args[{number}];")
        if any(isinstance(what, Check) for what in arguments):
            head.append(f"    fault_t *fault = (fault_t *)args[{len(arguments)}];")
            arguments.append(FaultRecord)
        text = "\n".join(
            [f"void {NAME}(const index_t *args, {parameters}) {{", *head, *self.lines, "}\n"]
        )
        return Launch(KernelSource(text, _prelude(self.blocked.lanes)), arguments, tasks, work)

    def write_tasks(self) -> Index:
        """A task is one point of the outer loops, or a run of them along the vector axis."""
        nest = self.nest
        wide = nest.vector if nest.vector and not is_inner(nest.vector) else None
        counters = [axis for axis in nest.outer if axis != wide]
        length = hint(product(axis.extent for axis in nest.inner)) // hint(
            nest.part.extent if nest.part else 1
        )
        run = max(TASK_ELEMENTS // max(length, 1) // self.step, 1) * self.step
        is_cut = wide and not (counters and isinstance(wide.extent, int) and wide.extent <= run)
        if wide and is_cut:
            counters.append(Axis("segment", ceildiv(wide.extent, run)))

        for number, term in enumerate(self.carried):
            kind, start = short_name(term.dtype), number * (MOST_CARRIED_STEPS + 1) * 128
            self.line(f"{kind} *restrict cached{number} = ({kind} *)((char *)scratch + {start});")
        self.hoist_from_stores(nest.outer + nest.inner)
        self.start_counters(counters)
        with self.block("for (index_t task = begin; task < end; task++)"):
            if wide is None:
                self.write_row()
            else:
                self.hoist_from_stores((wide, *nest.inner))
                # Passing the extent lets arrays of any length share a kernel.
                extent = self.argument(wide.extent) if is_cut else self.size(wide.extent)
                first = f"segment * {run}" if is_cut else "0"
                stop = f"index_minimum({first} + {run}, {extent})" if is_cut else extent
                self.write_vector_loop(wide, first, stop, self.write_row)
            self.advance_counters(counters)
        return product(axis.extent for axis in counters)

    def hoist_from_stores(self, unbound: Sequence[Axis]) -> None:
        self.hoist((term for store in self.nest.stores for term in store.inputs), unbound)

    def start_counters(self, counters: Sequence[Axis]) -> None:
        position = "begin"
        for axis in reversed(counters[1:]):
            extent = self.size(axis.extent)
            self.line(f"index_t {axis.name} = {position} % {extent};")
            position += f" / {extent}"
        if counters:
            self.line(f"index_t {counters[0].name} = {position};")

    def advance_counters(self, counters: Sequence[Axis]) -> None:
        for axis in reversed(counters[1:]):
            self.line(f"if (++{axis.name} < {self.size(axis.extent)}) continue;")
            self.line(f"{axis.name} = 0;")
        if counters:
            self.line(f"{counters[0].name}++;")

    def write_vector_loop(
        self, axis: Axis, first: str, stop: str, body: Callable[[], None]
    ) -> None:
        """Whole vectors, then a tail, leaving out either where the extent shows it cannot occur."""
        name, step = axis.name, self.blocked.lanes if is_inner(axis) else self.step
        with self.block(""):
            self.line(f"index_t {name} = {first};")
            if not stop.isidentifier() and not stop.isdigit():
                self.line(f"const index_t {name}_stop = {stop};")
                stop = f"{name}_stop"
            if not isinstance(axis.extent, int) or axis.extent >= step:
                with self.block(f"for (; {name} + {step} <= {stop}; {name} += {step})"):
                    body()
            if divide_exactly(axis.extent, step) is None:
                with self.block(f"if ({name} < {stop})"):
                    self.lanes = "lanes"
                    self.line(f"const int lanes = {stop} - {name};")
                    body()
                    self.lanes = ALL_LANES

    def write_row(self) -> None:
        self.write_prefetches(self.row_prefetches)
        for number, sweep in enumerate(self.nest.sweeps):
            self.write_sweep(number, sweep)
        self.write_stores([store for store in self.nest.stores if not store.is_per_element])

    def write_sweep(self, number: int, sweep: Sweep) -> None:
        nest = self.nest
        across_lanes = nest.vector is not None and is_inner(nest.vector)
        sums = {total: self.fresh("acc") for total in sweep.totals}
        for total, name in sums.items():
            start = "wide_acc", "{0}"
            if not self.is_wide(total):
                start = short_name(total.dtype), self.identity(total)
            self.line(f"{start[0]} {name} = {start[1]};")

        if self.carried:
            self.line(f"index_t step{number} = 0;")
        slots = {term: f"cached{n}[step{number}]" for n, term in enumerate(self.carried)}

        def body() -> None:
            self.write_prefetches(prefetching.in_sweep(self.blocked, number))
            for term, first in self.carried.items():
                if first < number:
                    self.define(term, self.declare(term.dtype, slots[term]))
                elif first == number:
                    self.line(f"{slots[term]} = {self.value(term)};")
            for total, name in sums.items():
                self.line(f"{name} = {self.accumulated(total, name, across_lanes)};")
            self.write_stores(sweep.stores)
            if self.carried:
                self.line(f"step{number}++;")

        def loops(axes: Sequence[Axis]) -> None:
            if not axes:
                return body()
            self.hoist(sweep.roots, axes)
            axis, (first, stop) = axes[0], self.inner_range(axes[0])
            if axis == nest.vector:
                return self.write_vector_loop(axis, first, stop, body)
            is_few = isinstance(axis.extent, int) and axis.extent <= 3
            if is_few and (len(axes) == 1 or (self.assumed and len(axes) == 2)):
                self.line("#pragma GCC unroll 3")
            with self.block(
                f"for (index_t {axis.name} = {first}; {axis.name} < {stop}; {axis.name}++)"
            ):
                return loops(axes[1:])

        self.write_inside_and_at_edges(lambda: loops(nest.inner))
        for total, name in sums.items():
            self.define(total, self.finish_total(total, name, across_lanes))

    def write_inside_and_at_edges(self, loops: Callable[[], None]) -> None:
        if self.interior is None:
            return loops()
        with self.block(f"if ({self.condition(self.interior.where)})"):
            self.assumed = self.interior.implied
            loops()
            self.assumed = frozenset()
        with self.block("else"):
            return loops()

    def accumulated(self, total: Accumulator, name: str, across_lanes: bool) -> str:
        (term,), is_tail = total.args, across_lanes and self.lanes != ALL_LANES
        is_product = isinstance(term, Apply) and term.op is MUL and term not in self.carried
        is_narrow_sum = total.op == "add" and total.dtype is FLOAT32 and not self.is_wide(total)
        if is_narrow_sum and is_product:
            a, b = map(self.value, term.args)
            updated = f"fma_f32({a}, {b}, {name})"
        elif is_narrow_sum and len(self.nest.sweeps[0].totals) >= MAX_ACCUMULATORS:
            # The same bits as an addition, from the multipliers, which would otherwise stand idle.
            updated = f"fma_f32({self.value(term)}, splat_f32(1), {name})"
        elif self.is_wide(total):
            value = self.value(term)
            if is_tail:
                value = f"select_f32(tail_mask({self.lanes}), {value}, splat_f32(0))"
            return f"wide_acc_add({name}, {value})"
        else:
            updated = operation(total.op, total.dtype, [name, self.value(term)])
        choice = [f"tail_mask({self.lanes})", updated, name]
        return operation("where", total.dtype, choice) if is_tail else updated

    def write_prefetches(self, wanted: list[prefetching.Prefetch]) -> None:
        for buffer, offset in wanted if self.lanes == ALL_LANES else ():
            address = f"{self.argument(buffer)} + ({self.offset(buffer, offset)})"
            self.line(f"__builtin_prefetch({address}, 0, 2);")

    def inner_range(self, axis: Axis) -> tuple[str, str]:
        part = self.nest.part
        if part is None or axis != self.nest.inner[0]:
            return "0", self.size(axis.extent)
        unit = self.blocked.lanes if axis == self.nest.vector else 1
        share = self.argument(ceildiv(axis.extent, part.extent * unit) * unit)
        return (
            f"part * {share}",
            f"index_minimum((part + 1) * {share}, {self.argument(axis.extent)})",
        )

    def identity(self, total: Accumulator) -> str:
        return splat(c_literal(identity_of(total.op, total.dtype), total.dtype), total.dtype)

    def is_wide(self, total: Accumulator) -> bool:
        return self.sums_are_long and total.op == "add" and total.dtype is FLOAT32

    def finish_total(self, total: Accumulator, name: str, across_lanes: bool) -> str:
        if self.is_wide(total):
            return self.declare(
                total.dtype, f"wide_acc_{'reduce' if across_lanes else 'lanes'}({name})"
            )
        distance = self.blocked.lanes // 2 if across_lanes else 0
        bits = 32 if total.dtype is BOOL else 8 * total.dtype.itemsize
        while distance:
            swapped = f"SWAP_LANES(i{bits}, {name}, {distance})"
            self.line(f"{name} = {operation(total.op, total.dtype, [name, swapped])};")
            distance //= 2
        return name


class _EpilogueWriter(_LoopWriter):
    """Its loops are batch, row and column, and it finds the contraction's result in `block`."""

    def __init__(self, nest: Nest, tile: Buffer) -> None:
        lanes = _lanes_for(nest)
        super().__init__(nest, Blocked(nest, lanes, lanes))
        self.tile = tile
        self.row_prefetches = prefetching.in_epilogue(nest, tile)

    def load(self, buffer: Buffer, offset: Index, mask: Mask) -> str:
        if buffer is not self.tile:
            return super().load(buffer, offset, mask)
        address = "block + (i1 - row) * pitch + (i2 - column)"
        return self.declare(buffer.dtype, f"load_{short_name(buffer.dtype)}({address})")

    def write_block(self) -> None:
        _, row, column = self.nest.outer
        tile = [load for load in self.nest.loads if load.buffer is self.tile]
        invariant = [t for t in self.nest.terms if not t.axes and not t.inputs and t not in tile]
        self.hoist(invariant, ())
        with self.block(f"for (index_t {row.name} = row; {row.name} < row + rows; {row.name}++)"):
            self.write_vector_loop(column, "column", "column + columns", self.write_row)
