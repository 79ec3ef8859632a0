"""Padding layers."""

from __future__ import annotations

from collections.abc import Sequence

from jitloom._engine.ops import manipulation as maths
from jitloom._engine.ops.checks import PerAxis, check_choice, per_axis
from jitloom._jittor.arguments import ints
from jitloom._jittor.var import Var, record
from jitloom.nn._module import Module


def pad(x: Var, padding: Sequence[int], mode: str = "constant", value: float = 0) -> Var:
    """`padding` is (left, right, top, bottom, ...), from the last axis back. Negatives crop.

    The modes are "constant", which fills with `value`, "replicate", "reflect" and "circular".
    """
    check_choice("pad", "mode", mode, maths.PAD_MODES)
    widths = maths.pad_widths(ints("pad", padding))
    fill = None if value is None or (not isinstance(value, Var) and value == 0) else value
    if fill is not None and mode != "constant":
        raise ValueError(f"pad got value={value}, which mode {mode!r} has no use for.")
    return record(maths.pad, x, fill, widths=widths, mode=mode)


class _Pad2d(Module):
    _mode = "constant"
    value: float = 0

    def __init__(self, padding: PerAxis) -> None:
        self.padding = per_axis(type(self).__name__, "padding", padding, 4)

    def execute(self, x: Var) -> Var:
        return pad(x, self.padding, self._mode, self.value)


class ZeroPad2d(_Pad2d):
    """Zeros around the last two axes: one width, or (left, right, top, bottom)."""


class ConstantPad2d(_Pad2d):
    """As `ZeroPad2d`, with `value`."""

    def __init__(self, padding: PerAxis, value: float) -> None:
        super().__init__(padding)
        self.value = value


class ReflectionPad2d(_Pad2d):
    """As `ZeroPad2d`, mirroring about the edge."""

    _mode = "reflect"


class ReplicationPad2d(_Pad2d):
    """As `ZeroPad2d`, repeating the edge."""

    _mode = "replicate"
