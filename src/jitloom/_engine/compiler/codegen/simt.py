"""Write terms and stores as one thread's statements.

A thread takes `width` neighbours along the nest's vector axis. A value that varies along that axis
is an array of so many lanes, and any other a plain scalar.

Write a nest as a CUDA kernel: a team of threads for each row.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from jitloom._engine.backends.compiled import FaultRecord
from jitloom._engine.backends.cuda.steps import KernelStep, fits_int32, prelude
from jitloom._engine.backends.kernel_cache import NAME, KernelSource
from jitloom._engine.backends.settings import SETTINGS
from jitloom._engine.compiler.codegen.writer import (
    INFIX,
    STORAGE,
    NestWriter,
    c_literal,
    short_name,
)
from jitloom._engine.compiler.loop_passes.register_blocking import block_rows
from jitloom._engine.compiler.loop_passes.simt_schedule import FULL_GPU, Geometry, choose_geometry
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
)
from jitloom._engine.ir.algebra import bounds, ceildiv, divide_exactly, mod, substitute
from jitloom._engine.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType
from jitloom._engine.ir.elementwise import CAST, OPS
from jitloom._engine.ir.expr import (
    Axis,
    Index,
    Mask,
    atoms_in,
    axes_of,
    hint,
    product,
    stride_along,
)
from jitloom._engine.ir.reindex import identity_of

_OWN_FLOAT_OPS = ("maximum", "minimum", "floordiv", "mod", "pow")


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
    name = short_name(target)
    if target is not target.working:
        return f"decode_{name}(encode_{name}((f32){value}))"
    if source.is_float and target.is_integer and target not in (INT32, INT64):
        value = f"({'i32' if target.itemsize < 4 else 'i64'}){value}"  # wrap, as NumPy does
    return f"({name}){value}"


def decoded(text: str, dtype: DType) -> str:
    return f"decode_{short_name(dtype)}({text})" if dtype in STORAGE else text


def encoded(text: str, dtype: DType) -> str:
    return f"encode_{short_name(dtype)}({text})" if dtype in STORAGE else text


class _ThreadWriter(NestWriter):
    def __init__(self, nest: Nest, width: int, *, collides: bool) -> None:
        super().__init__(nest)
        self.width = width
        self.collides = collides
        """Whether two threads of a scatter may update one element."""
        self._in_lane_loop = False

    def varies(self, axes: frozenset[Axis]) -> bool:
        return self.width > 1 and self.nest.vector in axes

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
        self.line(f"EACH_LANE({self.width}) " * self.varies(axes) + text())
        self._in_lane_loop = False

    def declare(self, dtype: DType, axes: frozenset[Axis], text: Callable[[], str]) -> str:
        name, kind = self.fresh(), short_name(dtype)
        if self.varies(axes):
            self.line(f"{kind} {name}[{self.width}];")
            self.statement(axes, lambda: f"{name}[l] = {text()};")
        else:
            self.line(f"const {kind} {name} = {text()};")
        return name

    def compute(self, term: Term) -> str:
        if isinstance(term, Load) and self.is_packed(term.offset, term.mask):
            return self.load_pack(term)
        if isinstance(term, Check):
            value, failed, size = map(self.lane, term.args)
            report = f"report_fault(fault, {self.argument(term)}, {value}, {size})"
            self.statement(term.axes, lambda: f"if ({failed}) {report};")
        return self.declare(term.dtype, term.axes, lambda: self.expression(term))

    def expression(self, term: Term) -> str:
        args = [self.lane(arg) for arg in term.args]
        match term:
            case Literal():
                return c_literal(term.constant.value, term.dtype)
            case Apply() if term.op is CAST:
                return conversion(args[0], term.args[0].dtype, term.dtype)
            case Apply():
                return operation(term.op.name, term.args[-1].dtype, args)
            case Load():
                text = decoded(
                    f"{self.argument(term.buffer)}[{self.offset(term.buffer, term.offset)}]",
                    term.dtype,
                )
                return f"{self.condition(term.mask)} ? {text} : 0" if term.mask else text
            case Predicate():
                return self.condition(term.mask)
            case Position():
                return conversion(f"({self.index(term.expr)})", INT64, term.dtype)
            case Check():
                return args[0]
        raise AssertionError(f"{term} is computed by its loop")

    def is_packed(self, offset: Index, mask: Mask) -> bool:
        """Whether the lanes are neighbours in memory, from an address that is aligned for them."""
        vector = self.nest.vector
        if self.width == 1 or vector is None or self.varies(axes_of(*mask)):
            return False
        first = substitute(offset, {vector: 0})
        return stride_along(offset, vector) == 1 and mod(first, self.width) == 0

    def pack_type(self, dtype: DType) -> str:
        return f"Pack<{short_name(dtype)}_t, {self.width}>"

    def load_pack(self, term: Load) -> str:
        pack = self.fresh("pack")
        address = f"{self.argument(term.buffer)} + ({self.offset(term.buffer, term.offset)})"
        text = f"load_pack<{self.width}>({address})"
        if term.mask:
            text = f"{self.condition(term.mask)} ? {text} : {self.pack_type(term.dtype)}()"
        self.line(f"const auto {pack} = {text};")
        return self.declare(term.dtype, term.axes, lambda: decoded(f"{pack}.lane[l]", term.dtype))

    def store(self, store: Store) -> None:
        dtype, pointer = store.buffer.dtype, self.argument(store.buffer)
        value, axes = self.lane(store.value), axes_of(*store.indices)
        if self.is_packed(store.offset, store.mask):
            pack = self.fresh("pack")
            self.line(f"{self.pack_type(dtype)} {pack};")
            self.statement(axes, lambda: f"{pack}.lane[l] = {encoded(value, dtype)};")
            self.line(
                f"store_pack({pointer} + ({self.offset(store.buffer, store.offset)}), {pack});"
            )
            return

        def text() -> str:
            guard = f"if ({self.condition(store.mask)}) " if store.mask else ""
            return guard + self.update(
                f"{pointer}[{self.offset(store.buffer, store.offset)}]", value, store
            )

        self.statement(axes, text)

    def update(self, element: str, value: str, store: Store) -> str:
        dtype, op = store.buffer.dtype, store.combine
        if op is None or op not in OPS:
            return f"{element} = {encoded(value, dtype)};"

        def combined(old: str) -> str:
            return encoded(operation(op, dtype, [decoded(old, dtype), value]), dtype)

        if not self.collides:
            return f"{element} = {combined(element)};"
        if op == "add" and (dtype.is_float or dtype is INT32):
            return f"atomicAdd(&{element}, {value});"
        kind = f"{short_name(dtype)}_t"
        change = f"[&]({kind} old) -> {kind} {{ return {combined('old')}; }}"
        return f"update_atomically(&{element}, {change});"


LONGEST_NARROW_SUM = 128
"""A thread's float32 sum that might take more terms than this is kept in float64."""
MOST_UNROLLED = 9


