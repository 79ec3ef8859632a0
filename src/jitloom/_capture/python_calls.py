"""Calls that a replay makes in Python: of a function of tensors whose results' types are known.

The function promises to have no side effect, so a replay can still abort after it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from jitloom._capture.program.instructions import PythonCall
from jitloom._capture.program.numbers import Number
from jitloom._capture.replay.segments import ReplayAborted
from jitloom._capture.tracer.values import is_constant
from jitloom._engine.ir.capture import GraphBreak, capturing
from jitloom._engine.purity import intrinsic
from jitloom._engine.runtime.value import Value
from jitloom._engine.tensor.base import TensorBase
from jitloom._engine.tensor.context import CONTEXT
from jitloom._engine.tensor.generator import GENERATOR
from jitloom._engine.tensor.tape import STOPPED


class _Operand(NamedTuple):
    position: int
    kind: Any = None
    """The class of a tensor."""


@intrinsic
def can_record_python_calls() -> bool:
    recorder = capturing()
    return bool(recorder) and not (recorder.is_for_saving or CONTEXT.autocast_regions)


@intrinsic
def record_python_call(owner: Any, method: str, args: Sequence[Any], like: Any) -> Any:
    """Record `owner.method(*args)`, without grad mode. `like` has the types of its results."""
    recorder, operands = capturing(), list[Any]()

    def template(value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(template, value))
        if type(value) is Number:
            operands.append(value)
            return _Operand(len(operands) - 1)
        if isinstance(value, TensorBase):
            operands.append(recorder.edge(value._storage.value, STOPPED))
            return _Operand(len(operands) - 1, type(value))
        if not is_constant(value) and not type(value).__module__.startswith("jitloom."):
            raise GraphBreak(f"it hands a {type(value).__name__} to {owner}")
        return value

    examples = like if type(like) in (tuple, list) else [like]
    if not all(isinstance(each, TensorBase) for each in examples):
        raise GraphBreak(f"{owner} gives something other than tensors")
    function = partial(_call, getattr(owner, method), template(args))
    values, arrays = zip(*[recorder.placeholder(x._stored.type) for x in examples], strict=True)
    recorder.emit(PythonCall(str(owner), function, operands, list(arrays)))
    results = [type(x)._of(value, STOPPED) for x, value in zip(examples, values, strict=True)]
    return type(like)(results) if examples is like else results[0]


def _call(
    function: Callable[..., Any], template: Any, operands: list[Any], types: list[Any]
) -> list[Value]:
    def filled(part: Any) -> Any:
        if type(part) is _Operand:
            operand = operands[part.position]
            return operand if part.kind is None else part.kind._of(operand, STOPPED)
        return type(part)(map(filled, part)) if type(part) in (tuple, list) else part

    offset, enabled = GENERATOR.offset, CONTEXT.grad_enabled
    try:
        CONTEXT.grad_enabled = False
        result = function(*filled(template))
    except Exception as error:
        raise ReplayAborted(f"it met {error!r}") from error
    finally:
        CONTEXT.grad_enabled = enabled
        has_drawn, GENERATOR.offset = GENERATOR.offset != offset, offset
    if has_drawn:  # from a position that the replay has yet to move on
        raise ReplayAborted("a custom op draws random numbers")
    values = [x._storage.value for x in (result if type(result) in (tuple, list) else [result])]
    if [(x.type.shape, x.type.dtype) for x in values] != types:
        raise ReplayAborted("a custom op's results are not like those of its fake kernel")
    return values
