"""The C writer: a `SimdSchedule` as loops over vectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext

from jitloom._engine.compiler import terms
from jitloom._engine.compiler.codegen.vectors import ALL_LANES, VectorWriter, operation, splat
from jitloom._engine.compiler.codegen.writer import (
    STORAGE,
    Argument,
    FaultRecord,
    Named,
    c_literal,
    decoded,
    short_name,
)
from jitloom._engine.compiler.loop_passes.simd_schedule import Prefetch, SimdSchedule
from jitloom._engine.compiler.nest import Sweep
from jitloom._engine.compiler.terms import Accumulator, Buffer, Check
from jitloom._engine.ir.dtypes import BOOL, FLOAT32
from jitloom._engine.ir.elementwise import MUL
from jitloom._engine.ir.expr import (
    Axis,
    axes_of,
)
from jitloom._engine.ir.reindex import identity_of


def write_c(schedule: SimdSchedule, name: str) -> tuple[str, list[Argument]]:
    """A function over a range of tasks, or an `epilogue_t`, and what it expects in `args`."""
    writer = _LoopWriter(schedule)
    if schedule.epilogue_of is None:
        writer.write_tasks()
        return writer.function(name, "index_t begin, index_t end, void *scratch")
    writer.write_epilogue()
    block = f"const {short_name(schedule.epilogue_of.dtype)}_t *block, index_t pitch, index_t i0"
    ranges = "index_t row, index_t rows, index_t column, index_t columns"
    return writer.function(name, f"{block}, {ranges}")


def write_tile_map(schedule: SimdSchedule, name: str) -> tuple[str, list[Argument]]:
    """A function that changes tiles in cache, such as attention's scores, and its `args`.

    The nest stores only to those tiles. Its last two loops run over a tile's rows and whole
    vectors of its columns, and the others are parameters.
    """
    writer = _TileWriter(schedule)
    batch, block, first, row, column = (axis.name for axis in schedule.nest.outer)
    writer.hoist_from_stores(schedule.nest.outer[-2:])
    with writer.block(f"for (index_t {column} = 0; {column} < columns; {column} += LANES)"):
        writer.hoist_from_stores(schedule.nest.outer[-2:-1])
        with writer.block(f"for (index_t {row} = 0; {row} < rows; {row}++)"):
            writer.write_row()
    sizes = ", ".join(f"index_t {each}" for each in (batch, block, "columns", first, "rows"))
    return writer.function(name, f"f32_t *restrict tiles, {sizes}")


class _LoopWriter(VectorWriter):
    def function(self, name: str, parameters: str) -> tuple[str, list[Argument]]:
        arguments, head = self.argument_values(), []
        for number, (what, local) in enumerate(self.arguments.items()):
            if isinstance(what, Buffer):
                kind = self.pointer_type(what)
                head.append(f"    {kind}{local} = ({kind})args[{number}];")
            else:
                head.append(f"    const index_t {local} = args[{number}];")
        if any(isinstance(what, Check) for what in arguments):
            head.append(f"    fault_t *fault = (fault_t *)args[{len(arguments)}];")
            arguments.append(FaultRecord)
        opening = f"void {name}(const index_t *args, {parameters}) {{"
        return "\n".join([opening, *head, *self.lines, "}\n"]), arguments

    def write_epilogue(self) -> None:
        """Its loops are batch, M and N, of which the library call gives it one block."""
        _, row, column = self.nest.outer
        result = [load for load in self.nest.loads if load.buffer is self.schedule.epilogue_of]
        self.hoist([t for t in self.nest.terms if not (t.axes or t.inputs or t in result)], ())
        with self.block(f"for (index_t {row.name} = row; {row.name} < row + rows; {row.name}++)"):
            self.write_vector_loop(column, "column", "column + columns", self.write_row)

    def write_tasks(self) -> None:
        nest, segment, vector = self.nest, self.schedule.segment, self.nest.vector
        for number, (term, _, offset) in enumerate(self.schedule.cached):
            kind = short_name(term.dtype)
            self.line(f"{kind} *restrict cached{number} = ({kind} *)((char *)scratch + {offset});")
        self.hoist_from_stores(nest.outer + nest.inner)
        uniform = tuple([each for each in nest.stores[0].mask if not axes_of(each)])
        if nest.base and uniform and not nest.checks:
            self.line(f"if (!({self.condition(uniform)})) return;")
        self.start_counters(self.schedule.task_axes)
        with self.block("for (index_t task = begin; task < end; task++)"):
            if vector is None or terms.is_inner(vector):
                self.write_row()
            else:
                in_square = nest.outer[-2:-1] if self.schedule.transposed else ()
                self.hoist_from_stores((*in_square, vector, *nest.inner))
                first = f"segment * {segment}" if segment else "0"
                if segment:  # passing the extent lets arrays of any length share a kernel
                    stop = f"index_minimum({first} + {segment}, {self.argument(vector.extent)})"
                else:
                    stop = self.size(vector.extent)
                body = self.write_square if self.schedule.transposed else self.write_row
                self.write_vector_loop(vector, first, stop, body)
            self.advance_counters(self.schedule.task_axes)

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
        name, step = axis.name, self.schedule.step
        with self.block(""):
            self.line(f"index_t {name} = {first};")
            if not stop.isidentifier() and not stop.isdigit():
                self.line(f"const index_t {name}_stop = {stop};")
                stop = f"{name}_stop"
            if self.schedule.has_main_loop:
                with self.block(f"for (; {name} + {step} <= {stop}; {name} += {step})"):
                    body()
            if self.schedule.has_tail:
                with self.block(f"if ({name} < {stop})"):
                    self.lanes = "lanes"
                    self.line(f"const int lanes = {stop} - {name};")
                    body()
                    self.lanes = ALL_LANES

    def write_square(self) -> None:
        """As many rows as there are lanes, from the transposes of the loads that run down them."""
        row, squares = self.nest.outer[-2], {}
        self.line(f"index_t {row.name} = band * LANES;")
        for load in self.schedule.transposed:
            squares[load] = name = self.fresh("square")
            kind = short_name(STORAGE.get(load.dtype, load.dtype))
            start, stride = self.address(load.buffer, load.offset), self.stride(load.offset) or 0
            self.line(f"{kind} {name}[LANES];")
            source = f"{start}, {self.index(stride)}, {self.lanes}"
            self.line(f"TRANSPOSE({kind}, i{8 * load.dtype.itemsize}, {name}, {source});")
        stop = f"index_minimum((band + 1) * LANES, {self.size(row.extent)})"
        with self.block(f"for (; {row.name} < {stop}; {row.name}++)"):
            for load, name in squares.items():
                element = decoded(f"{name}[{row.name} - band * LANES]", load.dtype)
                self.define(load, self.declare(load.dtype, element))
            self.write_row()

    def write_row(self) -> None:
        self.write_prefetches(self.schedule.row_prefetches)
        for number, sweep in enumerate(self.nest.sweeps):
            self.write_sweep(number, sweep)
        self.write_stores([store for store in self.nest.stores if not store.is_per_element])

    def write_sweep(self, number: int, sweep: Sweep) -> None:
        nest, schedule = self.nest, self.schedule
        across_lanes = nest.vector is not None and terms.is_inner(nest.vector)
        names = {acc: self.fresh("acc") for acc in sweep.accumulators}
        for acc, name in names.items():
            if schedule.is_widened(acc):
                self.line(f"wide_acc {name} = {{0}};")
            else:
                identity = splat(c_literal(identity_of(acc.op, acc.dtype), acc.dtype), acc.dtype)
                self.line(f"{short_name(acc.dtype)} {name} = {identity};")
        if schedule.cached:
            self.line(f"index_t step{number} = 0;")

        def body() -> None:
            if schedule.sweep_prefetches:
                self.write_prefetches(schedule.sweep_prefetches[number])
            for slot, (term, first, _) in enumerate(schedule.cached):
                if first < number:
                    self.define(term, self.declare(term.dtype, f"cached{slot}[step{number}]"))
                elif first == number:
                    self.line(f"cached{slot}[step{number}] = {self.value(term)};")
            for acc, name in names.items():
                self.line(f"{name} = {self.accumulated(acc, name, across_lanes)};")
            self.write_stores(sweep.stores)
            if schedule.cached:
                self.line(f"step{number}++;")

        def loops(axes: Sequence[Axis], unrolled: Sequence[Axis]) -> None:
            if not axes:
                return body()
            self.hoist(sweep.roots, axes)
            axis, (first, stop) = axes[0], self.inner_range(axes[0])
            if axis == nest.vector:
                return self.write_vector_loop(axis, first, stop, body)
            if axis in unrolled:
                self.line(f"#pragma GCC unroll {schedule.unroll_factor}")
            name = axis.name
            with self.block(f"for (index_t {name} = {first}; {name} < {stop}; {name}++)"):
                return loops(axes[1:], unrolled)

        if interior := schedule.interior:
            with self.block(f"if ({self.condition(interior.where)})"):
                self.assumed = interior.implied
                loops(nest.inner, interior.unrolled)
                self.assumed = frozenset()
        with self.block("else") if interior else nullcontext():
            loops(nest.inner, schedule.unrolled)
        for acc, name in names.items():
            self.define(acc, self.reduced(acc, name, across_lanes))

    def accumulated(self, acc: Accumulator, name: str, across_lanes: bool) -> str:
        (term,), is_tail = acc.args, across_lanes and self.lanes != ALL_LANES
        if self.schedule.is_widened(acc):
            value = self.value(term)
            if is_tail:
                value = f"select_f32(tail_mask({self.lanes}), {value}, splat_f32(0))"
            return f"wide_acc_add({name}, {value})"
        is_sum = acc.op == "add" and acc.dtype is FLOAT32
        is_cached = any(each.term is term for each in self.schedule.cached)
        if is_sum and isinstance(term, terms.Apply) and term.op is MUL and not is_cached:
            updated = f"fma_f32({', '.join(map(self.value, term.args))}, {name})"
        elif is_sum and self.schedule.adds_by_fma:
            updated = f"fma_f32({self.value(term)}, splat_f32(1), {name})"
        else:
            updated = operation(acc.op, acc.dtype, [name, self.value(term)])
        choice = [f"tail_mask({self.lanes})", updated, name]
        return operation("where", acc.dtype, choice) if is_tail else updated

    def write_prefetches(self, prefetches: Sequence[Prefetch]) -> None:
        for buffer, offset in prefetches if self.lanes == ALL_LANES else ():
            self.line(f"__builtin_prefetch({self.address(buffer, offset)}, 0, 2);")

    def inner_range(self, axis: Axis) -> tuple[str, str]:
        if self.schedule.split_length is None or axis != self.nest.inner[0]:
            return "0", self.size(axis.extent)
        length, extent = self.argument(self.schedule.split_length), self.argument(axis.extent)
        return f"part * {length}", f"index_minimum((part + 1) * {length}, {extent})"

    def reduced(self, acc: Accumulator, name: str, across_lanes: bool) -> str:
        if self.schedule.is_widened(acc):
            function = "wide_acc_reduce" if across_lanes else "wide_acc_lanes"
            return self.declare(acc.dtype, f"{function}({name})")
        distance = self.schedule.lanes // 2 if across_lanes else 0
        bits = 32 if acc.dtype is BOOL else 8 * acc.dtype.itemsize
        while distance:
            swapped = f"SWAP_LANES(i{bits}, {name}, {distance})"
            self.line(f"{name} = {operation(acc.op, acc.dtype, [name, swapped])};")
            distance //= 2
        return name


class _TileWriter(_LoopWriter):
    def argument(self, what: Named) -> str:
        if what is self.nest.stores[0].buffer:
            return f"(tiles + {self._starts[self.nest.stores[0].buffer]})"
        return super().argument(what)
