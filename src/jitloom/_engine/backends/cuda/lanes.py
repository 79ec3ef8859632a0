"""Write terms and stores as one thread's statements.

A thread takes `width` neighbours along the nest's vector axis. A value that varies along that axis
is an array of so many lanes, and any other a plain scalar.
"""

from __future__ import annotations

from collections.abc import Callable

from jitloom._engine.backends.c_writer import INFIX, STORAGE, NestWriter, c_literal, short_name
from jitloom._engine.compiler.nest import Nest, Store
from jitloom._engine.compiler.terms import Apply, Check, Data, Holds, Literal, Load, Position, Term
from jitloom._engine.ir.algebra import mod, substitute
from jitloom._engine.ir.dtypes import BOOL, FLOAT32, INT32, INT64, DType
from jitloom._engine.ir.elementwise import CAST, OPS
from jitloom._engine.ir.expr import Axis, Index, Mask, axes_of, stride_along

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


class LaneWriter(NestWriter):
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

    def varying_atom(self, atom: Axis | Data) -> str:
        if isinstance(atom, Data):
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
            case Holds():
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
