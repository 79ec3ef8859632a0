"""A stage's variant in C: the table that library.c reads, and the function that binds its sizes."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import TypeAlias

from jitloom._capture.function import ConversionError
from jitloom._capture.serialize.stages import Stage
from jitloom._engine.backends.cpu.rounds import FORK
from jitloom._engine.backends.kernel_cache import KernelSource
from jitloom._engine.ir.expr import Expr, Function, Index, Symbol
from jitloom._engine.ir.node import ArrayType
from jitloom._interop.exported_model import Weight
from jitloom._interop.native.literals import dtype_code, initializer, string
from jitloom._interop.native.variants import Variant
from jitloom._interop.native.weights import WeightSection

Word: TypeAlias = "Index | str"
_FORMULAS = {"nonnegative": "{} >= 0", "bitand": "{} & {}", "bitor": "{} | {}", "bitxor": "{} ^ {}"}


class VariantWriter:
    def __init__(self, weights: Mapping[int, Weight], section: WeightSection) -> None:
        """`weights` are the variables that never change."""
        self._weights, self._section = weights, section
        self.kernels: dict[KernelSource, None] = {}
        self.most_words = self.most_slots = 1

    def definition(self, name: str, stage: Stage, variant: Variant) -> str:
        """Of a `variant_t` of library.c."""
        words, sizes = self._words(stage, variant), _SizeWriter()
        sizes.require(variant)
        patches = [(n, sizes.index(x)) for n, x in enumerate(words) if isinstance(x, Expr)]
        self.most_words = max(self.most_words, len(words))
        checks = [
            initializer(map(string, (call.function.name, what, call.line)))
            for origin, what in variant.template.checks
            for call in [stage.calls[origin]]
        ]
        table = initializer([0 if isinstance(x, Expr) else x for x in words])
        statements = "".join(f"    {each}\n" for each in sizes.statements)
        return (
            f"static const check_t *{name}(const int64_t *s, int64_t *words) {{\n"
            f"    static const int64_t table[] = {table};\n"
            f"    static const int32_t patches[][2] = {initializer(map(initializer, patches))};\n"
            f"    static const check_t checks[] = {initializer(checks)};\n"
            f"    int64_t t[{len(sizes.known) + 1}];\n{statements}"
            f"    memcpy(words, table, sizeof table);\n"
            f"    for (int n = 0; n < {len(patches)}; n++)\n"
            "        words[patches[n][0]] = t[patches[n][1]];\n"
            f"    return checks;\n}}\n"
        )

    def _words(self, stage: Stage, variant: Variant) -> list[Word]:
        """As `run_stage` describes them."""
        template = variant.template
        slots = struct.calcsize(template.frame) // 8
        self.most_slots = max(self.most_slots, slots)
        prepacks, unread = self._prepacks(stage, variant)
        counts = len(stage.inputs), len(stage.outputs), len(template.prepacks)
        words: list[Word] = [template.arena_bytes, slots, *counts]
        for n, (variable, type) in enumerate(zip(stage.inputs, variant.inputs, strict=True)):
            if weight := self._weights.get(variable):
                _check_fits(weight, type)
                words += "ADDRESS", 0 if n in unread else _address(self._section.plain(weight)), 0
            elif type.weak:
                words += "REAL_SLOT" if type.dtype.is_float else "INTEGER_SLOT", variable, 0
            else:
                words += dtype_code(type.dtype), variable, type.size * type.dtype.itemsize
        for variable, type in zip(stage.outputs, variant.outputs, strict=True):
            words += variable, dtype_code(type.dtype), len(type.extents), *type.extents
        commands: list[Word] = list(template.words)
        for position, source in template.kernels:
            if source != FORK:
                self.kernels[source] = None
                commands[position] = f"(int64_t){source.name}"
        return words + prepacks + commands

    def _prepacks(self, stage: Stage, variant: Variant) -> tuple[list[Word], set[int]]:
        """Their words, and the inputs whose plain bytes nothing reads then."""
        words, unread = list[Word](), set()
        for number, (source, _, _, inverse, sizes) in enumerate(variant.template.prepacks):
            _, tasks, offset, *_ = sizes
            weight = self._weights.get(stage.inputs[source])
            if weight and not any(isinstance(x, Expr) for x in (*sizes[:2], *sizes[3:])):
                _check_fits(weight, variant.inputs[source])
                words += _address(self._section.packed(weight, variant.template, number)), -1, 0
                unread |= {source} if inverse else set()
            else:
                words += 0, offset, tasks
        return words, unread


def _check_fits(weight: Weight, type: ArrayType) -> None:
    if (weight.array.shape, weight.array.dtype) != (type.extents, type.dtype.numpy):
        raise ConversionError(f"The saved graph needs {type} as {weight.name}, and has another.")


def _address(offset: int) -> str:
    return f"(int64_t)(jitloom_weights + {offset})"


class _SizeWriter:
    """Statements that work out each size once, in `t`, and fail where it would overflow."""

    def __init__(self) -> None:
        self.statements: list[str] = []
        self.known: dict[Expr, int] = {}

    def require(self, variant: Variant) -> None:
        """The statements return 0 unless the sizes `s` suit it."""
        for n, kind in enumerate(variant.classes):
            self._require(f"s[{n}] {'>=' if kind == 2 else '<=' if kind == -2 else '=='} {kind}")
        for guard in variant.guards:
            self._require(f"{self._text(guard.expr)} {guard.relation} 0")
        for n, size in enumerate(variant.sizes):
            self._require(f"llabs(s[{n}]) == {self._text(size)}")

    def index(self, expr: Expr) -> int:
        if expr not in self.known:
            formula = self._formula(expr)
            self.statements.append(f"t[{len(self.known)}] = {formula};")
            self.known[expr] = len(self.known)
        return self.known[expr]

    def _require(self, test: str) -> None:
        self.statements.append(f"if (!({test})) return 0;")

    def _text(self, size: Index) -> str:
        return f"t[{self.index(size)}]" if isinstance(size, Expr) else str(size)

    def _formula(self, expr: Expr) -> str:
        if isinstance(expr, Symbol):
            return f"llabs(s[{expr.slot}])"
        if isinstance(expr, Function):
            args = list(map(self._text, expr.args))
            if expr.name in ("floordiv", "mod") and isinstance(expr.args[1], Expr):
                self._require(f"{args[1]} > 0")
            return _FORMULAS.get(expr.name, f"index_{expr.name}({{}}, {{}})").format(*args)
        total = ""
        for atoms, factor in expr.terms:
            term = "" if atoms and factor == 1 else str(factor)
            for atom in atoms:
                term = f"times({term}, {self._text(atom)})" if term else self._text(atom)
            total = f"plus({total}, {term})" if total else term
        return total
