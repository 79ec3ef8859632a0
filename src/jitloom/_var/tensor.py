"""The `Var` class."""

from __future__ import annotations

import builtins
import operator
from collections.abc import Iterator
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.errors import DTypeError, GradientError, ShapeError
from jitloom._engine.purity import impure
from jitloom._engine.runtime.transfer import from_numpy
from jitloom._engine.tensor.handle import TensorBase, fresh_leaf
from jitloom._engine.tensor.mode import PLACEMENT
from jitloom._engine.tensor.storage import Storage
from jitloom._var import creation, execution, indexing
from jitloom._var.dtypes import PUBLIC, DTypeLike, NanoString
from jitloom._var.methods import Methods
from jitloom._var.nano_vector import NanoVector
from jitloom._var.recording import VarLike, as_var

_HOW_TO_DIFFERENTIATE = (
    "Use jt.grad(loss, x), or optimizer.backward(loss) and then x.opt_grad(optimizer)."
)


class _NotKept(GradientError, AttributeError):  # noqa: N818
    """Also an `AttributeError`, so that `hasattr` and debuggers can look at a Var."""


class Var(TensorBase, Methods):
    """A handle to an immutable array, which is computed when something needs its elements.

    `assign`, `+=` and the like point the handle at a new array; earlier results keep the old one.
    """

    _has_no_0d = True
    _name = ""
    _unfused_version = -1
    _element_writes = 0
    _row_of: indexing.RowOf | None = None
    __array_priority__ = 100  # so that `ndarray + Var` is a Var

    def __init__(self, data: Any, dtype: DTypeLike | None = None) -> None:
        array, target = creation.host_array(data, dtype)
        self._become(from_numpy(array, target, PLACEMENT.device), fresh_leaf(target))

    def _become(self, value: Any, history: Any) -> None:
        self._storage, self._grad_fn = Storage(value), history
        self._storage.version = -1
        self._rebind(value, history)

    @classmethod
    def _operand(cls, operand: Any) -> Any:
        if isinstance(operand, np.generic) and operand.dtype.kind in "biuf":
            return operand.item()
        for number in (builtins.int, builtins.float):
            if isinstance(operand, number):
                return number(operand)
        return cls(operand)

    @property
    def shape(self) -> NanoVector:
        """The extent of each axis. A scalar has [1]."""
        return NanoVector(self._stored.type.shape)

    @property
    def ndim(self) -> builtins.int:
        """The number of axes."""
        return len(self._stored.type.shape)

    @property
    def dtype(self) -> NanoString:
        """The type of the elements. It equals its name, as in `x.dtype == "float32"`."""
        return PUBLIC[self._stored.type.dtype]

    @property
    def data(self) -> NDArray[Any]:
        """A NumPy array whose writes this Var sees, until the Var is assigned."""
        return self._share()

    @data.setter
    def data(self, data: Any) -> None:
        array, dtype = creation.host_array(data, self.dtype)
        if array.size != self.numel():
            raise ShapeError(
                f"data of shape {list(array.shape)} cannot fill a Var of {self.shape}."
            )
        self._storage.value = from_numpy(array.reshape(self.shape), dtype, PLACEMENT.device)

    @property
    def requires_grad(self) -> builtins.bool:
        """Whether gradients reach it. Setting this calls `start_grad` or `stop_grad`."""
        return not self._grad_fn.stopped

    @requires_grad.setter
    def requires_grad(self, wanted: builtins.bool) -> None:
        if wanted != self.requires_grad:
            (self.start_grad if wanted else self.stop_grad)()

    def numel(self) -> builtins.int:
        """The number of elements."""
        return self._stored.type.size  # type: ignore[return-value]

    def dim(self) -> builtins.int:
        """The number of axes."""
        return self.ndim

    @property
    def nbytes(self) -> builtins.int:
        """The bytes that its elements take."""
        return self.numel() * self._stored.type.dtype.itemsize

    @property
    def grad(self) -> NoReturn:
        """Raises: use `jitloom.grad`, or `opt_grad`."""
        raise _NotKept("A Var keeps no gradient.", hint=_HOW_TO_DIFFERENTIATE)

    def backward(self, *args: Any, **keywords: Any) -> NoReturn:
        """Raises: use `jitloom.grad`, or `optimizer.backward`."""
        raise GradientError("A Var keeps no gradient.", hint=_HOW_TO_DIFFERENTIATE)

    @impure
    def name(self, s: str | None = None) -> Any:
        """Get the name or, given one, set it and return this Var."""
        if s is None:
            return self._name
        self._name = s
        return self

    def assign(self, v: VarLike) -> Self:
        """Point this handle at the value of `v`, through which gradients then flow."""
        self._assign(as_var(v))
        return self

    update = assign

    def swap(self, v: Var) -> Self:
        """Exchange values and histories with `v`."""
        if not isinstance(v, Var):
            raise TypeError(f"swap takes a Var, but got a {type(v).__name__}.")
        mine, theirs = self._tracked(), v._tracked()
        self._rebind(*theirs)
        v._rebind(*mine)
        return self

    def sync(self, device_sync: builtins.bool = False, weak_sync: builtins.bool = True) -> Self:
        """Compute this Var now; see `jitloom.sync`."""
        if device_sync or self._storage.stored.call is not None:
            execution.sync(self, device_sync, weak_sync)
        return self

    def is_stop_fuse(self) -> builtins.bool:
        """Whether `stop_fuse` was called since it was last assigned."""
        return self._unfused_version == self._storage.version

    def __array__(self, dtype: Any = None, copy: builtins.bool | None = None) -> NDArray[Any]:
        array = self.data if copy is False else self.numpy()
        return array if dtype is None else array.astype(dtype, copy=False)

    def __reduce__(self) -> tuple[Any, ...]:
        state = {"requires_grad": self.requires_grad, "_name": self._name}
        return type(self), (self.numpy(), str(self.dtype)), (None, state)

    def __repr__(self) -> str:
        body = np.array2string(self.numpy(), separator=" ", prefix="jt.Var(")
        return f"jt.Var({body}, dtype={self.dtype})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __len__(self) -> builtins.int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Var]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: Any) -> builtins.bool:
        return builtins.bool(self.equal(value).any())

    def __bool__(self) -> builtins.bool:
        return builtins.bool(self.item())

    def __int__(self) -> builtins.int:
        return builtins.int(self.item())

    def __float__(self) -> builtins.float:
        return builtins.float(self.item())

    def __index__(self) -> builtins.int:
        if self.dtype.is_float():
            raise DTypeError(f"A Var of {self.dtype} cannot be used as an integer.")
        return operator.index(self.item())

    def __eq__(self, other: object) -> Var:  # type: ignore[override]
        return NotImplemented if other is None or isinstance(other, str) else self.equal(other)

    def __ne__(self, other: object) -> Var:  # type: ignore[override]
        return NotImplemented if other is None or isinstance(other, str) else self.not_equal(other)

    __hash__ = object.__hash__
