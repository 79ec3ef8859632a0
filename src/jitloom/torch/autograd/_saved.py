"""What PyTorch saves for a backward pass, so that the same programs are refused.

Values are immutable here, so a gradient is right whatever was overwritten in the meantime. An op is
therefore listed only where PyTorch is sure to refuse: no program that it runs may fail.
A write through `.data` is another matter: PyTorch goes on with the new elements.
"""

from __future__ import annotations

from collections.abc import Collection

from jitloom._engine.errors import GradientError
from jitloom._engine.ir.call import Call
from jitloom._engine.runtime.value import Value
from jitloom._engine.runtime.value import record as recorded
from jitloom._engine.tensor.records import GradNode
from jitloom.torch._overwriting import Overwritten, concerns, is_view, read_by_gradient

_SAVE_OUTPUT = frozenset(
    (
        "exp",
        "expm1",
        "sqrt",
        "rsqrt",
        "reciprocal",
        "tan",
        "tanh",
        "sigmoid",
        "relu",
        "softmax",
        "log_softmax",
    )
)
_SAVE_INPUT = frozenset(
    (
        "abs",
        "log",
        "log1p",
        "log2",
        "sin",
        "cos",
        "sinh",
        "cosh",
        "asin",
        "acos",
        "atan",
        "erf",
        "pow",
        "integer_power",
        "gelu",
    )
)
_SAVE_EACH_FOR_THE_OTHER = frozenset(("mul", "matmul", "linear"))
_SAVE_OPERANDS = (
    "mul matmul linear addmm add_product einsum tensordot bilinear convolution "
    "transposed_convolution mse_loss silu mish softplus prelu"
)
_NORMS = "layer_norm", "rms_norm", "group_norm", "batch_norm", "batch_norm_training"
_SAVE_OUTPUT_TOO = (
    "cumprod exp2 hypot logsumexp logcumsumexp norm shared_extreme standard_deviation"
)
_SAVE_NO_OPERAND = "cross_entropy", "smoothed_cross_entropy", "max_pool", "dropout"
_SAVE_NOTHING = frozenset(
    (
        "identity",
        "cast",
        "add",
        "sub",
        "neg",
        "add_scaled",
        "mean",
        "concat",
        "stack",
        "overwrite",
        "fusible_copy",
        "update",
        "reduce",
    )
)


def _may_copy(call: Call, position: int) -> bool:
    """A batched product reshapes its factors, which for some strides makes a copy."""
    ranks = [len(type.extents) if type else 0 for type in call.operands[:2]]
    return {"linear": ranks[position], "matmul": max(ranks)}.get(call.op.name, 0) > 2


def _saved_by(record: GradNode, call: Call, active: Collection[GradNode]) -> list[GradNode]:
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


def check_unchanged(record: GradNode, active: Collection[GradNode]) -> None:
    step = record.step
    if type(step) is Call:
        for saved in _saved_by(record, step, active):
            if saved.overwritten > record.serial and not _casts(step):
                raise modified_in_place(step.op.name)
        if concerns(record, step) and not _casts(step):
            _take_new_elements(record, step)


def _renewed(value: Value, step: GradNode, parent: GradNode, *, as_view: bool = False) -> Value:
    """What a tensor that `step` saved holds now, if that has been changed through `.data`."""
    mark, call = value.holder, value.call
    if type(mark) is Overwritten and (mark.in_place or not as_view):
        x = mark.successor(step, parent)
        if x is not None:
            return x._storage.value
    if type(call) is Call and is_view(value):
        whole, behind = value.args[0], parent.parents[0] if parent.step is call else parent
        renewed = _renewed(whole, step, behind, as_view=True)
        if renewed is not whole:
            view: Value = recorded(call, [renewed], value.device, value.site)[0]
            return view
    return value


def _take_new_elements(record: GradNode, call: Call) -> None:
    """Refuses where a gradient that is found in another way would not come out as PyTorch's."""
    name, old = call.op.name, [*(record.inputs or ()), *record.outputs]
    new, count = list(old), len(call.operands)
    if name in _SAVE_OUTPUT or name in _SAVE_OUTPUT_TOO.split():
        new[count] = _renewed(old[count], record, record, as_view=True)
    if name not in _SAVE_OUTPUT and not name.startswith(_SAVE_NO_OPERAND):
        for n, parent in enumerate(record.parents):
            as_view = (
                name == "einsum" or (name, n) == ("linear", 1) or (n < 2 and _may_copy(call, n))
            )
            new[n] = old[n] and _renewed(old[n], record, parent, as_view=as_view)
    changed = [n for n, value in enumerate(new) if value is not old[n]]
    if not changed:
        return
    read = read_by_gradient(record, call)
    for n in changed:
        if n == count:
            is_alike = name in _SAVE_OUTPUT and n in read and read[0] == n
        elif n not in read and count not in read:
            new[n], is_alike = old[n], True
        else:
            is_listed = name in _SAVE_INPUT or name in _SAVE_OPERANDS.split()
            is_alike = is_listed or (n > 0 and name.endswith(_NORMS))
        if not is_alike or new[n].type is not old[n].type:
            raise modified_in_place(name)
    record.inputs, record.outputs = new[:count], new[count:]


def modified_in_place(who: str) -> GradientError:
    return GradientError(
        f"A tensor that the gradient of {who} needs has been modified by an inplace operation.",
        hint="Change a clone() of it, or use the operation that returns a new tensor.",
    )


def saves_nothing(record: GradNode) -> bool:
    """Whether any number of backward passes may cross it."""
    step = record.step
    if type(step) is not Call:
        return False
    return step.is_linear and (step.kind == "view" or step.op.name in _SAVE_NOTHING)
