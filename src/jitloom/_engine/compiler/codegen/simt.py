"""The CUDA writer: a `SimtSchedule` as a kernel, with a thread group for each row.

A thread takes `lanes` adjacent elements along the nest's vector axis. A value that varies along
that axis is an array of that length, and any other a scalar.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from jitloom._engine.compiler import terms
from jitloom._engine.compiler.codegen.writer import (
    INFIX,
    Argument,
    FaultRecord,
    NestWriter,
    c_literal,
    decoded,
    encoded,
    short_name,
)
from jitloom._engine.compiler.loop_passes.simt_schedule import SimtSchedule
from jitloom._engine.compiler.nest import Store, Sweep
from jitloom._engine.compiler.terms import Accumulator, Buffer, Check, Indirect, Term
from jitloom._engine.ir.algebra import ceildiv, mod, substitute
from jitloom._engine.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType
from jitloom._engine.ir.elementwise import CAST, OPS
from jitloom._engine.ir.expr import Axis, axes_of, product, stride_along
from jitloom._engine.ir.reindex import identity_of

_OWN_FLOAT_OPS = ("maximum", "minimum", "floordiv", "mod", "pow")


def write_cuda(schedule: SimtSchedule, name: str) -> tuple[str, list[Argument]]:
    """A kernel whose parameters are all 8 bytes wide, and what it expects in them."""
    writer = _KernelWriter(schedule)
    if schedule.skips_after_fault:
        writer.line("if (fault->check) return;")
    writer.write_rows()

    arguments, parameters = writer.argument_values(), []
    head = [f"    using namespace {'narrow' if schedule.index_bits == 32 else 'wide'};"]
    for what, local in writer.arguments.items():
        if isinstance(what, Buffer):
            qualifier = "" if schedule.in_place else "__restrict__ "
            parameters.append(f"{writer.pointer_type(what)}{qualifier}{local}")
        elif isinstance(what, Check):
            parameters.append(f"u64 {local}")
        else:
            parameters.append(f"i64 {local}_given")
            head.append(f"    const index_t {local} = {local}_given;")
    if schedule.skips_after_fault or schedule.nest.checks:
        parameters.append("fault_t *fault")
        arguments.append(FaultRecord)
    opening = signature(name, schedule.threads, ", ".join(parameters))
    return "\n".join([f"{opening} {{", *head, *writer.lines, "}\n"]), arguments


def signature(name: str, threads: int, parameters: str) -> str:
    return f'extern "C" __global__ void __launch_bounds__({threads}) {name}(\n        {parameters})'


def operation(name: str, dtype: DType, args: list[str]) -> str:
    """`dtype` is that of the arguments."""
    if name == "where":
        return "{} ? {} : {}".format(*args)
    if name == "invert":
        return ("!" if dtype is BOOL else "~") + args[0]
    if name in ("add", "sub", "mul", "neg") and dtype.is_integer:  # wrap, where C++ would not
        args = [f"(u{max(8 * dtype.itemsize, 32)}){arg}" for arg in args]
    if name in INFIX or name == "neg":
        return f" {INFIX[name]} ".join(args) if name in INFIX else f"-{args[0]}"
    if dtype.is_float and name not in _OWN_FLOAT_OPS:
        return f"{'fabs' if name == 'abs' else name}{'f' * (dtype is FLOAT32)}({', '.join(args)})"
    return f"{name}_{short_name(dtype)}({', '.join(args)})"


def combiner(name: str, dtype: DType) -> str:
    """The op as a lambda of two arguments."""
    kind = short_name(dtype)
    return f"[]({kind} a, {kind} b) -> {kind} {{ return {operation(name, dtype, ['a', 'b'])}; }}"


def conversion(value: str, source: DType, target: DType) -> str:
    if target is not target.working:
        return decoded(encoded(f"(f32){value}", target), target)
    if source.is_float and target.is_integer and target not in (INT32, INT64):
        value = f"({'i32' if target.itemsize < 4 else 'i64'}){value}"  # wrap, as NumPy does
    return f"({short_name(target)}){value}"


class _ThreadWriter(NestWriter):
    """The statements of a loop's body."""

    def __init__(self, schedule: SimtSchedule) -> None:
        super().__init__(schedule)
        self.schedule = schedule
        self.lanes = schedule.lanes
        """It is 1 in a tail."""
        self._in_lane_loop = False

    def varies(self, axes: frozenset[Axis]) -> bool:
        return self.lanes > 1 and self.nest.vector in axes

    def lane(self, term: Term) -> str:
        """The term's value in lane `l`."""
        return self.value(term) + "[l]" * self.varies(term.axes)

    def varying_atom(self, atom: Axis | Indirect) -> str:
        if isinstance(atom, Indirect):
            return f"(index_t){self.lane(atom.term)}"
        is_shifted = self._in_lane_loop and self.varies(atom.axes)
        return f"({atom.name} + l)" if is_shifted else atom.name

    def statement(self, axes: frozenset[Axis], text: Callable[[], str]) -> None:
        """Write `text` for each lane if it depends on `axes` that vary, and else once."""
        self._in_lane_loop = True
        self.line(f"EACH_LANE({self.lanes}) " * self.varies(axes) + text())
        self._in_lane_loop = False

    def declare(
        self, dtype: DType, axes: frozenset[Axis], text: Callable[[], str], const: bool = True
    ) -> str:
        name, kind = self.fresh("v" if const else "acc"), short_name(dtype)
        if self.varies(axes):
            self.line(f"{kind} {name}[{self.lanes}];")
            self.statement(axes, lambda: f"{name}[l] = {text()};")
        else:
            self.line("const " * const + f"{kind} {name} = {text()};")
        return name

    def compute(self, term: Term) -> str:
        if isinstance(term, terms.Load) and self.is_packed(term):
            return self.load_pack(term)
        if isinstance(term, Check):
            value, failed, size = map(self.lane, term.args)
            report = f"report_fault(fault, {self.argument(term)}, {value}, {size})"
            self.statement(term.axes, lambda: f"if ({failed}) {report};")
        return self.declare(term.dtype, term.axes, lambda: self.expression(term))

    def expression(self, term: Term) -> str:
        args = [self.lane(arg) for arg in term.args]
        match term:
            case terms.Literal():
                return c_literal(term.constant.value, term.dtype)
            case terms.Apply() if term.op is CAST:
                return conversion(args[0], term.args[0].dtype, term.dtype)
            case terms.Apply():
                return operation(term.op.name, term.args[-1].dtype, args)
            case terms.Load():
                text = decoded(self.element(term.buffer, term.offset), term.dtype)
                return f"{self.condition(term.mask)} ? {text} : 0" if term.mask else text
            case terms.Predicate():
                return self.condition(term.mask)
            case terms.Position():
                return conversion(f"({self.index(term.expr)})", INT64, term.dtype)
            case terms.Check():
                return args[0]
        raise AssertionError(f"{term} is computed by its loop")

    def is_packed(self, access: terms.Load | Store) -> bool:
        """Whether the lanes are adjacent in memory, from an address that is aligned for them."""
        vector, offset = self.nest.vector, access.offset
        if self.lanes == 1 or vector is None or self.varies(axes_of(*access.mask)):
            return False
        first = substitute(offset, {vector: 0})
        is_aligned = access.buffer.is_aligned and mod(first, self.lanes) == 0
        return is_aligned and stride_along(offset, vector) == 1

    def pack_type(self, dtype: DType) -> str:
        return f"Pack<{short_name(dtype)}_t, {self.lanes}>"

    def load_pack(self, term: terms.Load) -> str:
        pack = self.fresh("pack")
        text = f"load_pack<{self.lanes}>({self.address(term.buffer, term.offset)})"
        if term.mask:
            text = f"{self.condition(term.mask)} ? {text} : {self.pack_type(term.dtype)}()"
        self.line(f"const auto {pack} = {text};")
        return self.declare(term.dtype, term.axes, lambda: decoded(f"{pack}.lane[l]", term.dtype))

    def store(self, store: Store) -> None:
        dtype = store.buffer.dtype
        self.argument(store.buffer)  # its parameter comes before the sizes of its mask
        value, axes = self.lane(store.value), axes_of(*store.indices)
        if self.is_packed(store):
            pack = self.fresh("pack")
            self.line(f"{self.pack_type(dtype)} {pack};")
            self.statement(axes, lambda: f"{pack}.lane[l] = {encoded(value, dtype)};")
            self.line(f"store_pack({self.address(store.buffer, store.offset)}, {pack});")
        else:
            self.statement(axes, lambda: self.guard(store.mask) + self.update(store, value))

    def update(self, store: Store, value: str) -> str:
        element = self.element(store.buffer, store.offset)
        dtype, op = store.buffer.dtype, store.combine
        if op is None or op not in OPS:
            return f"{element} = {encoded(value, dtype)};"

        def combined(old: str) -> str:
            return encoded(operation(op, dtype, [decoded(old, dtype), value]), dtype)

        if not self.schedule.is_atomic:
            return f"{element} = {combined(element)};"
        if op == "add" and (dtype.is_float or dtype is INT32):
            return f"atomicAdd(&{element}, {value});"
        kind = f"{short_name(dtype)}_t"
        change = f"[&]({kind} old) -> {kind} {{ return {combined('old')}; }}"
        return f"update_atomically(&{element}, {change});"


