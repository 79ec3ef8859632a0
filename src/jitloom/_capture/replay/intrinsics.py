"""The helpers that a replay's generated code calls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import ref

from jitloom._capture.replay.segments import ReplayAborted
from jitloom._capture.tracer.side_effects import with_attributes
from jitloom._capture.tracer.values import is_written_in_python
from jitloom._engine.backends.base import Device
from jitloom._engine.ir.call import call_for
from jitloom._engine.ir.composite import Composite
from jitloom._engine.ir.node import ArrayType
from jitloom._engine.ops import indexing
from jitloom._engine.ops.indexing import WHOLE
from jitloom._engine.runtime import executable
from jitloom._engine.runtime.checks import PENDING_CHECKS
from jitloom._engine.runtime.flush import flush
from jitloom._engine.runtime.pending import record
from jitloom._engine.runtime.value import Value
from jitloom._engine.tensor.backward import free, propagate
from jitloom._engine.tensor.base import TensorBase, apply
from jitloom._engine.tensor.tape import STOPPED, GradNode, Tracked

_ZEROS = Composite(executable.zeros)


def zeros(type: ArrayType, device: Device) -> Value:
    value: Value = record(call_for(_ZEROS, (), (("type", type),)), [], device, None)[0]
    return value


def element(value: Value) -> Any:
    if value.call is not None:
        flush([value])
    return value.device.read(value.memory, value.type.dtype, 1).item()


def pass_checks(values: list[Value | None]) -> None:
    """A step raises for a bad index before it has any effect, so a replay must abort by then."""
    if PENDING_CHECKS:
        flush([each for each in values if each is not None])


def gradients(
    seeds: Sequence[tuple[GradNode, Tracked]],
    targets: Sequence[Tracked],
    *,
    differentiable: bool,
    retain: bool,
    zeros_on: Device | None,
) -> list[Any]:
    """Their values and then their nodes. Given a device, one without a path is zero."""
    wanted = {grad_fn for _, grad_fn in targets if not grad_fn.stopped}
    live = [(root, seed) for root, seed in seeds if not root.stopped]
    found, path = propagate(live, wanted, differentiable=differentiable)
    if not retain:
        free(path)
    results = []
    for value, grad_fn in targets:
        if grad_fn in found:
            results.append(found[grad_fn])
        elif zeros_on is None:
            raise ReplayAborted("the loss does not reach a parameter on this path")
        else:
            results.append((zeros(value.type, zeros_on), STOPPED))
    return [value for value, _ in results] + [grad_fn for _, grad_fn in results]


def freed() -> GradNode:
    """An autograd node that no backward pass may cross."""
    return GradNode(None, (), None)


def unowned(grad_fn: GradNode) -> GradNode:
    """A node of its own, for a result whose `grad_fn` is an input's on some paths."""
    if grad_fn.stopped or grad_fn.owner() is None:
        return grad_fn
    return GradNode(lambda grads: grads, (grad_fn,), (), (None,))


def new_object(kind: type, items: list[Any] | None, attributes: dict[str, Any]) -> Any:
    """An instance, made by its built-in base alone so that no code of the class runs."""
    base: Any = next(each for each in kind.__mro__ if not is_written_in_python(each))
    if issubclass(base, tuple | frozenset):
        return with_attributes(base.__new__(kind, items), attributes)
    made = base.__new__(kind)
    if items and issubclass(base, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            base.__setitem__(made, key, value)
    elif items:
        base.__init__(made, items)
    return with_attributes(made, attributes)


def unstack(stacked: TensorBase, are_numbers: bool, *first: TensorBase) -> list[Any]:
    if are_numbers:
        return list(stacked._read().tolist())
    count, *others = stacked._stored.type.shape
    keys = [(("key", (n, *[WHOLE] * len(others))),) for n in range(len(first), count)]
    return [*first, *[apply(type(stacked), indexing.select, (stacked,), key) for key in keys]]


def assign_grad_fn(tensor: TensorBase, grad_fn: GradNode) -> None:
    tensor._grad_fn = grad_fn
    if grad_fn is not STOPPED:
        grad_fn.owner = ref(tensor)
