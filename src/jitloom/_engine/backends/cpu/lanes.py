"""Write terms and stores as operations on vectors, whose lanes run along the nest's vector axis.

Every value is a vector. One that does not vary along that axis has the same number in each lane.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from jitloom._engine.backends.c_writer import INFIX, STORAGE, NestWriter, c_literal, short_name
from jitloom._engine.compiler.nest import Nest, Store
from jitloom._engine.compiler.terms import (
    Apply,
    Buffer,
    Check,
    Data,
    Holds,
    Literal,
    Load,
    Position,
    Term,
    data_in,
    holds,
)
from jitloom._engine.ir.dtypes import BOOL, INT32, INT64, DType
from jitloom._engine.ir.elementwise import CAST, OPS
from jitloom._engine.ir.expr import Axis, Index, Mask, axes_of, stride_along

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

    def varying_atom(self, atom: Axis | Data) -> str:
        per_lane = self._in_lane_loop and self.nest.vector in atom.axes
        if isinstance(atom, Data):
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
            case Holds():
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
                wanted = [self.value(holds(mask))] if self.varies(*mask) else []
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

        if not self.varies(*store.indices) and any(data_in(store.mask)):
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
