"""The C++ around the body of a `jt.code` op, and running it on the host."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from jitloom._engine.ir.dtypes import DType, dtype_named
from jitloom._jittor.custom import frame
from jitloom._jittor.custom.frame import Array
from jitloom._jittor.custom.preprocessor import Macros, quoting
from jitloom._jittor.custom.toolchain import entry_point, preamble


@dataclass(frozen=True)
class Code:
    """A body and its header as the user wrote them, each with the name of its argument."""

    body: str
    label: str
    header: str
    header_label: str
    options: tuple[str, ...] = ()
    aliases: tuple[tuple[str, str], ...] = ()
    const: frozenset[str] = frozenset()
    """The inputs whose elements are declared `const`."""

    @property
    def texts(self) -> dict[str, str]:
        return {self.label: self.body, self.header_label: self.header}


class Operand(NamedTuple):
    name: str
    rank: int
    dtype: DType

    @property
    def extents(self) -> list[str]:
        return [f"{self.name}_shape{axis}" for axis in range(self.rank)]


class Signature(NamedTuple):
    """All that the binary depends on. Extents and `data` are arguments."""

    operands: tuple[Operand, ...]
    index_type: str


def signature_of(inputs: Sequence[Array], outputs: Sequence[Array]) -> Signature:
    operands = [
        Operand(f"{role}{number}", len(array.shape), array.dtype)
        for role, arrays in (("in", inputs), ("out", outputs))
        for number, array in enumerate(arrays)
    ]
    return Signature(tuple(operands), frame.index_type([a.shape for a in (*inputs, *outputs)]))


class Expansion:
    """The header and the body with their macros expanded, and the text that goes around them."""

    def __init__(self, code: Code, signature: Signature) -> None:
        self.operands = operands = signature.operands
        self.pointers = {
            o.name: f"{'const ' * (o.name in code.const)}{o.dtype}* {o.name}_p" for o in operands
        }
        self.values = {f"{each.name}_type": each.dtype.name for each in operands}
        self.values |= {f"{each.name}_dim": str(each.rank) for each in operands}
        self.kernel_macros = self._kernel_macros()
        macros = Macros(self.values | self.kernel_macros, {o.name: o.rank for o in operands})
        macros.aliases |= {"out": "out0", **dict(code.aliases)}
        self.header = macros.expand(code.header, code.header_label)
        self.body = macros.expand(code.body, code.label)
        self.aliases = macros.aliases

    def _kernel_macros(self) -> dict[str, str]:
        declared, passed = [], []
        for each in self.operands:
            declared += [self.pointers[each.name], *(f"index_t {n}" for n in each.extents)]
            passed += [f"{each.name}_p", *each.extents]
        return {"ARGS_DEF": ", ".join(declared), "ARGS": ", ".join(passed), "PRECALC": self.strides}

    @property
    def strides(self) -> str:
        return " ".join(
            f"const index_t {o.name}_stride{axis} = {' * '.join(o.extents[axis + 1 :]) or 1};"
            for o in self.operands
            for axis in range(o.rank)
        )

    @property
    def definitions(self) -> str:
        lines = [f"#define {name} {value}" for name, value in self.values.items()]
        return "\n".join(["#define JIT 1", *lines, ""])

    def function(self, body: str) -> str:
        """Defines `jittor::jitloom_body`. The inner braces let `body` reuse any name."""
        lines = ["const Data& data = jitloom_frame->data;"]
        for number, each in enumerate(self.operands):
            name = each.name
            lines.append(f"Var* const {name} = jitloom_frame->vars + {number};")
            lines.append(f"{self.pointers[name]} = {name}->ptr<{each.dtype}>();")
            lines += [f"index_t {n} = {name}->shape[{i}];" for i, n in enumerate(each.extents)]
        lines += [self.strides, "{"]
        lines += [f"Var* const {alias} = {target};" for alias, target in self.aliases.items()]
        head = "namespace jittor { static void jitloom_body(detail::Frame* jitloom_frame) {"
        return "\n".join(['#line 1 "prologue"', head, *lines, f"{{{body}}}}}}}}}", ""])


CALL_BODY = "jittor::jitloom_body(jitloom_frame);"

_MAY_DROP_CONST = re.compile(r'(?<!&)&(?!&)|\*\s*[)>]|\bptr\s*<|mem_ptr|##|#\s*include\s*"')
"""An address or a reference, a pointer cast, a Var's own pointer, or text that is not seen here."""


def const_inputs(code: Code, signature: Signature) -> set[str]:
    """The inputs that are only subscripted, so that as `const` any write to them fails to build."""
    with quoting(code.texts):
        expansion = Expansion(code, signature)
    text = expansion.header + expansion.body
    for name in ("ARGS_DEF", "ARGS"):  # they pass each pointer on under its own name
        text = text.replace(expansion.kernel_macros[name], "")
    if _MAY_DROP_CONST.search(text):
        return set()
    inputs = {each.name for each in signature.operands if each.name.startswith("in")}
    return inputs - set(re.findall(r"\b(in\d+)_p\b(?!\s*\[)", text))


def as_bits(array: Array) -> Array:
    """Flat and unsigned, so that NaNs compare equal and the two zeros do not."""
    dtype = dtype_named(f"uint{8 * array.dtype.itemsize}")
    return Array(array.memory, (frame.capacity_of(array.shape),), dtype)


@lru_cache(maxsize=1024)
def _compiled(code: Code, signature: Signature) -> int:
    with quoting(code.texts):
        expansion = Expansion(code, signature)
        unit = preamble(signature.index_type, "host.h") + "#define JIT_cpu 1\n"
        unit += expansion.definitions + expansion.header + expansion.function(expansion.body)
        return entry_point(unit, CALL_BODY, code.options)


class HostRunner:
    """Runs `cpu_src`. The GPU's runner has the same members."""

    def prepare(self, code: Code, signature: Signature) -> None:
        """Compile it, or raise `CompileError`."""
        _compiled(code, signature)

    def fill(self, target: int, byte: int, count: int) -> None:
        ctypes.memset(target, byte, count)

    def copy(self, target: int, source: int, count: int) -> None:
        ctypes.memmove(target, source, count)

    def differs(self, a: Array, b: Array) -> bool:
        x, y = (np.frombuffer(_raw(each), as_bits(each).dtype.numpy) for each in (a, b))
        return not np.array_equal(x, y)

    def run(
        self, code: Code, inputs: list[Array], outputs: list[Array], data: Mapping[str, float]
    ) -> list[Array]:
        """Returns the outputs, in their final shapes."""
        address = _compiled(code, signature_of(inputs, outputs))
        table = frame.descriptors([*inputs, *outputs])
        frame.enter(code.label, address, table, data)
        return frame.with_final_shapes(code.label, table[:], inputs, outputs)


def _raw(array: Array) -> memoryview:
    return memoryview((ctypes.c_char * array.nbytes).from_address(array.memory.address))
