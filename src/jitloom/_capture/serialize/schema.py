"""The names of format version 1, and the validation of the values that a file holds.

A stored name is a string literal of this package and never changes. None is derived from the name
of a class, a field, a composite or a primitive, so the engine is free to rename those.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from jitloom._engine.errors import JitloomError
from jitloom._engine.ir import elementwise
from jitloom._engine.ir.capture import Uncapturable
from jitloom.checkpoint._errors import CheckpointError, brief, damaged

T = TypeVar("T")

UNARY_OPS = {
    "neg": elementwise.NEG,
    "abs": elementwise.ABS,
    "floor": elementwise.FLOOR,
    "ceil": elementwise.CEIL,
    "trunc": elementwise.TRUNC,
    "rint": elementwise.RINT,
    "sqrt": elementwise.SQRT,
    "exp": elementwise.EXP,
    "expm1": elementwise.EXPM1,
    "log": elementwise.LOG,
    "log1p": elementwise.LOG1P,
    "sin": elementwise.SIN,
    "cos": elementwise.COS,
    "tan": elementwise.TAN,
    "asin": elementwise.ASIN,
    "acos": elementwise.ACOS,
    "atan": elementwise.ATAN,
    "sinh": elementwise.SINH,
    "cosh": elementwise.COSH,
    "tanh": elementwise.TANH,
    "asinh": elementwise.ASINH,
    "acosh": elementwise.ACOSH,
    "atanh": elementwise.ATANH,
    "erf": elementwise.ERF,
    "invert": elementwise.INVERT,
}
BINARY_OPS = {
    "add": elementwise.ADD,
    "sub": elementwise.SUB,
    "mul": elementwise.MUL,
    "div": elementwise.DIV,
    "floordiv": elementwise.FLOORDIV,
    "mod": elementwise.MOD,
    "pow": elementwise.POW,
    "atan2": elementwise.ATAN2,
    "maximum": elementwise.MAXIMUM,
    "minimum": elementwise.MINIMUM,
    "and": elementwise.AND,
    "or": elementwise.OR,
    "xor": elementwise.XOR,
    "shl": elementwise.SHL,
    "shr": elementwise.SHR,
    "lt": elementwise.LT,
    "le": elementwise.LE,
    "eq": elementwise.EQ,
    "ne": elementwise.NE,
}
ELEMENTWISE_OPS = UNARY_OPS | BINARY_OPS | {"cast": elementwise.CAST, "where": elementwise.WHERE}
REDUCTIONS = {"set": "set"} | {
    name: BINARY_OPS[name].name for name in ("add", "mul", "maximum", "minimum", "and", "or", "xor")
}
INDEX_FUNCTIONS = {
    "floordiv": "floordiv",
    "mod": "mod",
    "quotient": "quotient",
    "nonnegative": "nonnegative",
    "minimum": "minimum",
    "maximum": "maximum",
    "bitand": "bitand",
    "bitor": "bitor",
    "bitxor": "bitxor",
}
"""Each table maps a stored name to what the engine has for it."""


def stored_name(table: Mapping[str, T], item: T) -> str:
    for name, each in table.items():
        if each == item:
            return name
    raise Uncapturable(f"the format has no name for {item}")


def named(table: Mapping[str, T], name: Any) -> T:
    return table[one_of(table, name)]


@contextmanager
def blaming_the_file(what: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except (
        ArithmeticError,
        AssertionError,
        AttributeError,
        JitloomError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise damaged(f"{what} is malformed ({type(error).__name__}: {brief(error)})") from None


def of_type(kind: type[T], value: Any) -> T:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, but found {type(value).__name__}")
    return value


def whole(value: Any) -> int:
    if not -(1 << 63) <= of_type(int, value) < 1 << 64:
        raise ValueError("an integer has more than 64 bits")
    return int(value)


def position(value: Any, count: int) -> int:
    if not 0 <= of_type(int, value) < count:
        raise IndexError(f"it refers to number {value} of {count}")
    return int(value)


def one_of(names: Collection[str], value: Any) -> str:
    """Our own copy of the name, so that no text of the file goes further."""
    for name in names:
        if name == value:
            return name
    raise ValueError(f"{value!r} is not known")


def scalar(value: Any) -> Any:
    """A bool, an int, a float, a str or None."""
    if type(value) is dict:
        return float.fromhex(value["float"])
    return value if value is None or type(value) in (bool, str) else whole(value)


def number(value: Any) -> Any:
    if not isinstance(found := scalar(value), int | float):
        raise TypeError("expected a number")
    return found
