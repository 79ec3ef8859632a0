"""An op class as a function of Vars, which is differentiated by the class's `grad`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from inspect import Parameter, Signature
from typing import Any

from jitloom._engine.backends import device_named
from jitloom._engine.backends.base import LOCK
from jitloom._engine.errors import DTypeError, GradientError
from jitloom._engine.ir.graph import row_major
from jitloom._engine.ir.node import ArrayType
from jitloom._engine.runtime.value import Value, computed
from jitloom._engine.tensor.function import CustomGradient, dense, tensor_for, with_backward
from jitloom._engine.tensor.tape import STOPPED, Tracked
from jitloom._jittor import functions
from jitloom._jittor.arguments import engine_dtype, ints
from jitloom._jittor.custom.code import HostRunner
from jitloom._jittor.custom.frame import Array
from jitloom._jittor.custom.op_class import Instance, Kind, OpClass, new_array
from jitloom._jittor.custom_ops import var_list
from jitloom._jittor.var import Var

_OPS: dict[str, Callable[..., Any]] = {
    "broadcast_to": functions.broadcast,
    "number": lambda number, like: functions.full_like(like, number),
}
"""What `get_op_info` finds beside `jitloom`'s functions: these, and each op class by its name."""


def op_function(op: OpClass, siblings: object) -> Callable[..., Any]:
    """`siblings` has the ops that were compiled with it, which its `grad` finds first."""
    kinds = {each.name: each.kind for each in op.parameters}
    signature = Signature(
        [
            Parameter(p.name, Parameter.POSITIONAL_OR_KEYWORD, default=p.default or Parameter.empty)
            for p in op.parameters
        ]
    )

    def find(name: str) -> Callable[..., Any]:
        own = call if name == op.name else getattr(siblings, name, None)
        if found := own or _OPS.get(name) or getattr(functions, name, None):
            return found
        raise GradientError(f"The grad of {op.name} uses the op {name!r}, which does not exist.")

    def call(*args: Any, **kwargs: Any) -> Any:
        inputs: list[Var] = []
        arguments = {
            key: _converted(f"{op.name}'s {key}", kinds[key], value, inputs)
            for key, value in signature.bind(*args, **kwargs).arguments.items()
        }
        instance, results = _run(op, inputs, arguments)
        if op.has_gradient:
            saved = [each.detach() for each in results]
            tracked = [each._tracked() for each in inputs]
            rule = partial(_gradients, instance, find, tracked, saved)
            results = CustomGradient(op.name, Var, inputs, rule).attach(results, saved)
        else:
            results = with_backward(op.name, Var, inputs, results, None)
        return results[0] if len(results) == 1 else results

    call.__name__ = call.__qualname__ = op.name
    vars(call)["__signature__"] = signature
    _OPS[op.name] = call
    return call


def _converted(who: str, kind: Kind, value: Any, inputs: list[Var]) -> Any:
    """Vars are added to `inputs`, and stand as their positions there."""
    if kind in ("var", "vars"):
        first = len(inputs)
        inputs += var_list(who, "its value", [value] if kind == "var" else value)
        return first if kind == "var" else range(first, len(inputs))
    if kind == "ints":
        return ints(who, value)
    if kind == "name":
        with suppress(DTypeError):
            return engine_dtype(value).name
    if kind in ("name", "text"):
        if not isinstance(value, str):
            raise TypeError(f"{who} is a string, but got {value!r}.")
        return str(value)
    return float(value) if kind == "float" else operator.index(value)


def _run(
    op: OpClass, inputs: Sequence[Var], arguments: Mapping[str, Any]
) -> tuple[Instance, list[Var]]:
    """It may write to any input, so it gets copies. As in Jittor, autograd does not notice."""
    with LOCK:
        distinct, runner = list({id(each): each for each in inputs}.values()), HostRunner()
        values = dense([each._storage.value for each in distinct], device_named("cpu"))
        originals = [Array(each.memory, each.type.shape, each.type.dtype) for each in values]
        copies = {id(x): new_array(*a[1:], a) for x, a in zip(distinct, originals, strict=True)}
        instance = Instance(op, [copies[id(each)] for each in inputs], arguments)
        outputs = instance.run()
        for each, original in zip(distinct, originals, strict=True):
            if runner.differs(copies[id(each)], original):
                each._rebind(_value(copies[id(each)]), each._grad_fn)
        return instance, [Var._of(_value(each), STOPPED) for each in outputs]


def _value(array: Array) -> Value:
    type = ArrayType(array.shape, array.dtype)
    return computed(array.memory, type, row_major(type), device_named("cpu"))


def _gradients(
    instance: Instance,
    find: Callable[[str], Callable[..., Any]],
    tracked: list[Tracked],
    outputs: list[Var],
    seeds: list[Var | None],
) -> list[Var | None]:
    inputs, grads = [tensor_for(Var, each) for each in tracked], list[Var | None]()
    for position, (_, node) in enumerate(tracked):
        terms = [
            instance.gradient(inputs, outputs, position, number, seed, find)
            for number, seed in enumerate(seeds)
            if seed is not None and not node.stopped
        ]
        present = [term for term in terms if term is not None]
        grads.append(sum(present[1:], present[0]) if present else None)
    return grads
