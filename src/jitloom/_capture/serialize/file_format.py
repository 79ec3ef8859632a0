"""The container and the names of the format, and validation of what a file holds.

The file is a safetensors file of weights, with the program and a checksum as two more tensors.
A stored name is a string literal of this package and never changes. None is derived from the name
of a class, a field, a composite or a primitive, so the engine is free to rename those.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.errors import JitloomError
from jitloom._engine.ir import elementwise
from jitloom._engine.ir.capture import GraphBreak
from jitloom.checkpoint import _reader, _writer
from jitloom.checkpoint._errors import CheckpointError, brief, damaged
from jitloom.checkpoint._safetensors import is_safetensors
from jitloom.checkpoint._tensor import FileTensor

VERSION = 2
PROGRAM, CHECKSUM = "jitloom:program", "jitloom:sha256"

Arrays = dict[str, NDArray[Any]]
File = str | os.PathLike[str] | IO[bytes]


def _checksum(arrays: Arrays) -> bytes:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name}\n{array.dtype.name}\n{list(array.shape)}\n".encode())
        digest.update(FileTensor.of(array).row_major_bytes())
    return digest.digest()


def name_of(file: File) -> str:
    return os.fspath(file) if isinstance(file, str | os.PathLike) else "the file"


def write_file(path: File, document: dict[str, Any], arrays: Arrays) -> None:
    text = json.dumps({**document, "version": VERSION}, separators=(",", ":"), allow_nan=False)
    arrays = arrays | {PROGRAM: np.frombuffer(text.encode(), np.uint8)}
    arrays[CHECKSUM] = np.frombuffer(_checksum(arrays), np.uint8)
    content = {name: FileTensor.of(array) for name, array in arrays.items()}
    _writer.write(content, path, format="safetensors")


def read_file(path: File) -> tuple[dict[str, Any], Arrays]:
    """Raises `CheckpointError` with the cause alone, and the caller names the file."""
    with (
        Path(path).open("rb") if isinstance(path, str | os.PathLike) else nullcontext(path) as file
    ):
        start = file.tell()
        if not is_safetensors(file.read(9)):
            raise CheckpointError("It is not a file that jit.save has written.")
        file.seek(start)
        try:
            arrays, _ = _reader.read(file, lambda tensor: tensor.read())
        except CheckpointError as error:
            raise CheckpointError(
                str(error).removeprefix(f"Cannot load {name_of(path)}. ")
            ) from None
    if not isinstance(arrays, dict) or PROGRAM not in arrays:
        raise CheckpointError("It holds weights, but no program.", hint="Open it with load.")
    if not all(isinstance(each, np.ndarray) for each in arrays.values()):
        raise damaged("it holds something other than tensors")
    try:
        document = json.loads(arrays[PROGRAM].tobytes())
        version = document["version"]
    except (LookupError, RecursionError, TypeError, ValueError) as error:
        raise damaged(f"its program cannot be read ({brief(error)})") from None
    if type(version) is int and version > VERSION:
        raise CheckpointError(
            f"It is in version {version} of the format, and this jitloom reads up to {VERSION}.",
            hint="Upgrade jitloom.",
        )
    stored = arrays.pop(CHECKSUM, np.zeros(0))
    if type(version) is not int or version < 1 or stored.tobytes() != _checksum(arrays):
        raise damaged("its checksum does not match")
    return document, arrays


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
    raise GraphBreak(f"the format has no name for {item}")


def named(table: Mapping[str, T], name: Any) -> T:
    return table[one_of(table, name)]


@contextmanager
def validating(what: str) -> Iterator[None]:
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


def integer(value: Any) -> int:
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


def encode_scalar(value: Any) -> Any:
    return {"float": value.hex()} if isinstance(value, float) else value


def scalar(value: Any) -> Any:
    """A bool, an int, a float, a str or None."""
    if type(value) is dict:
        return float.fromhex(value["float"])
    return value if value is None or type(value) in (bool, str) else integer(value)


def number(value: Any) -> Any:
    if not isinstance(found := scalar(value), int | float):
        raise TypeError("expected a number")
    return found
