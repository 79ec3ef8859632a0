"""PyTorch's names for element types and layouts, and the default dtype."""

from __future__ import annotations

from functools import cache, reduce
from typing import Any

import numpy as np

from jitloom._engine.errors import DTypeError
from jitloom._engine.ir.dtypes import DTYPES, FLOAT32, FLOAT64, DType, promote
from jitloom._engine.purity import impure, pure
from jitloom.torch._compat.absent import unsupported


class _Constant:
    """One of a fixed set of objects, each of which is a name in `torch`."""

    __module__ = "jitloom.torch"

    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return f"torch.{self._name}"

    def __reduce__(self) -> str:
        return self._name


class layout(_Constant):  # noqa: N801
    __module__ = "jitloom.torch"


class memory_format(_Constant):  # noqa: N801
    __module__ = "jitloom.torch"


@pure
class dtype(_Constant):  # noqa: N801
    __module__ = "jitloom.torch"

    is_complex: bool
    is_floating_point: bool
    is_signed: bool
    itemsize: int

    def __init__(self, name: str, engine: DType, *, is_complex: bool = False) -> None:
        super().__init__(name)
        self._engine = engine
        """For a complex dtype, that of each part."""
        self._category = engine.category + is_complex
        self.is_complex = is_complex
        self.is_floating_point = engine.is_float and not is_complex
        self.is_signed = engine.kind in ("int", "float")
        self.itemsize = engine.itemsize * (1 + is_complex)

    @property
    def _numpy(self) -> np.dtype[Any]:
        return np.dtype(self._name) if self.is_complex else self._engine.numpy

    def to_real(self) -> dtype:
        return REAL[self._engine]

    def to_complex(self) -> dtype:
        return COMPLEX[FLOAT64 if self._engine is FLOAT64 else FLOAT32]


REAL = {engine: dtype(name, engine) for name, engine in DTYPES.items()}
COMPLEX = {
    part: dtype(f"complex{16 * part.itemsize}", part, is_complex=True)
    for part in (FLOAT32, FLOAT64)
}
NAMED = {each._name: each for each in (*REAL.values(), *COMPLEX.values())}


class _Listed(dtype):
    """A dtype that libraries list, compare with and pass to `finfo`. No tensor has it."""

    def __init__(self, name: str) -> None:
        _Constant.__init__(self, name)
        self.is_floating_point, self.is_complex = name.startswith("float"), name == "complex32"
        self.is_signed = "uint" not in name
        self.itemsize = 4 if name.endswith("32") else 1

    @property
    def _engine(self) -> DType:  # type: ignore[override]
        raise unsupported(f"tensors of {self}")


_FLOAT8 = [f"float8_{bits}" for bits in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")]
_QUANTISED = "qint8", "qint32", "quint8", "quint4x2", "quint2x4"
LISTED = {name: _Listed(name) for name in (*_FLOAT8, *_QUANTISED, "complex32")}
LISTED["chalf"] = LISTED["complex32"]

strided, sparse_coo = layout("strided"), layout("sparse_coo")
sparse_csr, sparse_csc = layout("sparse_csr"), layout("sparse_csc")
sparse_bsr, sparse_bsc = layout("sparse_bsr"), layout("sparse_bsc")
contiguous_format = legacy_contiguous_format = memory_format("contiguous_format")
preserve_format = memory_format("preserve_format")
channels_last = memory_format("channels_last")
channels_last_3d = memory_format("channels_last_3d")

_PYTHON_TYPES = {bool: "bool", int: "int64", float: "float64", complex: "complex128"}


class _Default:
    __slots__ = ("dtype",)

    def __init__(self) -> None:
        self.dtype = REAL[FLOAT32]


DEFAULT = _Default()


@pure
def as_dtype(given: Any) -> dtype:
    if isinstance(given, dtype):
        return given
    if isinstance(given, type) and given in _PYTHON_TYPES:
        return NAMED[_PYTHON_TYPES[given]]
    raise TypeError(f"A dtype must be one such as torch.float32, but got {given!r}.")


@cache
def from_numpy_dtype(given: np.dtype[Any]) -> dtype:
    if given.name not in NAMED:
        raise TypeError(f"A tensor cannot hold NumPy's dtype {given}. Use one of {list(NAMED)}.")
    return NAMED[given.name]


def dtype_of_number(number: Any) -> dtype:
    if isinstance(number, bool | np.bool_):
        return NAMED["bool"]
    if isinstance(number, int | np.integer):
        return NAMED["int64"]
    is_complex = isinstance(number, complex | np.complexfloating)
    return DEFAULT.dtype.to_complex() if is_complex else DEFAULT.dtype


def get_default_dtype() -> dtype:
    return DEFAULT.dtype


@impure
def set_default_dtype(d: dtype) -> None:
    if not as_dtype(d).is_floating_point:
        raise DTypeError(f"The default dtype must be a floating-point one, but got {d}.")
    DEFAULT.dtype = as_dtype(d)


def promote_types(type1: dtype, type2: dtype) -> dtype:
    part = REAL[promote(type1._engine, type2._engine)]
    return part.to_complex() if type1.is_complex or type2.is_complex else part


def common_dtype(*tiers: list[dtype]) -> dtype:
    """Promotion over tiers of falling priority: a later one counts only if of a higher category."""
    result, *others = [reduce(promote_types, tier) for tier in tiers if tier]
    for other in others:
        if other._category > result._category:
            result = result.to_complex() if result.is_floating_point else other
    return result


def can_cast(from_: dtype, to: dtype) -> bool:
    return from_._category <= to._category


@pure
def _float_limits(name: str) -> tuple[int, int, float, float, float, float]:
    import ml_dtypes  # noqa: PLC0415 - a third of NumPy's own import time

    facts: Any = ml_dtypes.finfo(np.dtype(name))  # type: ignore[no-untyped-call]
    eps, least, greatest, tiny = map(float, (facts.eps, facts.min, facts.max, facts.tiny))
    return int(facts.bits), int(facts.precision), eps, least, greatest, tiny


class finfo:  # noqa: N801
    def __init__(self, type: dtype | None = None) -> None:
        given = as_dtype(type or DEFAULT.dtype)
        if not (given.is_floating_point or given.is_complex):
            raise DTypeError(f"finfo takes a floating-point dtype, but got {type}.")
        name = (given.to_real() if given.is_complex else given)._name
        self.bits, digits, self.eps, self.min, self.max, self.tiny = _float_limits(name)
        self.dtype, self.resolution, self.smallest_normal = name, 10.0**-digits, self.tiny

    def __repr__(self) -> str:
        names = "resolution", "min", "max", "eps", "smallest_normal", "tiny"
        facts = ", ".join(f"{name}={getattr(self, name):g}" for name in names)
        return f"finfo({facts}, dtype={self.dtype})"


class iinfo:  # noqa: N801
    def __init__(self, type: dtype) -> None:
        engine = as_dtype(type)._engine
        if not engine.is_integer:
            raise DTypeError(f"iinfo takes an integer dtype, but got {type}.")
        self.bits, self.dtype = 8 * engine.itemsize, engine.name
        self.min, self.max = engine.limits

    def __repr__(self) -> str:
        return f"iinfo(min={self.min:g}, max={self.max:g}, dtype={self.dtype})"
