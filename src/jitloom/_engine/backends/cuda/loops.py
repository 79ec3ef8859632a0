"""Write a nest as a CUDA kernel: a team of threads for each row."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from jitloom._engine.backends.c_writer import c_literal, short_name
from jitloom._engine.backends.compiled import FaultRecord
from jitloom._engine.backends.cuda.geometry import FULL_GPU, Geometry, choose_geometry
from jitloom._engine.backends.cuda.lanes import LaneWriter, combiner, operation
from jitloom._engine.backends.cuda.steps import KernelStep, fits_int32, prelude
from jitloom._engine.backends.kernel_cache import NAME, KernelSource
from jitloom._engine.backends.settings import SETTINGS
from jitloom._engine.compiler.blocking import block_rows
from jitloom._engine.compiler.nest import Nest, Sweep
from jitloom._engine.compiler.terms import Buffer, Check, Total
from jitloom._engine.ir.algebra import ceildiv, divide_exactly
from jitloom._engine.ir.dtypes import FLOAT32, FLOAT64, DType
from jitloom._engine.ir.expr import Axis, Index, atoms_in, hint, product
from jitloom._engine.ir.ranges import bounds
from jitloom._engine.ir.reindex import identity_of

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


class _KernelWriter(LaneWriter):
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

        def accumulate(total: Total, name: str) -> None:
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

    def sum_type(self, total: Total) -> DType:
        nest = self.nest
        length = product(axis.extent for axis in nest.inner)
        sharers = self.geometry.team * (nest.part.extent if nest.part else 1)
        is_short = isinstance(length, int) and length <= LONGEST_NARROW_SUM * sharers  # type: ignore[operator]
        is_wide = total.op == "add" and total.dtype is FLOAT32 and not is_short
        return FLOAT64 if is_wide else total.dtype

    def start_sum(self, total: Total) -> str:
        name, dtype = self.fresh("acc"), self.sum_type(total)
        identity = c_literal(identity_of(total.op, dtype), dtype)
        if self.varies(total.axes):
            self.line(f"{short_name(dtype)} {name}[{self.width}];")
            self.statement(total.axes, lambda: f"{name}[l] = {identity};")
        else:
            self.line(f"{short_name(dtype)} {name} = {identity};")
        return name

    def finish_sum(self, total: Total, name: str) -> str:
        shape, dtype = self.geometry, self.sum_type(total)
        text = name + "[l]" * self.varies(total.axes)
        op = combiner(total.op, dtype)
        if shape.team_is_adjacent and shape.team > 1:
            text = f"group_reduce<{shape.team}>({text}, {combiner(total.op, dtype)})"
        elif shape.team > 1:
            text = f"group_reduce_strided<{shape.team}, {shape.rows}>({text}, {op})"
        return self.declare(total.dtype, total.axes, lambda: text)
