"""Complex arrays, as pairs of Vars."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.composite import Composite
from jitloom._engine.ops import complex_numbers, fourier, planar
from jitloom._var.arithmetic import arctan2, hypot
from jitloom._var.creation import zeros_like
from jitloom._var.joining import stack
from jitloom._var.nano_vector import NanoVector
from jitloom._var.recording import Dims, VarLike, as_var, record_all
from jitloom._var.tensor import Var


class ComplexNumber:
    """`real + imag * 1j`; with `is_concat_value`, `real` holds both on a last axis of extent 2.

    That form is `value`, the Var to take gradients for. The other operand of an operator may be a
    Var, an array or a number too, real or complex.
    """

    __array_priority__ = 200  # so that `ndarray + ComplexNumber` is a ComplexNumber

    def __init__(
        self, real: VarLike, imag: VarLike | None = None, is_concat_value: bool = False
    ) -> None:
        if imag is None:
            real, imag = parts_of(real)
        real = as_var(real)
        if not is_concat_value:
            real = stack([real, zeros_like(real) if imag is None else imag], -1)
        elif imag is not None or real.shape[-1] != 2:
            raise ShapeError(
                f"A complex value is one Var whose last extent is 2, but got shape {real.shape}."
            )
        real = real if real.dtype.is_float() else real.float32()
        self.value = real if real.ndim > 1 else real.unsqueeze(0)

    @property
    def real(self) -> Var:
        """The real parts."""
        return self.value[..., 0]

    @property
    def imag(self) -> Var:
        """The imaginary parts."""
        return self.value[..., 1]

    @property
    def shape(self) -> NanoVector:
        """The shape of each part."""
        return NanoVector(self.value.shape[:-1])

    @property
    def ndim(self) -> int:
        """The number of axes of each part."""
        return self.value.ndim - 1

    @property
    def dtype(self) -> str:
        """By the bits of both parts, as in "complex64"."""
        return f"complex{16 * self.value._stored.type.dtype.itemsize}"

    @property
    def requires_grad(self) -> bool:
        """Whether gradients reach `value`."""
        return self.value.requires_grad

    def numpy(self) -> NDArray[Any]:
        """A copy, as a complex array."""
        parts = self.value.cast("float64" if self.dtype == "complex128" else "float32").numpy()
        return np.ascontiguousarray(parts).view(np.result_type(parts, 1j))[..., 0]

    def _each(self, linear: Callable[[Var], Var]) -> ComplexNumber:
        return ComplexNumber(linear(self.real), linear(self.imag))

    def stop_grad(self) -> ComplexNumber:
        """Let no gradient reach `value`. Returns this array."""
        self.value.stop_grad()
        return self

    def start_grad(self) -> ComplexNumber:
        """Cut the history of `value` and make it differentiable again. Returns this array."""
        self.value.start_grad()
        return self

    def detach(self) -> ComplexNumber:
        """The same numbers with no history."""
        return view_as_complex(self.value.detach())

    def unsqueeze(self, dim: int = 0) -> ComplexNumber:
        """With a new axis of extent 1."""
        return self._each(lambda x: x.unsqueeze(dim))

    def squeeze(self, dim: int = 0) -> ComplexNumber:
        """Without an axis of extent 1."""
        return self._each(lambda x: x.squeeze(dim))

    def reshape(self, *shape: Any) -> ComplexNumber:
        """The same elements in another shape."""
        return self._each(lambda x: x.reshape(*shape))

    def transpose(self, *axes: Any) -> ComplexNumber:
        """With the axes reordered, as by `Var.transpose`."""
        return self._each(lambda x: x.transpose(*axes))

    permute = transpose

    def broadcast(self, shape: Any, dims: Any = ()) -> ComplexNumber:
        """Repeated to `shape`, with new axes at `dims`."""
        return self._each(lambda x: x.broadcast(shape, dims))

    def sum(self, dims: Dims = None, keepdims: bool = False) -> ComplexNumber:
        """The sum over `dims`, or over all axes."""
        return self._each(lambda x: x.sum(dims, keepdims))

    def norm(self) -> Var:
        """The absolute value of each element."""
        return hypot(self.real, self.imag)

    def angle(self) -> Var:
        """The angle of each element, from -pi to pi."""
        return arctan2(self.imag, self.real)

    def conj(self) -> ComplexNumber:
        """The complex conjugate."""
        return ComplexNumber(self.real, -self.imag)

    def exp(self) -> ComplexNumber:
        """The exponential of each element."""
        return _applied(complex_numbers.exp, self)

    def fft2(self) -> ComplexNumber:
        """The Fourier transform over the last two axes."""
        return _applied(fourier.fourier, self, inverse=False, **_LAST_TWO)

    def ifft2(self) -> ComplexNumber:
        """The inverse of `fft2`."""
        return _applied(fourier.fourier, self, inverse=True, **_LAST_TWO)

    def __getitem__(self, key: Any) -> ComplexNumber:
        return self._each(lambda x: x[key])

    def __neg__(self) -> ComplexNumber:
        return view_as_complex(-self.value)

    def __add__(self, other: Any) -> ComplexNumber:
        return _applied(planar.add, self, other)

    def __sub__(self, other: Any) -> ComplexNumber:
        return _applied(planar.subtract, self, other)

    def __rsub__(self, other: Any) -> ComplexNumber:
        return _applied(planar.subtract, other, self)

    def __mul__(self, other: Any) -> ComplexNumber:
        return _applied(planar.multiply, self, other)

    def __truediv__(self, other: Any) -> ComplexNumber:
        return _applied(planar.divide, self, other)

    def __rtruediv__(self, other: Any) -> ComplexNumber:
        return _applied(planar.divide, other, self)

    def __matmul__(self, other: Any) -> ComplexNumber:
        return _applied(planar.matrix_product, self, other)

    def __rmatmul__(self, other: Any) -> ComplexNumber:
        return _applied(planar.matrix_product, other, self)

    __radd__, __rmul__, __abs__ = __add__, __mul__, norm

    def __repr__(self) -> str:
        return f"ComplexNumber(real={self.real!r}, imag={self.imag!r})"


_LAST_TWO = {"axes": (-2, -1), "lengths": None, "norm": None, "half": None}


def parts_of(x: Any) -> tuple[Any, Any]:
    """The real part, and the imaginary part or None."""
    is_complex = isinstance(x, ComplexNumber) or (not isinstance(x, Var) and np.iscomplexobj(x))
    if not is_complex:
        return x, None
    x = np.asarray(x) if isinstance(x, list | tuple) else x
    return x.real, x.imag


def _applied(op: Composite[..., Any], *operands: Any, **attributes: Any) -> ComplexNumber:
    parts = [part for operand in operands for part in parts_of(operand)]
    real, imag = record_all(op, *parts, **attributes)
    return ComplexNumber(real, imag)


def polar(abs: VarLike, angle: VarLike) -> ComplexNumber:
    """The complex numbers with these absolute values and angles."""
    real, imag = record_all(complex_numbers.polar, as_var(abs), as_var(angle))
    return ComplexNumber(real, imag)


def view_as_complex(x: VarLike) -> ComplexNumber:
    """The last axis of `x`, of extent 2, as real and imaginary parts."""
    return ComplexNumber(x, is_concat_value=True)


def view_as_real(x: ComplexNumber) -> Var:
    """The real and imaginary parts on a new last axis."""
    if not isinstance(x, ComplexNumber):
        raise TypeError(f"view_as_real takes a ComplexNumber, but got a {type(x).__name__}.")
    return x.value.clone()
