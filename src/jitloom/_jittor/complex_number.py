"""Complex arrays, as pairs of Vars."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.errors import ShapeError
from jitloom._engine.layers.complex_arrays import ComplexDriver
from jitloom._engine.ops import complex_numbers, fft, planar
from jitloom._jittor.arguments import Dims, check_type
from jitloom._jittor.creation import zeros_like
from jitloom._jittor.functions import arctan2, hypot, stack
from jitloom._jittor.methods.base import NanoVector
from jitloom._jittor.var import Var, VarLike, as_var, record, record_all


def parts_of(x: Any) -> tuple[Any, Any]:
    """The real part, and the imaginary part or None."""
    is_complex = isinstance(x, ComplexNumber) or (not isinstance(x, Var) and np.iscomplexobj(x))
    if not is_complex:
        return x, None
    x = np.asarray(x) if isinstance(x, list | tuple) else x
    return x.real, x.imag


_DRIVER: ComplexDriver[ComplexNumber] = ComplexDriver(
    record_all, lambda *operands: [*map(parts_of, operands)], lambda *parts: ComplexNumber(*parts)
)
_LAST_TWO = {"axes": (-2, -1), "lengths": None, "norm": None, "half": None}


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

    def stop_grad(self) -> ComplexNumber:
        """Let no gradient reach `value`. Returns this array."""
        self.value.stop_grad()
        return self

    def start_grad(self) -> ComplexNumber:
        """Make `value` a leaf that requires grad. Returns this array."""
        self.value.start_grad()
        return self

    def detach(self) -> ComplexNumber:
        """The same numbers with no autograd node."""
        return view_as_complex(self.value.detach())

    def unsqueeze(self, dim: int = 0) -> ComplexNumber:
        """With a new axis of extent 1."""
        return _DRIVER.map(lambda x: x.unsqueeze(dim), self)

    def squeeze(self, dim: int = 0) -> ComplexNumber:
        """Without an axis of extent 1."""
        return _DRIVER.map(lambda x: x.squeeze(dim), self)

    def reshape(self, *shape: Any) -> ComplexNumber:
        """The same elements in another shape."""
        return _DRIVER.map(lambda x: x.reshape(*shape), self)

    def transpose(self, *axes: Any) -> ComplexNumber:
        """With the axes reordered, as by `Var.transpose`."""
        return _DRIVER.map(lambda x: x.transpose(*axes), self)

    permute = transpose

    def broadcast(self, shape: Any, dims: Any = ()) -> ComplexNumber:
        """Repeated to `shape`, with new axes at `dims`."""
        return _DRIVER.map(lambda x: x.broadcast(shape, dims), self)

    def sum(self, dims: Dims = None, keepdims: bool = False) -> ComplexNumber:
        """The sum over `dims`, or over all axes."""
        return _DRIVER.map(lambda x: x.sum(dims, keepdims), self)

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
        return _DRIVER.apply(complex_numbers.exp, self)

    def fft2(self) -> ComplexNumber:
        """The Fourier transform over the last two axes."""
        return _DRIVER.apply(fft.fftn, self, inverse=False, **_LAST_TWO)

    def ifft2(self) -> ComplexNumber:
        """The inverse of `fft2`."""
        return _DRIVER.apply(fft.fftn, self, inverse=True, **_LAST_TWO)

    @staticmethod
    def _product(op: Any, a: Any, b: Any, attributes: dict[str, Any]) -> ComplexNumber:
        """A bilinear op of real arrays, on complex ones."""
        (a_real, a_imag), (b_real, b_imag) = parts_of(a), parts_of(b)

        def times(x: Any, y: Any) -> Any:
            return 0 if x is None or y is None else record(op, as_var(x), as_var(y), **attributes)

        real = times(a_real, b_real) - times(a_imag, b_imag)
        return ComplexNumber(real, times(a_real, b_imag) + times(a_imag, b_real))

    def __getitem__(self, key: Any) -> ComplexNumber:
        return _DRIVER.map(lambda x: x[key], self)

    def __neg__(self) -> ComplexNumber:
        return view_as_complex(-self.value)

    __add__ = __radd__ = _DRIVER.binary(planar.add)
    __mul__ = __rmul__ = _DRIVER.binary(planar.multiply)
    __sub__ = _DRIVER.binary(planar.subtract)
    __rsub__ = _DRIVER.binary(planar.subtract, reflected=True)
    __truediv__ = _DRIVER.binary(planar.divide)
    __rtruediv__ = _DRIVER.binary(planar.divide, reflected=True)
    __matmul__ = _DRIVER.binary(planar.matrix_product)
    __rmatmul__ = _DRIVER.binary(planar.matrix_product, reflected=True)
    __abs__ = norm

    def __repr__(self) -> str:
        return f"ComplexNumber(real={self.real!r}, imag={self.imag!r})"


def polar(abs: VarLike, angle: VarLike) -> ComplexNumber:
    """The complex numbers with these absolute values and angles."""
    real, imag = record_all(complex_numbers.polar, as_var(abs), as_var(angle))
    return ComplexNumber(real, imag)


def view_as_complex(x: VarLike) -> ComplexNumber:
    """The last axis of `x`, of extent 2, as real and imaginary parts."""
    return ComplexNumber(x, is_concat_value=True)


def fft2_of_parts(x: VarLike, inverse: bool = False) -> Var:
    """`ComplexNumber.fft2` or its inverse, with the two parts on a last axis in and out."""
    z = view_as_complex(x)
    return (z.ifft2() if inverse else z.fft2()).value


def view_as_real(x: ComplexNumber) -> Var:
    """The real and imaginary parts on a new last axis."""
    check_type("view_as_real", x, ComplexNumber, "a ComplexNumber")
    return x.value.clone()
