"""Mixed precision: which ops have their operands cast, and to what.

The casts are inside the recorded op, so they fuse, and a gradient has its operand's own dtype.
Norms are not listed: they take their statistics in float32 whatever their input is.
"""

from __future__ import annotations

from functools import cache, partial
from types import ModuleType
from typing import Any, Literal, TypeAlias

from jitloom._engine.handles.mode import PRECISION
from jitloom._engine.ir.composite import Composite
from jitloom._engine.ir.dtypes import FLOAT32, DType
from jitloom._engine.ir.node import Node
from jitloom._engine.maths import activations, convolution, losses, products, reductions
from jitloom._engine.maths.elementwise import BINARY, UNARY, small_power

Op: TypeAlias = Composite[..., Any]


def _defined_in(*modules: ModuleType) -> list[Op]:
    return [
        op
        for module in modules
        for op in vars(module).values()
        if isinstance(op, Composite) and op.function.__module__ == module.__name__
    ]


_CONTRACTIONS = _defined_in(products, convolution)
_OVERFLOWING = [
    *_defined_in(losses, reductions),
    *(activations.softmax, activations.log_softmax, activations.softplus),
    *(UNARY[name] for name in ("exp", "expm1", "log", "log1p", "sinh", "cosh")),
    *(BINARY["pow"], small_power),
]
POLICIES: dict[Op, Literal["narrow", "wide"]] = {
    **dict.fromkeys(_CONTRACTIONS, "narrow"),
    **dict.fromkeys(_OVERFLOWING, "wide"),
}


def set_autocast(narrow: DType | None) -> None:
    """Record contractions in the 16-bit dtype `narrow` from now on; None turns that off."""
    PRECISION.substitute = None if narrow is None else partial(_substitute, narrow)


def _substitute(narrow: DType, op: Op) -> Op:
    policy = POLICIES.get(op)
    return op if policy is None else _casting(op, narrow if policy == "narrow" else FLOAT32)


@cache
def _casting(op: Op, dtype: DType) -> Op:
    def cast(x: Node | None) -> Node | None:
        """Integers, float64 and Python numbers stay as they are."""
        if x is None or x.type.weak or x.dtype.working is not FLOAT32:
            return x
        return x.cast(dtype)

    def body(*operands: Node | None, **attributes: Any) -> Any:
        return op(*map(cast, operands), **attributes)

    return Composite(body, tuple(op.sizes), op.name)
