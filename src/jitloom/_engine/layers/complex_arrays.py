"""Complex arrays for a front end, each held as two real tensors.

The gradients of the two parts are the parts of the gradient, which is PyTorch's convention.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from jitloom._engine.ir.composite import Composite

C = TypeVar("C")


class ComplexDriver(Generic[C]):
    """Records ops on a front end's complex class `C`.

    `split(*operands)` gives each one's real and imaginary part, by the front end's promotion rules.
    An imaginary part may be None, for zero. `join(real, imag)` makes a `C`.
    """

    def __init__(
        self,
        record_all: Callable[..., Sequence[Any]],
        split: Callable[..., Sequence[tuple[Any, Any]]],
        join: Callable[[Any, Any], C],
    ) -> None:
        self._record_all, self._split, self._join = record_all, split, join

    def apply(self, op: Composite[..., Any], *operands: Any, **attributes: Any) -> C:
        """For a composite from the parts of its operands to the parts of its result."""
        parts = [part for operand in self._split(*operands) for part in operand]
        return self._join(*self._record_all(op, *parts, **attributes))

    def map(self, linear: Callable[..., Any], *operands: Any) -> C:
        """For a real linear function, which takes the real parts and then the imaginary ones."""
        return self._join(*map(linear, *self._split(*operands)))

    def binary(self, op: Composite[..., Any], *, reflected: bool = False) -> Callable[..., C]:
        """`apply` as an operator's method, or as a function of two operands."""

        def operator(input: Any, other: Any) -> C:
            return self.apply(op, other, input) if reflected else self.apply(op, input, other)

        return operator
