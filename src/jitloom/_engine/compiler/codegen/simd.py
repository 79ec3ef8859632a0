"""The C writer: a `SimdSchedule` as loops over vectors, with GCC's and Clang's extensions.

Every value is a vector, whose lanes run along the nest's vector axis. One that does not vary along
that axis is a splat.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

from jitloom._engine.compiler import terms
from jitloom._engine.compiler.codegen.writer import (
    INFIX,
    STORAGE,
    Argument,
    FaultRecord,
    NestWriter,
    c_literal,
    decoded,
    encoded,
    short_name,
)
from jitloom._engine.compiler.loop_passes.simd_schedule import Prefetch, SimdSchedule
from jitloom._engine.compiler.nest import Store, Sweep
from jitloom._engine.compiler.terms import Accumulator, Buffer, Check, Indirect, Term
from jitloom._engine.ir.dtypes import BOOL, FLOAT32, INT32, INT64, DType
from jitloom._engine.ir.elementwise import CAST, MUL, OPS
from jitloom._engine.ir.expr import Axis, Index, Mask, axes_of, stride_along
from jitloom._engine.ir.reindex import identity_of

ALL_LANES = "LANES"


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
        # Wrap, as NumPy does.
        value = f"CONVERT({value}, {'i32' if target.itemsize < 4 else 'i64'})"
    elif source.is_integer and source.itemsize < 4 and target.is_float:
        value = f"CONVERT({value}, i32)"
    if source.working is not target.working:
        value = f"CONVERT({value}, {short_name(target.working)})"
    return value if target is target.working else decoded(encoded(value, target), target)


class _VectorWriter(NestWriter):
    """The statements of a loop's body."""

    def __init__(self, schedule: SimdSchedule) -> None:
        super().__init__(schedule)
        self.schedule = schedule
        self.lanes = ALL_LANES
        """How many lanes are in use: fewer than all in a loop's tail."""
        self.assumed: frozenset[Index] = frozenset()
        """The conditions that an enclosing test has shown to hold."""
        self._in_lane_loop = False

    def varies(self, *indices: Index) -> bool:
        return self.nest.vector in axes_of(*indices)

    def unproven(self, mask: Mask) -> Mask:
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
            case terms.Literal():
                text = c_literal(term.constant.value, term.dtype)
                return self.declare(term.dtype, splat(text, term.dtype))
            case terms.Apply() if term.op is CAST:
                return self.declare(term.dtype, conversion(args[0], term.args[0].dtype, term.dtype))
            case terms.Apply():
                return self.declare(term.dtype, operation(term.op.name, term.args[-1].dtype, args))
            case terms.Load():
                return self.load(term.buffer, term.offset, self.unproven(term.mask))
            case terms.Predicate():
                return self.declare(BOOL, self.lanes_where(self.unproven(term.mask)))
            case terms.Position():
                return self.position(term)
            case terms.Check():
                value, failed, size = args
                count = self.lanes if self.nest.vector in term.axes else "1"
                report = f"report_fault(fault, {self.argument(term)}, {value}[l], {size}[l])"
                self.line(f"if (any_lane({failed})) EACH_LANE({count}) if ({failed}[l]) {report};")
                return value
        raise AssertionError(f"{term} is computed by its loop")

    def position(self, term: terms.Position) -> str:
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
        if buffer is self.schedule.epilogue_of:
            address = "block + (i1 - row) * pitch + (i2 - column)"
            return self.declare(buffer.dtype, f"load_{short_name(buffer.dtype)}({address})")
        storage = STORAGE.get(buffer.dtype, buffer.dtype)
        kind, pointer, stride = short_name(storage), self.argument(buffer), self.stride(offset)
        if stride == 1 or not self.varies(offset, *mask):
            address = f"{pointer} + ({self.offset(buffer, offset)})"
            if stride == 0:
                text = f"splat_{kind}({pointer}[{self.offset(buffer, offset)}])"
            elif self.varies(*mask) or self.lanes != ALL_LANES:
                wanted = [self.value(terms.predicate(mask))] if self.varies(*mask) else []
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
        return self.declare(buffer.dtype, decoded(text, buffer.dtype))

    def store(self, store: Store) -> None:
        dtype, value = store.buffer.dtype, self.value(store.value)
        if store.combine not in (None, "set"):
            old = self.load(store.buffer, store.offset, store.mask)
            value = self.declare(dtype, operation(store.combine, dtype, [old, value]))
        storage, pointer = STORAGE.get(dtype, dtype), self.argument(store.buffer)
        if storage is not dtype:
            value = self.declare(storage, encoded(value, dtype))

        def offset() -> str:
            return self.offset(store.buffer, store.offset)

        if not self.varies(*store.indices) and any(terms.indirect_terms(store.mask)):
            # A branch on data is hard to predict, so a masked store goes to scratch memory.
            held = " & ".join(f"({self.condition((each,))})" for each in store.mask)
            place = f"select_address({held}, {pointer}, ({offset()}) * {storage.itemsize}, scratch)"
            self.line(f"*({short_name(storage)}_t *){place} = {value}[0];")
        elif not self.varies(*store.indices):
            self.line(f"{self.guard(store.mask)}{pointer}[{offset()}] = {value}[0];")
        elif self.stride(store.offset) == 1 and not self.varies(*store.mask):
            address, kind = f"{pointer} + ({offset()})", short_name(storage)
            if self.lanes == ALL_LANES:
                call = f"store_{kind}({address}, {value})"
            else:
                call = f"store_partial_{kind}({address}, {value}, {self.lanes})"
            self.line(f"{self.guard(store.mask)}{call};")
        else:
            with self.each_lane() as loop:
                self.line(f"{loop} {self.guard(store.mask)}{pointer}[{offset()}] = {value}[l];")


class _LoopWriter(_VectorWriter):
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
        self.start_counters(self.schedule.task_axes)
        with self.block("for (index_t task = begin; task < end; task++)"):
            if vector is None or terms.is_inner(vector):
                self.write_row()
            else:
                self.hoist_from_stores((vector, *nest.inner))
                first = f"segment * {segment}" if segment else "0"
                if segment:  # passing the extent lets arrays of any length share a kernel
                    stop = f"index_minimum({first} + {segment}, {self.argument(vector.extent)})"
                else:
                    stop = self.size(vector.extent)
                self.write_vector_loop(vector, first, stop, self.write_row)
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
