"""What all methods build on: a Var's state, its shape and dtype, and recording an op."""

# ruff: noqa: N805
# mypy: disable-error-code="no-any-return"

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from typing import Any, ClassVar, Generic, Self, SupportsIndex, TypeAlias, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jitloom._engine.errors import DTypeError, ShapeError
from jitloom._engine.ir.composite import Composite
from jitloom._engine.ir.dtypes import DTYPES, DType
from jitloom._engine.ops import creation, elementwise
from jitloom._engine.ops.checks import check_shape
from jitloom._engine.purity import impure, intrinsic, pure
from jitloom._engine.runtime.value import from_numpy
from jitloom._engine.tensor import vmap
from jitloom._engine.tensor.base import TensorBase, apply, fresh_leaf
from jitloom._engine.tensor.context import PLACEMENT
from jitloom._engine.tensor.generator import GENERATOR
from jitloom._engine.tensor.storage import Storage
from jitloom._engine.tensor.tape import STOPPED, GradNode
from jitloom._jittor.arguments import (
    DTypeLike,
    axis_in,
    check_fits,
    check_type,
    engine_dtype,
    host_array,
    ints,
)

V = TypeVar("V", bound="VarBase[Any]")
VarLike: TypeAlias = "V | ArrayLike"


@pure
class NanoVector(tuple[int, ...]):
    """A tuple of ints that also equals, and concatenates with, a list."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        return tuple.__eq__(self, tuple(other) if isinstance(other, list) else other)

    def __ne__(self, other: object) -> bool:
        return tuple.__ne__(self, tuple(other) if isinstance(other, list) else other)

    __hash__ = tuple.__hash__

    def __add__(self, other: Iterable[int]) -> NanoVector:  # type: ignore[override]
        return NanoVector((*self, *other))

    def __radd__(self, other: Iterable[int]) -> NanoVector:
        return NanoVector((*other, *self))

    @overload
    def __getitem__(self, key: SupportsIndex) -> int: ...
    @overload
    def __getitem__(self, key: slice) -> NanoVector: ...
    def __getitem__(self, key: Any) -> Any:
        item = tuple.__getitem__(self, key)
        return NanoVector(item) if type(item) is tuple else item

    def __repr__(self) -> str:
        return str(list(self))

    def numel(self) -> int:
        return math.prod(self)


@pure
class NanoString(str, Generic[V]):
    """A dtype. It equals its name, and calling it casts a Var or builds one from data."""

    __slots__ = ()

    def __call__(self, x: Any) -> V:
        return copy_of(x, self)

    def __repr__(self) -> str:
        return str(self)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, str | type | np.dtype):
            return False
        try:
            return engine_dtype(other).name == str(self)
        except DTypeError:
            return False

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    def is_float(self) -> bool:
        """Whether it is a float of any width."""
        return engine_dtype(self).is_float

    def is_int(self) -> bool:
        """Whether it is an integer, with or without a sign. bool is not."""
        return engine_dtype(self).is_integer

    def is_bool(self) -> bool:
        """Whether it is bool."""
        return engine_dtype(self).kind == "bool"


_NANO_STRINGS: dict[DType, NanoString[Any]] = {
    dtype: NanoString(name) for name, dtype in DTYPES.items()
}


class VarBase(TensorBase, Generic[V]):
    _Var: ClassVar[type[Any]]
    """`Var`. Results have that class even if an operand is of a subclass."""

    _has_no_0d = True
    _name = ""
    _unfused_version = -1
    _element_writes = 0

    def __init__(self, data: Any, dtype: DTypeLike | None = None) -> None:
        array, target = host_array(data, dtype)
        self._become(from_numpy(array, target, PLACEMENT.device), self._new_leaf(target))

    @classmethod
    def _new_leaf(cls, dtype: DType) -> GradNode:
        return fresh_leaf(dtype) if cls._tracks_by_default else STOPPED

    def _become(self, value: Any, node: Any) -> None:
        self._storage, self._grad_fn = Storage(value), node
        self._storage.version = -1
        self._rebind(value, node)

    @classmethod
    def _operand(cls, operand: Any) -> Any:
        if isinstance(operand, np.generic) and operand.dtype.kind in "biuf":
            return operand.item()
        for number in (int, float):
            if isinstance(operand, number):
                return number(operand)
        return cls(operand)

    @property
    def shape(self) -> NanoVector:
        """The extent of each axis. A scalar has [1]."""
        return NanoVector(self._storage.stored.type.shape)

    uncertain_shape = shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._storage.stored.type.shape)

    @property
    def dtype(self) -> NanoString[V]:
        """The type of the elements. It equals its name, as in `x.dtype == "float32"`."""
        return _NANO_STRINGS[self._storage.stored.type.dtype]

    def numel(self) -> int:
        """The number of elements."""
        return self._storage.stored.type.size  # type: ignore[return-value]

    def dim(self) -> int:
        """The number of axes."""
        return self.ndim

    @property
    def nbytes(self) -> int:
        """The bytes that its elements take."""
        return self.numel() * self._stored.type.dtype.itemsize

    def size(v: V, dim: int | None = None) -> Any:
        """The shape, or the extent of one axis."""
        return v.shape if dim is None else v.shape[axis_in("size", v, dim)]

    def __len__(self) -> int:
        return self._storage.stored.type.shape[0]

    @impure
    def name(self, s: str | None = None) -> Any:
        """Get the name or, given one, set it and return this Var."""
        if s is None:
            return self._name
        self._name = s
        return self

    @property
    def data(self) -> NDArray[Any]:
        """A NumPy array whose writes this Var sees, until the Var is assigned."""
        return self._share()

    @data.setter
    def data(self, data: Any) -> None:
        array, dtype = host_array(data, self.dtype)
        if array.size != self.numel():
            raise ShapeError(
                f"data of shape {list(array.shape)} cannot fill a Var of {self.shape}."
            )
        self._storage.value = from_numpy(array.reshape(self.shape), dtype, PLACEMENT.device)

    @impure
    def numpy(x: V) -> NDArray[Any]:
        """A copy of the elements."""
        return x._read()

    @impure
    def tolist(x: V) -> Any:
        """The elements as nested lists."""
        return x._read(np.ndarray.tolist)

    @impure
    def item(x: V) -> Any:
        """The only element, as a Python number."""
        if x.numel() != 1:
            raise ShapeError(f"item needs exactly one element, but the Var has shape {x.shape}.")
        return x._read(np.ndarray.item)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        array = self.data if copy is False else self.numpy()
        return array if dtype is None else array.astype(dtype, copy=False)

    def __bool__(self) -> bool:
        """The only element, as a bool."""
        return bool(self.item())

    def __int__(self) -> int:
        """The only element, as an int."""
        return int(self.item())

    def __float__(self) -> float:
        """The only element, as a float."""
        return float(self.item())

    def __index__(self) -> int:
        if self.dtype.is_float():
            raise DTypeError(f"A Var of {self.dtype} cannot be used as an integer.")
        return operator.index(self.item())

    def assign(self, v: VarLike[V]) -> Self:
        """Rebind this Var to the value of `v`, through which gradients then flow."""
        self._assign(as_var(v))
        return self

    update = assign

    def swap(self, v: V) -> Self:
        """Exchange values and autograd nodes with `v`."""
        check_type("swap", v, VarBase, "a Var")
        mine, theirs = self._tracked(), v._tracked()
        self._rebind(*theirs)
        v._rebind(*mine)
        return self

    @property
    def requires_grad(self) -> bool:
        """Whether gradients reach it. Setting this calls `start_grad` or `stop_grad`."""
        return not self._grad_fn.stopped

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted != self.requires_grad:
            (self.start_grad if wanted else self.stop_grad)()

    def is_stop_grad(x: V) -> bool:
        """Whether no gradient reaches `x`."""
        return x._grad_fn.stopped

    def stop_grad(x: V) -> V:
        """Let no gradient reach `x`, also in graphs that are already recorded. Returns `x`."""
        x._stop_gradient()
        return x

    def start_grad(x: V) -> V:
        """Make `x` a differentiable leaf. Returns `x`."""
        x._start_gradient()
        return x

    def detach(x: V) -> V:
        """The same value as a new leaf. Gradients can be taken for it, but not through it."""
        value = x._storage.value
        return VarBase._Var._of(value, VarBase._new_leaf(value.type.dtype))

    def detach_inplace(x: V) -> V:
        """Make `x` a leaf, as `detach` makes its result. Returns `x`."""
        x._rebind(*VarBase.detach(x)._tracked())
        return x


@pure
def record(op: Composite[..., Any], /, *operands: Any, **attributes: Any) -> Any:
    return apply(VarBase._Var, op, operands, tuple(attributes.items()) if attributes else ())


@pure
def record_all(op: Composite[..., Any], /, *operands: Any, **attributes: Any) -> tuple[Any, ...]:
    """`record` for an op that has several outputs."""
    return apply(VarBase._Var, op, operands, tuple(attributes.items()))


def record_product(op: Composite[..., Any], a: Any, b: Any, **attributes: Any) -> Any:
    """`record` for a bilinear op, either of whose operands may be a `ComplexNumber`."""
    if type(a) is type(b) is VarBase._Var:
        return record(op, a, b, **attributes)
    for each in (a, b):
        if hasattr(each, "_product"):
            return each._product(op, a, b, attributes)
    return record(op, as_var(a), as_var(b), **attributes)


def as_var(x: VarLike[V]) -> V:
    return x if isinstance(x, VarBase) else VarBase._Var(x)  # type: ignore[return-value]


def copy_of(data: Any, dtype: DTypeLike | None) -> Any:
    if isinstance(data, TensorBase):
        own = data._stored.type.dtype
        return record(elementwise.cast, data, dtype=own if dtype is None else engine_dtype(dtype))
    return VarBase._Var._from_numpy(*host_array(data, dtype))


def filled(shape: Any, val: Any, dtype: DTypeLike) -> Any:
    target = engine_dtype(dtype)
    if isinstance(val, int | np.integer):
        check_fits("full", int(val), int(val), target)
    return record(creation.full, val, shape=ints("full", shape) or (1,), dtype=target)


@intrinsic
def stream(count: int) -> tuple[Any, Any]:
    """Reserve `count` random numbers: the key and the offset that a random composite takes."""
    return vmap.draw(VarBase._Var, GENERATOR, count)


def draw(op: Composite[..., Any], shape: Any, dtype: DTypeLike, *settings: Any) -> Any:
    """Record a random op on the next unused counters of the global generator."""
    extents, target = ints("random", shape) or (1,), engine_dtype(dtype)
    check_shape("random", extents)
    if not target.is_float:
        raise DTypeError(f"random makes floats, but was asked for {target}.", hint="Use randint.")
    key, offset = stream(math.prod(extents))
    return record(op, key, offset, *settings, shape=extents, dtype=target)
