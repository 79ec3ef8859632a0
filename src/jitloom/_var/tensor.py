"""The `Var` class."""

from __future__ import annotations

import builtins
import operator
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.errors import DTypeError, ShapeError
from jitloom._engine.handles.handle import Cell, Handle, fresh_leaf
from jitloom._engine.handles.mode import PLACEMENT
from jitloom._engine.maths.shapes import identity
from jitloom._engine.runtime.transfer import from_numpy
from jitloom._var import (
    arithmetic,
    creation,
    execution,
    gradients,
    indexing,
    joining,
    meta,
    reductions,
    searching,
    shaping,
)
from jitloom._var.arithmetic import caster, in_place, reflected
from jitloom._var.dtypes import PUBLIC, DTypeLike, NanoString
from jitloom._var.nano_vector import NanoVector
from jitloom._var.recording import VarLike, as_var, record


class Var(Handle):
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
        self._cell = Cell()
        self._cell.version = -1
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
        return NanoVector(self._stored.type.shape)

    @property
    def ndim(self) -> builtins.int:
        return len(self._stored.type.shape)

    @property
    def dtype(self) -> NanoString:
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
        self._cell.value = from_numpy(array.reshape(self.shape), dtype, PLACEMENT.device)

    @property
    def requires_grad(self) -> builtins.bool:
        return not self._record.stopped

    @requires_grad.setter
    def requires_grad(self, wanted: builtins.bool) -> None:
        if wanted != self.requires_grad:
            (self.start_grad if wanted else self.stop_grad)()

    def numel(self) -> builtins.int:
        return self._stored.type.size  # type: ignore[return-value]

    def size(self, dim: builtins.int | None = None) -> Any:
        """The shape, or the extent of one axis."""
        return self.shape if dim is None else self.shape[dim]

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

    def clone(self) -> Var:
        """Another handle to the same value, through which gradients flow."""
        return record(identity, self)

    def sync(self, device_sync: builtins.bool = False) -> Self:
        """Compute this Var now."""
        execution.sync(self, device_sync)
        return self

    def is_stop_fuse(self) -> builtins.bool:
        return self._unfused_version == self._cell.version

    def tolist(self) -> Any:
        return self.numpy().tolist()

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

    def __pos__(self) -> Var:
        return self.clone()

    negative = __neg__ = arithmetic.negative
    abs = __abs__ = arithmetic.abs
    bitwise_not = __invert__ = arithmetic.bitwise_not
    add = __add__ = arithmetic.add
    subtract = __sub__ = arithmetic.subtract
    multiply = __mul__ = arithmetic.multiply
    divide = __truediv__ = arithmetic.divide
    floor_divide = __floordiv__ = arithmetic.floor_divide
    mod = __mod__ = arithmetic.mod
    pow = __pow__ = arithmetic.pow
    matmul = __matmul__ = arithmetic.matmul
    bitwise_and = __and__ = arithmetic.bitwise_and
    bitwise_or = __or__ = arithmetic.bitwise_or
    bitwise_xor = __xor__ = arithmetic.bitwise_xor
    left_shift = __lshift__ = arithmetic.left_shift
    right_shift = __rshift__ = arithmetic.right_shift
    less = __lt__ = arithmetic.less
    less_equal = __le__ = arithmetic.less_equal
    greater = __gt__ = arithmetic.greater
    greater_equal = __ge__ = arithmetic.greater_equal
    equal, not_equal = arithmetic.equal, arithmetic.not_equal

    __radd__, __iadd__ = reflected(add), in_place(add)
    __rsub__, __isub__ = reflected(subtract), in_place(subtract)
    __rmul__, __imul__ = reflected(multiply), in_place(multiply)
    __rtruediv__, __itruediv__ = reflected(divide), in_place(divide)
    __rfloordiv__, __ifloordiv__ = reflected(floor_divide), in_place(floor_divide)
    __rmod__, __imod__ = reflected(mod), in_place(mod)
    __rpow__, __ipow__ = reflected(pow), in_place(pow)
    __rmatmul__, __imatmul__ = reflected(matmul), in_place(matmul)
    __rand__, __iand__ = reflected(bitwise_and), in_place(bitwise_and)
    __ror__, __ior__ = reflected(bitwise_or), in_place(bitwise_or)
    __rxor__, __ixor__ = reflected(bitwise_xor), in_place(bitwise_xor)
    __rlshift__, __ilshift__ = reflected(left_shift), in_place(left_shift)
    __rrshift__, __irshift__ = reflected(right_shift), in_place(right_shift)

    sign, sqr, sqrt = arithmetic.sign, arithmetic.sqr, arithmetic.sqrt
    exp, log, erf, sigmoid = arithmetic.exp, arithmetic.log, arithmetic.erf, arithmetic.sigmoid
    sin, cos, tan = arithmetic.sin, arithmetic.cos, arithmetic.tan
    asin, acos, atan = arithmetic.asin, arithmetic.acos, arithmetic.atan
    sinh, cosh, tanh = arithmetic.sinh, arithmetic.cosh, arithmetic.tanh
    asinh, acosh, atanh = arithmetic.asinh, arithmetic.acosh, arithmetic.atanh
    floor, ceil, clamp = arithmetic.floor, arithmetic.ceil, arithmetic.clamp
    maximum, minimum, ternary = arithmetic.maximum, arithmetic.minimum, arithmetic.ternary
    logical_and, logical_or = arithmetic.logical_and, arithmetic.logical_or
    logical_xor, logical_not = arithmetic.logical_xor, arithmetic.logical_not

    cast = astype = arithmetic.cast
    bool = caster("bool")
    int8, int16, int64 = caster("int8"), caster("int16"), caster("int64")
    uint8, uint16 = caster("uint8"), caster("uint16")
    uint32, uint64 = caster("uint32"), caster("uint64")
    int32 = int = caster("int32")
    float16 = half = caster("float16")
    bfloat16 = caster("bfloat16")
    float32 = float = caster("float32")
    float64 = double = caster("float64")

    reduce, sum, mean, prod = reductions.reduce, reductions.sum, reductions.mean, reductions.prod
    max, min, var, std = reductions.max, reductions.min, reductions.var, reductions.std
    arg_reduce, argmax, argmin = reductions.arg_reduce, reductions.argmax, reductions.argmin

    reshape = view = shaping.reshape
    transpose = permute = shaping.transpose
    broadcast = broadcast_var = shaping.broadcast
    flatten, squeeze, unsqueeze = shaping.flatten, shaping.squeeze, shaping.unsqueeze

    reindex, reindex_var, reindex_reduce = meta.reindex, meta.reindex_var, meta.reindex_reduce
    index, stop_fuse = creation.index, meta.stop_fuse

    detach, is_stop_grad = gradients.detach, gradients.is_stop_grad
    stop_grad, start_grad = gradients.stop_grad, gradients.start_grad

    numpy, item = execution.numpy, execution.item

    __getitem__, __setitem__ = indexing.getitem, indexing.write
    getitem, setitem = indexing.getitem, indexing.setitem
    gather, scatter, index_select = indexing.gather, indexing.scatter, indexing.index_select
    masked_fill = indexing.masked_fill
    split, chunk, unbind = joining.split, joining.chunk, joining.unbind
    where, nonzero = searching.where, searching.nonzero
