"""What PyTorch saves for a backward pass, so that the same programs are refused.

Values are immutable here, so a gradient is right whatever was overwritten in the meantime. An op is
therefore listed only where PyTorch is sure to refuse: no program that it runs may fail.
"""

from __future__ import annotations

from collections.abc import Collection

from jitloom._engine.errors import GradientError
from jitloom._engine.handles.records import Record
from jitloom._engine.ir.call import Call

_SAVE_OUTPUT = frozenset((
    "exp", "expm1", "sqrt", "rsqrt", "reciprocal", "tan", "tanh", "sigmoid", "relu", "softmax",
    "log_softmax",
))  # fmt: skip
_SAVE_INPUT = frozenset((
    "abs", "log", "log1p", "log2", "sin", "cos", "sinh", "cosh", "asin", "acos", "atan", "erf",
    "pow", "small_power", "gelu",
))  # fmt: skip
_SAVE_EACH_FOR_THE_OTHER = frozenset(("mul", "matmul", "linear"))
_SAVE_NOTHING = frozenset((
    "identity", "cast", "add", "sub", "neg", "add_scaled", "mean", "concat", "stack",
    "overwrite", "worth_storing", "update", "reduce",
))  # fmt: skip


def _may_copy(call: Call, position: int) -> bool:
    """A batched product reshapes its factors, which for some strides makes a copy."""
    ranks = [len(type.extents) if type else 0 for type in call.operands[:2]]
    return {"linear": ranks[position], "matmul": max(ranks)}.get(call.op.name, 0) > 2


def _saved_by(record: Record, call: Call, active: Collection[Record]) -> list[Record]:
    name = call.op.name
    if name in _SAVE_EACH_FOR_THE_OTHER:
        factors = record.parents[:2]
        return [factors[n] for n in (0, 1) if factors[1 - n] in active and not _may_copy(call, n)]
    return [record] if name in _SAVE_OUTPUT else [record.parents[0]] if name in _SAVE_INPUT else []


def _casts(call: Call) -> bool:
    """Under mixed precision, what is saved may be a copy."""
    return (
        len({type.dtype for type in (*call.operands, *call.outputs) if type and not type.weak}) > 1
    )


def check_unchanged(record: Record, active: Collection[Record]) -> None:
    step = record.step
    if type(step) is Call:
        for saved in _saved_by(record, step, active):
            if saved.overwritten > record.serial and not _casts(step):
                raise modified_in_place(step.op.name)


def modified_in_place(who: str) -> GradientError:
    return GradientError(
        f"A tensor that the gradient of {who} needs has been modified by an inplace operation.",
        hint="Change a clone() of it, or use the operation that returns a new tensor.",
    )


def saves_nothing(record: Record) -> bool:
    """Whether any number of backward passes may cross it."""
    step = record.step
    if type(step) is not Call:
        return False
    return step.is_linear and (step.kind == "view" or step.op.name in _SAVE_NOTHING)
