"""Arrays that may be complex, so that a formula is written once for both kinds."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

from jitloom._engine.ir.composite import Composite
from jitloom._engine.ir.elementwise import as_node, full_like
from jitloom._engine.ir.node import Node, Operand
from jitloom._engine.ops import complex_numbers
from jitloom._engine.ops.products import matmul
from jitloom._engine.ops.shapes import swap_axes
from jitloom._engine.purity import intrinsic, opaque


@opaque
class Planar:
    """`real + imag * 1j`. A real array has no `imag`, and then costs no more than a node."""

    def __init__(self, real: Node, imag: Node | None = None) -> None:
        self.real, self.imag = real, imag

    def map(self, linear: Callable[[Node], Node]) -> Planar:
        return Planar(linear(self.real), None if self.imag is None else linear(self.imag))

    @property
    def parts(self) -> tuple[Node, Node]:
        if self.imag is not None:
            return self.real, self.imag
        return self.real, as_node(0) if self.real.type.weak else full_like(self.real, 0)

    @property
    def conjugate(self) -> Planar:
        return Planar(self.real, None if self.imag is None else -self.imag)

    @property
    def transposed(self) -> Planar:
        return self.map(lambda x: swap_axes(x, first=-2, second=-1))

    @property
    def adjoint(self) -> Planar:
        return self.transposed.conjugate

    def __neg__(self) -> Planar:
        return self.map(Node.__neg__)

    def __add__(self, other: Planar) -> Planar:
        if self.imag is None and other.imag is None:
            return Planar(self.real + other.real)
        (a, b), (c, d) = self.parts, other.parts
        return Planar(a + c, b + d)

    def __sub__(self, other: Planar) -> Planar:
        return self + -other

    def __mul__(self, other: Planar | Operand) -> Planar:
        if isinstance(other, Planar) and other.imag is not None:
            return Planar(*complex_numbers.multiply(*self.parts, *other.parts))
        scale = other.real if isinstance(other, Planar) else other
        return self.map(lambda x: x * scale)

    def __truediv__(self, other: Planar) -> Planar:
        if other.imag is None:
            return self.map(lambda x: x / other.real)
        return Planar(*complex_numbers.divide(*self.parts, *other.parts))

    def __matmul__(self, other: Planar) -> Planar:
        result, imag = self.map(lambda x: matmul(x, other.real)), other.imag
        if imag is None:
            return result
        turned = self.map(lambda x: matmul(x, imag))
        return result + Planar(-turned.parts[1], turned.real)


def _on_parts(operation: Callable[[Planar, Planar], Planar], name: str) -> Composite[..., Any]:
    """A composite of the parts of two operands, either of which may be real."""

    def body(a: Node, b: Node | None, c: Node, d: Node | None) -> tuple[Node, Node]:
        return operation(Planar(a, b), Planar(c, d)).parts

    return Composite(body, name=name)


add, subtract = _on_parts(Planar.__add__, "add"), _on_parts(Planar.__sub__, "sub")
multiply, divide = _on_parts(Planar.__mul__, "mul"), _on_parts(Planar.__truediv__, "div")
matrix_product = _on_parts(Planar.__matmul__, "matmul")


@cache
@intrinsic
def layer_on_parts(op: Composite[..., Node]) -> Composite[..., Any]:
    """For `op(x, weight, bias)`, a product plus a bias: the same on each one's two parts."""

    def body(a: Node, b: Node, c: Node, d: Node, *bias: Node | None, **attributes: Any) -> Any:
        real = op(a, c, bias[0], **attributes) - op(b, d, None, **attributes)
        return real, op(a, d, bias[1], **attributes) + op(b, c, None, **attributes)

    return Composite(body, tuple(op.sizes), op.name)
