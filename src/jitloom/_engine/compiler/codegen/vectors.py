"""The statements of a loop's body in C, with GCC's and Clang's vector extensions.

Every value is a vector, whose lanes run along the nest's vector axis. One that does not vary along
that axis is a splat.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from jitloom._engine.compiler import terms
from jitloom._engine.compiler.codegen.writer import (
    INFIX,
    STORAGE,
    NestWriter,
    c_literal,
    decoded,
    encoded,
    short_name,
)
from jitloom._engine.compiler.lanes import (
    drift,
    first_remainders,
    is_alike_in_all_lanes,
    window_vectors,
)
from jitloom._engine.compiler.loop_passes.simd_schedule import SimdSchedule
from jitloom._engine.compiler.nest import Store
from jitloom._engine.compiler.terms import Buffer, Indirect, Term
from jitloom._engine.ir.algebra import mod
from jitloom._engine.ir.dtypes import BOOL, INT32, INT64, DType
from jitloom._engine.ir.elementwise import CAST, OPS
from jitloom._engine.ir.expr import (
    Atom,
    Axis,
    Function,
    Index,
    Mask,
    axes_of,
    coefficients,
    stride_along,
)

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
        # Wrap, as NumPy does.
        source = INT32 if target.itemsize < 4 else INT64
        value = f"CONVERT({value}, {short_name(source)})"
    elif source.is_integer and source.itemsize < 4 and target.is_float:
        value, source = conversion(value, source, INT32), INT32
    if source.is_integer and target.is_integer:
        # GCC converts lane by lane where the width changes more than twofold.
        least, most = sorted((source.itemsize, target.itemsize))
        if least == 1 and most >= 4:
            widened = f"widen_{short_name(source)}({value})"
            value = widened if source.itemsize == 1 else f"low_bytes(CONVERT({value}, i32))"
        elif most > 2 * least:
            value = f"CONVERT({value}, {source.kind[0]}32)"
    if source.working is not target.working:
        value = f"CONVERT({value}, {short_name(target.working)})"
    return value if target is target.working else f"round_{short_name(target)}({value})"


def _is_exact_in(dtype: DType, term: Term) -> bool:
    """Whether a float32 is sure to fit a 16-bit `dtype`, as the greater of two such floats is."""
    if term.dtype is not dtype.working or term.dtype is dtype:
        return False
    if isinstance(term, terms.Literal):
        return bool(dtype.convert(term.constant.value) == term.constant.value)
    if not isinstance(term, terms.Apply):
        return False
    if term.op is CAST:
        return term.args[0].dtype is dtype
    only_chooses = term.op.name in ("maximum", "minimum", "neg", "abs")
    return only_chooses and all(_is_exact_in(dtype, arg) for arg in term.args)


class VectorWriter(NestWriter):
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

    def mask_varies(self, *mask: Index) -> bool:
        vector, lanes = self.nest.vector, self.schedule.lanes
        varying = (condition for condition in mask if self.varies(condition))
        return bool(vector and any(not is_alike_in_all_lanes(c, vector, lanes) for c in varying))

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
            case terms.Apply() if term.op is CAST and _is_exact_in(term.dtype, term.args[0]):
                return self.declare(term.dtype, args[0])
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
                self.line(f"CHECK({failed}, {count}, {self.argument(term)}, {value}, {size});")
                return value
        raise AssertionError(f"{term} is computed by its loop")

    def has_drift(self, index: Index) -> bool:
        assert self.nest.vector is not None
        return drift(index, self.nest.vector, self.schedule.lanes) is not None

    def lane_drift(self, index: Index) -> str:
        """A vector of how much greater `index` is in each lane than in the first."""
        parts = [
            f"{self.atom_drift(atoms[0])}{f' * {scale}' * (scale != 1)}"
            for atoms, scale in coefficients(index).items()
            if self.varies(*atoms)
        ]
        return f"({' + '.join(parts)})" if parts else "splat_i32(0)"

    def atom_drift(self, atom: Atom) -> str:
        if not isinstance(atom, Function):
            return "(i32){IOTA}"
        (a, b), vector, lanes = atom.args, self.nest.vector, self.schedule.lanes
        if atom.name in ("minimum", "maximum"):
            gap, drifts = self.index(a - b), f"{self.lane_drift(a)}, {self.lane_drift(b)}"
            return f"drift_{atom.name}({gap}, {drifts})"
        assert vector is not None
        assert isinstance(b, int)
        phases = first_remainders(a, b, vector, lanes)
        phase = phases[0] if len(phases) == 1 else self.index(mod(a, b))
        return f"drift_{atom.name}({phase}, {self.lane_drift(a)}, {b})"

    def lane_values(self, index: Index, dtype: DType) -> str | None:
        """`index` in each lane, wrapped around to `dtype`, if vector arithmetic can give it."""
        kind, parts = short_name(dtype), []
        for atoms, scale in coefficients(index).items():
            if len(atoms) == 1 and self.varies(atom := atoms[0]):
                if isinstance(atom, Indirect):
                    values = f"CONVERT({self.value(atom.term)}, {kind})"
                    index -= atom * scale
                elif atom == self.nest.vector and not isinstance(scale, int):
                    values = f"({splat(self.index(atom), dtype)} + ({kind}){{IOTA}})"
                    index -= atom * scale
                else:
                    continue
                parts.append(values + f" * ({kind}_t)({self.index(scale)})" * (scale != 1))
        if self.varies(index):
            if not self.has_drift(index):
                return None
            parts.append(f"CONVERT({self.lane_drift(index)}, {kind})")
        return f"({' + '.join([splat(self.index(index), dtype), *parts])})"

    def position(self, term: terms.Position) -> str:
        dtype = INT32 if term.dtype is INT32 else INT64
        stride, kind = self.stride(term.expr), short_name(dtype)
        if stride is None:
            if (value := self.lane_values(term.expr, dtype)) is None:
                with self.each_lane() as loop:
                    value = self.by_lane(dtype, self.index(term.expr), loop)
        else:
            value = splat(self.index(term.expr), dtype)
            if stride != 0:
                value = f"({value} + ({kind}){{IOTA}} * ({kind}_t)({self.index(stride)}))"
        return self.declare(term.dtype, conversion(value, dtype, term.dtype))

    def lanes_where(self, mask: Mask) -> str:
        uniform = tuple(condition for condition in mask if not self.mask_varies(condition))
        parts = [f"splat_i32(-({self.condition(uniform)}))"] if uniform else []
        for condition in (condition for condition in mask if condition not in uniform):
            if self.has_drift(condition):
                parts.append(f"drift_mask({self.index(condition)}, {self.lane_drift(condition)})")
            elif bound := self.bound_on_data(condition):
                parts.append(bound)
            elif values := self.lane_values(condition, INT64):
                parts.append(operation("le", INT64, [splat("0", INT64), values]))
            else:
                with self.each_lane() as loop:
                    parts.append(self.by_lane(BOOL, f"-({self.condition((condition,))})", loop))
        return " & ".join(parts) or "splat_i32(-1)"

    def bound_on_data(self, condition: Index) -> str | None:
        """One comparison, if `condition` only bounds a term."""
        varying = [(a, s) for a, s in coefficients(condition).items() if self.varies(*a)]
        match varying:
            case [((Indirect(term=term) as atom,), 1 | -1 as sign)]:
                value, limit = self.value(term), self.index((atom * sign - condition) * sign)
                if term.dtype is INT32:
                    return f"{'at_least' if sign == 1 else 'at_most'}({value}, {limit})"
                pair = [splat(limit, INT64), f"CONVERT({value}, i64)"]
                return operation("le", INT64, pair if sign == 1 else pair[::-1])
        return None

    def wanted_lanes(self, mask: Mask) -> str:
        wanted = [self.value(terms.predicate(mask))] if mask else []
        return " & ".join(wanted + [f"tail_mask({self.lanes})"] * (self.lanes != ALL_LANES))

    def gathered(self, buffer: Buffer, offset: Index, mask: Mask) -> str:
        """The elements, as they are stored, of a load whose lanes are not adjacent."""
        storage, vector = STORAGE.get(buffer.dtype, buffer.dtype), self.nest.vector
        kind, pointer, lanes = short_name(storage), self.argument(buffer), self.schedule.lanes
        assert vector is not None
        is_whole, start = not mask and self.lanes == ALL_LANES, self._starts[buffer]
        if count := window_vectors(offset, vector, lanes):
            low, _ = drift(offset, vector, lanes) or (0, 0)
            at, drifts = self.offset(buffer, offset), self.lane_drift(offset)
            bits = f"i{8 * storage.itemsize}"
            if count == 1 and not (low or mask):
                whole = f"load_{bits}((const {bits}_t *){pointer} + ({at}))"
                return f"({kind})PERMUTED({bits}, {whole}, {drifts})"
            ends = f"-{self.argument(start)}, {self.argument(buffer.size - 1 - start)}"
            window = f"({at}), {drifts}, {low}, {count}, {int(bool(low or mask))}, {ends}"
            text = f"({kind})WINDOW({bits}, {pointer}, {window})"
            choice = [self.wanted_lanes(mask), text, splat("0", storage)]
            return operation("where", storage, choice) if mask else text
        fits = isinstance(buffer.size, int) and buffer.size < 1 << 31
        width = INT32 if fits else INT64
        is_plain = is_whole and (self.stride(offset) is not None or not fits)
        if not is_plain and (offsets := self.lane_values(offset, width)):
            wanted = self.wanted_lanes(mask) or "splat_i32(-1)"
            first = f"{pointer} - {self.argument(start)}"
            if fits and storage.itemsize == 4:
                return f"({kind})gather_f32({first}, {offsets}, {wanted})"
            return f"MASKED_GATHER({kind}, {first}, {short_name(width)}, {offsets}, {wanted})"
        with self.each_lane() as loop:
            if is_whole:
                return f"GATHER({kind}, {self.element(buffer, offset)})"
            guarded = f"{loop} if ({self.condition(mask)})" if mask else loop
            return self.by_lane(storage, self.element(buffer, offset), guarded)

    def load(self, buffer: Buffer, offset: Index, mask: Mask) -> str:
        if buffer is self.schedule.epilogue_of:
            address = "block + (i1 - row) * pitch + (i2 - column)"
            return self.declare(buffer.dtype, f"load_{short_name(buffer.dtype)}({address})")
        storage = STORAGE.get(buffer.dtype, buffer.dtype)
        kind, pointer, stride = short_name(storage), self.argument(buffer), self.stride(offset)
        is_ragged = self.mask_varies(*mask)
        if stride == 1 or not (self.varies(offset) or is_ragged):
            address = f"{pointer} + ({self.offset(buffer, offset)})"
            if stride == 0:
                text = f"splat_{kind}({pointer}[{self.offset(buffer, offset)}])"
            elif is_ragged or self.lanes != ALL_LANES:
                wanted = self.wanted_lanes(mask if is_ragged else ())
                text = f"load_masked_{kind}({address}, {wanted})"
            else:
                text = f"load_{kind}({address})"
            if mask and not is_ragged:
                text = f"{self.condition(mask)} ? {text} : splat_{kind}(0)"
        else:
            text = self.gathered(buffer, offset, mask)
        return self.declare(buffer.dtype, decoded(text, buffer.dtype))

    def store(self, store: Store) -> None:
        dtype, value = store.buffer.dtype, self.value(store.value)
        if self.nest.base and self.nest.vector in self.nest.inner:
            return self.scatter_in_order(store, value)
        if store.combine not in (None, "set"):
            old = self.load(store.buffer, store.offset, store.mask)
            value = self.declare(dtype, operation(store.combine, dtype, [old, value]))
        storage, pointer = STORAGE.get(dtype, dtype), self.argument(store.buffer)
        if storage is not dtype:
            is_cast = isinstance(store.value, terms.Apply) and store.value.op is CAST
            is_exact = is_cast and dtype.is_float and store.combine in (None, "set")
            bits = f"truncate_{short_name(dtype)}({value})" if is_exact else encoded(value, dtype)
            value = self.declare(storage, bits)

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
        return None

    def scatter_in_order(self, store: Store, value: str) -> None:
        """Lanes may collide, so only their addresses and values are computed together."""
        dtype, offset = store.buffer.dtype, store.offset - self._starts[store.buffer]
        storage = STORAGE.get(dtype, dtype)
        if (offsets := self.lane_values(offset, INT64)) is None:
            with self.each_lane() as loop:
                offsets = self.by_lane(INT64, self.index(offset), loop)
        places = f"{offsets} * {storage.itemsize} + (i64_t){self.argument(store.buffer)}"
        if store.mask:  # a branch on data is hard to predict, so these go to scratch memory
            wanted = self.value(terms.predicate(store.mask))
            places = f"select_i64({wanted}, {places}, splat_i64((i64_t)scratch))"
        place = f"*({short_name(storage)}_t *){self.declare(INT64, places)}[l]"
        if storage is not dtype:
            value = self.declare(storage, encoded(value, dtype))
        if store.combine in (None, "set") or store.combine in INFIX:
            update = f"{INFIX.get(store.combine or '', '')}= {value}[l]"
        else:
            pair = [splat(place, dtype), splat(f"{value}[l]", dtype)]
            update = f"= {operation(store.combine, dtype, pair)}[0]"
        if self.lanes == ALL_LANES:
            self.line(f"#pragma GCC unroll {self.schedule.lanes}")
        self.line(f"EACH_LANE({self.lanes}) {place} {update};")
