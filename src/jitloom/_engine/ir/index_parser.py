"""Jittor's index strings, such as "i3*2-1+i5" and "@e0(i0)", parsed into index expressions.

The strings are C, so `/` and `%` truncate. They are parsed once, into nested tuples whose only
ints are the literals; as a size attribute, such a tree lets the literals change for free.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NoReturn, TypeAlias

from jitloom._engine.errors import IndexSyntaxError
from jitloom._engine.ir import algebra
from jitloom._engine.ir.algebra import bounds, nonnegative
from jitloom._engine.ir.expr import Index, Lookup, as_index, coefficients, is_size, terms_of
from jitloom._engine.ir.sizes import as_size
from jitloom._engine.purity import opaque, pure

Tree: TypeAlias = Any
"""A literal, a name, or a tuple of an operator and its operand trees."""

MAX_TOKENS = 256
MAX_TERMS = 256
MAX_MAGNITUDE = 1 << 62

_TOKEN = re.compile(r"\s*([0-9]+|@?[A-Za-z_]\w*|<<|>>|<=|>=|==|!=|&&|\|\||[-+*/%<>!~&|^?:(),])")
_LEVELS = ("||", "&&", "|", "^", "&", "== !=", "< <= > >=", "<< >>", "+ -", "* / %")
_ARITHMETIC = frozenset(("+", "-", "*", "<<", "unary-", "unary~"))
_PRECEDENCE = {op: level for level, ops in enumerate(_LEVELS) for op in ops.split()}


@lru_cache(maxsize=4096)
@pure
def parse(text: str) -> Tree:
    parser = _Parser(text)
    tree = parser.conditional()
    parser.expect("")
    return tree


class _Parser:
    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens: list[str] = []
        position, end = 0, len(text.rstrip())
        while position < end:
            match = _TOKEN.match(text, position)
            if match is None:
                self.fail(f"has an unexpected {text[position:].lstrip()[0]!r}")
            self.tokens.append(match[1])
            position = match.end()
        if len(self.tokens) > MAX_TOKENS:
            self.fail(f"has more than {MAX_TOKENS} tokens")
        self.tokens = ["", *reversed(self.tokens)]

    def fail(self, problem: str) -> NoReturn:
        raise IndexSyntaxError(f"The index string {self.text!r} {problem}.")

    def accept(self, token: str) -> bool:
        if self.tokens[-1] != token:
            return False
        self.tokens.pop()
        return True

    def expect(self, token: str) -> None:
        if not self.accept(token):
            self.unexpected(repr(token) if token else "its end")

    def unexpected(self, wanted: str) -> NoReturn:
        found = f"has {self.tokens[-1]!r}" if self.tokens[-1] else "ends"
        self.fail(f"{found} where {wanted} should be")

    def conditional(self) -> Tree:
        condition = self.binary(0)
        if not self.accept("?"):
            return condition
        chosen = self.conditional()
        self.expect(":")
        return "?", condition, chosen, self.conditional()

    def binary(self, least: int) -> Tree:
        left = self.operand()
        while _PRECEDENCE.get(self.tokens[-1], -1) >= least:
            op = self.tokens.pop()
            left = op, left, self.binary(_PRECEDENCE[op] + 1)
        return left

    def operand(self) -> Tree:
        token = self.tokens[-1]
        if token in ("-", "+", "!", "~"):
            return f"unary{self.tokens.pop()}", self.operand()
        if self.accept("("):
            inner = self.conditional()
            self.expect(")")
            return inner
        if token.isdigit():
            if len(token) > 18:
                self.fail(f"has the number {token}, which is too large")
            if token[0] == "0" and not set(token).isdisjoint("89"):
                self.fail(f"has the number {token}, whose leading zero makes it octal")
            return int(self.tokens.pop(), 8 if token[0] == "0" else 10)
        if not token.lstrip("@").isidentifier():
            self.unexpected("a number or a name")
        self.tokens.pop()
        if not self.accept("("):
            return token
        if token not in _FUNCTIONS and not re.fullmatch(r"@e[0-9]{1,4}", token):
            self.fail(f"calls {token}, but only min, max, abs and @e0, @e1, ... can be called")
        args = [self.conditional()]
        while self.accept(","):
            args.append(self.conditional())
        self.expect(")")
        if token in _FUNCTIONS and len(args) != (1 if token == "abs" else 2):
            self.fail(f"gives {token} the wrong number of arguments")
        return token, *args


def truth(index: Index) -> Index:
    """1 where `index` is not zero, else 0."""
    return index if bounds(index) == (0, 1) else nonnegative(index - 1) + nonnegative(-index - 1)


def allowing_for_overflow(index: Index) -> Index:
    """Range analysis reasons about true integers, and kernels wrap around.

    An index that may overflow is hidden from the analysis, or one of its bounds would spare it a
    check that it needs.
    """
    known = [bound for bound in bounds(index) if bound is not None]
    is_safe = len(known) != 1 and all(map(_fits, known))
    return index if is_safe else algebra.function("bitor", index, 0)


def _fits(size: Index) -> bool:
    return -MAX_MAGNITUDE < as_size(size) < MAX_MAGNITUDE


def _shift_scale(count: Index) -> int:
    if not is_size(count) or not 0 <= as_size(count) < 63:
        raise IndexSyntaxError("An index string can shift only by a constant from 0 to 62.")
    return 1 << int(as_size(count))


_FUNCTIONS: dict[str, Callable[..., Index]] = {
    "min": algebra.minimum,
    "max": algebra.maximum,
    "abs": lambda a: algebra.maximum(a, -a),
}
_OPERATORS: dict[str, Callable[..., Index]] = {
    **_FUNCTIONS,
    "unary+": lambda a: a,
    "unary-": lambda a: -a,
    "unary~": lambda a: -a - 1,
    "unary!": lambda a: 1 - truth(a),
    "+": lambda a, b: a + b,
    "-": lambda a, b: a - b,
    "*": lambda a, b: a * b,
    "/": algebra.quotient,
    "%": algebra.remainder,
    "<<": lambda a, b: a * _shift_scale(b),
    ">>": lambda a, b: algebra.floordiv(a, _shift_scale(b)),
    "&": lambda a, b: algebra.function("bitand", a, b),
    "|": lambda a, b: algebra.function("bitor", a, b),
    "^": lambda a, b: algebra.function("bitxor", a, b),
    "<": lambda a, b: nonnegative(b - a - 1),
    "<=": lambda a, b: nonnegative(b - a),
    ">": lambda a, b: nonnegative(a - b - 1),
    ">=": lambda a, b: nonnegative(a - b),
    "==": lambda a, b: nonnegative(a - b) * nonnegative(b - a),
    "!=": lambda a, b: truth(a - b),
    "&&": lambda a, b: truth(a) * truth(b),
    "||": lambda a, b: algebra.maximum(truth(a), truth(b)),
    "?": lambda condition, a, b: b + truth(condition) * (a - b),
}


@opaque
class Scope:
    """The names and index operands that a set of strings may use."""

    def __init__(
        self, names: Mapping[str, Index], operands: Sequence[Sequence[Index]], who: str
    ) -> None:
        self.who = who
        self.names = names
        self.operands = operands
        self.conditions: list[Index] = []
        """At least zero wherever the lookups seen so far fall inside their operands."""

    def fail(self, problem: str) -> NoReturn:
        raise IndexSyntaxError(f"In {self.who}, an index string {problem}.")

    def resolve(self, tree: Tree) -> Index:
        if isinstance(tree, str):
            if tree not in self.names:
                self.fail(f"uses {tree!r}, but the names are {', '.join(self.names)}")
            return self.names[tree]
        if not isinstance(tree, tuple):
            return as_index(tree)
        op, args = tree[0], [self.resolve(arg) for arg in tree[1:]]
        if op in ("/", "%") and args[1] == 0:
            self.fail("divides by zero")
        result = _OPERATORS[op](*args) if op in _OPERATORS else self._lookup(int(op[2:]), args)
        if len(terms_of(result)) > MAX_TERMS:
            self.fail(f"expands to more than {MAX_TERMS} terms")
        if op not in _ARITHMETIC:
            return result
        if not all(map(_fits, coefficients(result).values())):
            self.fail("has constants that do not fit in 63 bits")
        return allowing_for_overflow(result)

    def _lookup(self, number: int, args: list[Index]) -> Index:
        if number >= len(self.operands):
            self.fail(f"reads @e{number}, but has {len(self.operands)} extras")
        extents = self.operands[number]
        if len(args) != len(extents):
            self.fail(
                f"gives @e{number} {len(args)} subscripts, "
                f"but that extra has shape {[as_size(extent) for extent in extents]}"
            )
        self.conditions += algebra.bounds_mask(args, extents)
        if 0 in extents:
            return 0
        pairs = zip(args, extents, strict=True)
        return Lookup(number, *(algebra.maximum(algebra.minimum(i, n - 1), 0) for i, n in pairs))