class _KernelWriter(_ThreadWriter):
    def unravel(self, position: str, axes: Sequence[Axis]) -> None:
        for axis in reversed(axes):
            extent = self.size(self.schedule.steps(axis)) if axis != axes[0] else ""
            text = f"{position} % {extent}" if extent else position
            scale = f" * {self.lanes}" if axis == self.nest.vector and self.lanes > 1 else ""
            self.line(f"const index_t {axis.name} = {text}{scale};")
            position += f" / {extent}"

    def write_rows(self) -> None:
        schedule, vector = self.schedule, self.nest.vector
        group, per_block = schedule.group, schedule.rows_per_block
        rows = self.argument(schedule.rows)
        in_group, in_block = f"threadIdx.x % {group}", f"threadIdx.x / {group}"
        if not schedule.group_is_adjacent:
            in_group, in_block = f"threadIdx.x / {per_block}", f"threadIdx.x % {per_block}"
        row = f"(index_t)blockIdx.x * {per_block} + {in_block if group > 1 else 'threadIdx.x'}"
        if group == 1:
            self.line(f"const uindex_t row = {row};")
            self.line(f"if (row >= {rows}) return;")
        else:  # spare threads repeat the last row, since all must reach the barriers
            self.line(f"const uindex_t row = index_minimum({row}, {rows} - 1);")
            self.line(f"const uindex_t tid = {in_group};")
        self.unravel("row", self.nest.outer)

        if vector is None or not schedule.has_tail:
            return self.write_row()
        extent, name = self.argument(vector.extent), vector.name
        with self.block(f"if ({name} + {self.lanes} <= {extent})"):
            self.write_row()
        self.lanes = 1
        with self.block(f"else for (index_t rest = {name}; rest < {extent}; rest++)"):
            self.line(f"const index_t {name} = rest;")
            return self.write_row()

    def write_row(self) -> None:
        for sweep in self.nest.sweeps if self.nest.inner else ():
            self.write_sweep(sweep)
        stores = [s for s in self.nest.stores if not (self.nest.inner and s.is_per_element)]
        if self.schedule.group == 1:
            self.write_stores(stores)
        elif stores:
            with self.block("if (tid == 0)"):
                self.write_stores(stores)

    def write_sweep(self, sweep: Sweep) -> None:
        self.hoist(sweep.roots, self.nest.inner)
        names = {acc: self.start_accumulator(acc) for acc in sweep.accumulators}
        across = frozenset(axis for axis in self.nest.inner if axis == self.nest.vector)

        def accumulate(acc: Accumulator, name: str) -> None:
            running = name + "[l]" * self.varies(acc.axes)
            step = operation(acc.op, self.dtype_of(acc), [running, self.lane(acc.args[0])])
            self.statement(acc.axes | across, lambda: f"{running} = {step};")

        def body() -> None:
            for acc, name in names.items():
                accumulate(acc, name)
            self.write_stores(sweep.stores)

        if not self.schedule.shares_loop:
            self.write_own_loops(self.nest.inner, body)
        else:
            self.write_shared_loop(body)
        for acc, name in names.items():
            self.define(acc, self.reduced(acc, name))

    def write_own_loops(self, axes: Sequence[Axis], body: Callable[[], None]) -> None:
        if not axes:
            return body()
        axis, name = axes[0], axes[0].name
        step, stop = self.lanes if axis == self.nest.vector else 1, self.size(axis.extent)
        if axis in self.schedule.unrolled:
            self.line("#pragma unroll")
        with self.block(f"for (index_t {name} = 0; {name} < {stop}; {name} += {step})"):
            return self.write_own_loops(axes[1:], body)

    def write_shared_loop(self, body: Callable[[], None]) -> None:
        """The inner loops as one, which the threads of a group stride through."""
        nest, schedule, group = self.nest, self.schedule, self.schedule.group
        length, tid = product(map(schedule.steps, nest.inner)), "tid" if group > 1 else "0"
        if trips := schedule.shared_trips:
            self.line("#pragma unroll")
            loop = f"for (uindex_t iter = 0; iter < {trips}; iter++)"
            first = [f"const uindex_t at = iter * {group} + {tid};"]
            first += [f"if (at >= {length}) break;"] * (length != trips * group)
        else:
            start, stop, first = tid, self.size(length), []
            if nest.split:
                share = self.argument(ceildiv(length, nest.split.extent))
                start = f"part * {share} + {tid}"
                stop = f"index_minimum((part + 1) * {share}, {self.argument(length)})"
            self.line(f"#pragma unroll {schedule.unroll_factor}")
            loop = f"for (uindex_t at = {start}, stop = {stop}; at < stop; at += {group})"
        with self.block(loop):
            for line in first:
                self.line(line)
            self.unravel("at", nest.inner)
            body()

    def dtype_of(self, acc: Accumulator) -> DType:
        return FLOAT64 if self.schedule.is_widened(acc) else acc.dtype

    def start_accumulator(self, acc: Accumulator) -> str:
        dtype = self.dtype_of(acc)
        identity = c_literal(identity_of(acc.op, dtype), dtype)
        return self.declare(dtype, acc.axes, lambda: identity, const=False)

    def reduced(self, acc: Accumulator, name: str) -> str:
        schedule, group = self.schedule, self.schedule.group
        text = name + "[l]" * self.varies(acc.axes)
        op = combiner(acc.op, self.dtype_of(acc))
        if schedule.group_is_adjacent and group > 1:
            text = f"group_reduce<{group}>({text}, {op})"
        elif group > 1:
            text = f"group_reduce_strided<{group}, {schedule.rows_per_block}>({text}, {op})"
        return self.declare(acc.dtype, acc.axes, lambda: text)