def nest_step(nest: Nest, *, in_place: bool, after_checks: bool) -> KernelStep:
    """With `after_checks`, the kernel does nothing if an earlier one has reported a fault."""
    collides = nest.start is not None and bool(nest.inner)
    in_order = collides and SETTINGS.deterministic
    if in_order:  # points that may meet are then taken by one thread
        collides = False
    elif nest.start:  # every point of a scatter gets a thread
        nest = replace(nest, outer=nest.inner + nest.outer, inner=())
    elif nest.inner and not nest.part:  # a tile in registers, if that leaves enough threads
        nest = block_rows(nest, min(hint(product(a.extent for a in nest.outer)) // FULL_GPU, 4))
    writer = _KernelWriter(
        nest, Geometry(1) if in_order else choose_geometry(nest), collides=collides
    )
    if after_checks:
        writer.line("if (fault->check) return;")
    rows = writer.write_rows()

    arguments = writer.passed()
    parameters, head = [], [f"    using namespace {'narrow' if _is_narrow(nest) else 'wide'};"]
    for what, name in writer.arguments.items():
        if isinstance(what, Buffer):
            parameters.append(
                f"{writer.pointer_type(what)}{'' if in_place else '__restrict__ '}{name}"
            )
        elif isinstance(what, Check):
            parameters.append(f"u64 {name}")
        else:
            parameters.append(f"i64 {name}_given")
            head.append(f"    const index_t {name} = {name}_given;")
    if after_checks or nest.checks:
        parameters.append("fault_t *fault")
        arguments.append(FaultRecord)
    threads = writer.geometry.threads
    opening = f'extern "C" __global__ void __launch_bounds__({threads}) {NAME}(\n        '
    text = "\n".join([f"{opening}{', '.join(parameters)}) {{", *head, *writer.lines, "}\n"])
    return KernelStep(
        KernelSource(text, prelude()), arguments, ceildiv(rows, writer.geometry.rows), threads
    )


def _is_narrow(nest: Nest) -> bool:
    """Whether every index, and every part of one, stays within 32 bits."""
    nested = [arg for index in nest.indices for atom in atoms_in(index) for arg in atom.args]
    limits = [bounds(index) for index in (*nest.indices, *nested)]
    counts = [product(axis.extent for axis in axes) for axes in (nest.outer, nest.inner)]
    return fits_int32(*counts) and all(
        low is not None and high is not None and fits_int32(-low, high) for low, high in limits
    )


class _KernelWriter(_ThreadWriter):
    def __init__(self, nest: Nest, geometry: Geometry, *, collides: bool) -> None:
        super().__init__(nest, geometry.width, collides=collides)
        self.geometry = geometry

    def steps(self, axis: Axis) -> Index:
        """How many times a thread can stand somewhere along `axis`."""
        if axis != self.nest.vector:
            return axis.extent
        return divide_exactly(axis.extent, self.width) or ceildiv(axis.extent, self.width)

    def unravel(self, position: str, axes: Sequence[Axis]) -> None:
        for axis in reversed(axes):
            extent = self.size(self.steps(axis)) if axis != axes[0] else ""
            text = f"{position} % {extent}" if extent else position
            scale = f" * {self.width}" if axis == self.nest.vector and self.width > 1 else ""
            self.line(f"const index_t {axis.name} = {text}{scale};")
            position += f" / {extent}"

    def write_rows(self) -> Index:
        nest, shape = self.nest, self.geometry
        rows = product(map(self.steps, nest.outer))
        near, far = f"threadIdx.x % {shape.team}", f"threadIdx.x / {shape.team}"
        if not shape.team_is_adjacent:
            near, far = f"threadIdx.x / {shape.rows}", f"threadIdx.x % {shape.rows}"
        row = f"(index_t)blockIdx.x * {shape.rows} + {far if shape.team > 1 else 'threadIdx.x'}"
        if shape.team == 1:
            self.line(f"const uindex_t row = {row};")
            self.line(f"if (row >= {self.argument(rows)}) return;")
        else:  # spare threads repeat the last row, since all must reach the barriers
            self.line(f"const uindex_t row = index_minimum({row}, {self.argument(rows)} - 1);")
            self.line(f"const uindex_t tid = {near};")
        self.unravel("row", nest.outer)

        vector = nest.vector
        if vector is None or divide_exactly(vector.extent, self.width) is not None:
            self.write_row()
            return rows
        extent, name = self.argument(vector.extent), vector.name
        with self.block(f"if ({name} + {self.width} <= {extent})"):
            self.write_row()
        self.width = 1
        with self.block(f"else for (index_t rest = {name}; rest < {extent}; rest++)"):
            self.line(f"const index_t {name} = rest;")
            self.write_row()
        return rows

    def write_row(self) -> None:
        for sweep in self.nest.sweeps if self.nest.inner else ():
            self.write_sweep(sweep)
        stores = [s for s in self.nest.stores if not (self.nest.inner and s.is_per_element)]
        if self.geometry.team == 1:
            self.write_stores(stores)
        elif stores:
            with self.block("if (tid == 0)"):
                self.write_stores(stores)

    def write_sweep(self, sweep: Sweep) -> None:
        self.hoist(sweep.roots, self.nest.inner)
        sums = {total: self.start_sum(total) for total in sweep.totals}
        across = frozenset(axis for axis in self.nest.inner if axis == self.nest.vector)

        def accumulate(total: Accumulator, name: str) -> None:
            running = name + "[l]" * self.varies(total.axes)
            step = operation(total.op, self.sum_type(total), [running, self.lane(total.args[0])])
            self.statement(total.axes | across, lambda: f"{running} = {step};")

        def body() -> None:
            for total, name in sums.items():
                accumulate(total, name)
            self.write_stores(sweep.stores)

        if self.geometry.team == 1 and not self.nest.part:
            self.write_own_loops(self.nest.inner, body)
        else:
            self.write_shared_loop(body)
        for total, name in sums.items():
            self.define(total, self.finish_sum(total, name))

    def write_own_loops(self, axes: Sequence[Axis], body: Callable[[], None]) -> None:
        if not axes:
            return body()
        axis, step = axes[0], self.width if axes[0] == self.nest.vector else 1
        points = product(each.extent for each in axes)
        if isinstance(points, int) and points <= MOST_UNROLLED * step:
            self.line("#pragma unroll")
        name = axis.name
        with self.block(
            f"for (index_t {name} = 0; {name} < {self.size(axis.extent)}; {name} += {step})"
        ):
            return self.write_own_loops(axes[1:], body)

    def write_shared_loop(self, body: Callable[[], None]) -> None:
        """The inner loops as one, in which a team's members take turns."""
        nest, team = self.nest, self.geometry.team
        length = product(map(self.steps, nest.inner))
        member = "tid" if team > 1 else "0"
        if nest.part is None and isinstance(length, int) and length <= MOST_UNROLLED * team:
            self.line("#pragma unroll")
            loop = f"for (uindex_t iter = 0; iter < {-(-length // team)}; iter++)"
            first = [f"const uindex_t at = iter * {team} + {member};"]
            first += [f"if (at >= {length}) break;"] * (length % team != 0)
        else:
            start, stop, first = member, self.size(length), []
            if nest.part:
                share = self.argument(ceildiv(length, nest.part.extent))
                start = f"part * {share} + {member}"
                stop = f"index_minimum((part + 1) * {share}, {self.argument(length)})"
            self.line("#pragma unroll 4")
            loop = f"for (uindex_t at = {start}, stop = {stop}; at < stop; at += {team})"
        with self.block(loop):
            for line in first:
                self.line(line)
            self.unravel("at", nest.inner)
            body()

    def sum_type(self, total: Accumulator) -> DType:
        nest = self.nest
        length = product(axis.extent for axis in nest.inner)
        sharers = self.geometry.team * (nest.part.extent if nest.part else 1)
        is_short = isinstance(length, int) and length <= LONGEST_NARROW_SUM * sharers  # type: ignore[operator]
        is_wide = total.op == "add" and total.dtype is FLOAT32 and not is_short
        return FLOAT64 if is_wide else total.dtype

    def start_sum(self, total: Accumulator) -> str:
        name, dtype = self.fresh("acc"), self.sum_type(total)
        identity = c_literal(identity_of(total.op, dtype), dtype)
        if self.varies(total.axes):
            self.line(f"{short_name(dtype)} {name}[{self.width}];")
            self.statement(total.axes, lambda: f"{name}[l] = {identity};")
        else:
            self.line(f"{short_name(dtype)} {name} = {identity};")
        return name

    def finish_sum(self, total: Accumulator, name: str) -> str:
        shape, dtype = self.geometry, self.sum_type(total)
        text = name + "[l]" * self.varies(total.axes)
        op = combiner(total.op, dtype)
        if shape.team_is_adjacent and shape.team > 1:
            text = f"group_reduce<{shape.team}>({text}, {combiner(total.op, dtype)})"
        elif shape.team > 1:
            text = f"group_reduce_strided<{shape.team}, {shape.rows}>({text}, {op})"
        return self.declare(total.dtype, total.axes, lambda: text)
