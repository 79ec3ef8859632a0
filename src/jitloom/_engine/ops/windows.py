"""The geometry of a window that slides over the trailing axes of an array."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.expr import Axis, Index


class Sliding(NamedTuple):
    """One entry for each spatial axis."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    def check(self, who: str, kernel: Sequence[int]) -> None:
        if (
            min(*self.stride, *self.dilation) < 1
            or min(self.padding) < 0
            or any(taps < 1 for taps in kernel)
        ):
            raise ShapeError(
                f"{who} needs a positive kernel, stride and dilation and no negative padding, "
                f"but got kernel {list(kernel)} and {self}."
            )

    def steps(
        self, who: str, shape: Sequence[int], kernel: Sequence[int], *, ceil_mode: bool = False
    ) -> list[int]:
        """How many places the window takes along each axis."""
        self.check(who, kernel)
        counts = []
        for extent, taps, stride, padding, dilation in zip(
            shape[-len(kernel) :], kernel, *self, strict=True
        ):
            room = extent + 2 * padding - dilation * (taps - 1) - 1
            if room + (stride - 1 if ceil_mode else 0) < 0:
                raise ShapeError(
                    f"{who} cannot fit a kernel of {list(kernel)} with {self} "
                    f"into an input of shape {list(shape)}."
                )
            count = (room + (stride - 1 if ceil_mode else 0)) // stride + 1
            if ceil_mode and (count - 1) * stride >= extent + padding:
                count -= 1  # the last window must start inside the input
            counts.append(count)
        return counts

    def at(self, positions: Sequence[Axis], taps: Sequence[Axis]) -> list[Index]:
        return [
            position * stride + tap * dilation - padding
            for position, tap, stride, padding, dilation in zip(positions, taps, *self, strict=True)
        ]
