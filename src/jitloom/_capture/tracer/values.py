"""The symbolic values that interpreted code holds besides ordinary objects, and its errors."""

from __future__ import annotations

import enum
import re
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from jitloom._capture.directives import Converted
from jitloom._capture.program.numbers import Host, Number
from jitloom._engine.ir.capture import GraphBreak
from jitloom._engine.purity import Purity, declared_purity, is_opaque
from jitloom._engine.tensor.base import TensorBase

T = TypeVar("T")


class Internal:
    """The base of the capture's own objects that interpreted code may hold. Their methods run
    natively, and are never taken for those of the value that they stand for.
    """

    __slots__ = ()


class Marker(enum.Enum):
    MISSING = "a name, an item or an attribute that is not set"
    NOT_CARRIED = "a value from an earlier iteration of a loop that cannot be carried"


MISSING, NOT_CARRIED = Marker.MISSING, Marker.NOT_CARRIED


class Status(enum.Enum):
    """How control has left a frame's current statement."""

    NORMAL = enum.auto()
    BREAK = enum.auto()
    CONTINUE = enum.auto()
    RETURN = enum.auto()


STATUS, RESULT = "<status>", "<result>"


class Scope(dict[str, Any]):
    """A frame's variables, with its `STATUS` and `RESULT`."""

    outlives_return = False
    """Whether a closure or a `finally` may still read them after a `return`."""
    is_of_generator = False


@dataclass(eq=False)
class Union(Internal):
    """A tagged union of values that no phi can merge. Each use branches on `selector`."""

    selector: Number
    options: dict[int, Any]


@dataclass(eq=False)
class DynamicSequence(Internal):
    """A sequence, such as a `range`, whose length only a replay knows."""

    length: Host
    item: Callable[[Host], Any]
    is_iterator: bool = False
    """Whether it can be iterated only once."""


@dataclass(eq=False)
class Stacked(Internal):
    """The only item of a tensor list's proxy: the real items, stacked in one tensor."""

    tensor: TensorBase
    are_numbers: bool
    first: tuple[TensorBase, ...] = ()
    """The tensors that it starts with on every path."""


class TensorList:
    """In interpreted code, `isinstance` finds a list of data-dependent length to be this."""

    stacked: Any
    are_numbers: bool


def stacked_in(value: Any) -> Stacked | None:
    is_marked = type(value) is list and len(value) == 1 and type(value[0]) is Stacked
    return value[0] if is_marked else None


class Raised(Exception):  # noqa: N818
    """Carries what the interpreted code has raised, apart from the interpreter's own errors."""

    where = ""

    def __init__(self, error: BaseException, *, is_exact: bool = False) -> None:
        self.error = error
        self.is_exact = is_exact or getattr(error, "__traceback__", None) is not None
        """False if the message is the interpreter's own, and may differ from Python's."""


def attempt(function: Callable[..., T], /, *args: Any, **keywords: Any) -> T:
    """Call a function natively, and pass what it raises to the interpreted code."""
    try:
        return function(*args, **keywords)
    except (Raised, RecursionError):
        raise
    except Exception as error:
        raise Raised(error) from None


class AlwaysRaises(BaseException):
    """Every path from here raises, but not the same error, so no handler can be interpreted."""

    where = ""

    def __init__(self, error: BaseException | None) -> None:
        self.error = error


class FirstUse(GraphBreak):
    """A graph break that may be gone once the function has run, as one at a cache's miss is."""


class Immutable:
    """Nothing in an instance ever changes, so one guard on its identity covers all of it."""


_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8

BY_VALUE = (int, float, complex, str, bytes, range, np.generic)
_BY_IDENTITY = (
    types.NoneType,
    types.EllipsisType,
    types.NotImplementedType,
    type,
    enum.Enum,
    np.dtype,
    np.ufunc,
    re.Pattern,
    types.BuiltinFunctionType,
    types.CodeType,
    types.MethodWrapperType,
    types.GenericAlias,
    types.UnionType,
    Immutable,
)


def is_written_in_python(kind: type) -> bool:
    """Whether a `class` statement could have made it, and so its attributes can be changed."""
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


def lookup(kind: type, name: str, after: type | None = None) -> Any:
    """What a class or its bases define under this name."""
    bases = kind.__mro__
    for base in bases if after is None else bases[bases.index(after) + 1 :]:
        if name in vars(base):
            return vars(base)[name]
    return MISSING


def is_internal(kind: type) -> bool:
    return issubclass(kind, Internal | Number | Converted | Immutable)


def is_engine_class(kind: type) -> bool:
    return is_opaque(kind) or declared_purity(kind) is Purity.INTRINSIC


def is_engine_object(value: object) -> bool:
    return is_opaque(type(value))


def is_constant(value: object, others: tuple[type, ...] = ()) -> bool:
    """Whether it never changes, and has no parts that the capture must see."""
    kind = type(value)
    return issubclass(kind, BY_VALUE + _BY_IDENTITY + others) or kind is object
