"""`grad`, and the gradients that the user writes: `Function` and `tape_together`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, overload

from jitloom._engine.errors import DTypeError
from jitloom._engine.ir.capture import warn
from jitloom._engine.layers.trees import sequence_like
from jitloom._engine.tensor.backward import gradients
from jitloom._engine.tensor.base import TensorBase
from jitloom._engine.tensor.context import CONTEXT
from jitloom._engine.tensor.function import CustomGradient, tensor_for, with_backward
from jitloom._engine.tensor.tape import STOPPED
from jitloom._jittor.arguments import check_type
from jitloom._jittor.creation import zeros_like
from jitloom._jittor.var import Var

_ABSENT = object()


@overload
def grad(loss: Var, targets: Var, retain_graph: bool = True) -> Var: ...
@overload
def grad(loss: Var, targets: Sequence[Var], retain_graph: bool = True) -> list[Var]: ...
def grad(loss: Var, targets: Var | Sequence[Var], retain_graph: bool = True) -> Var | list[Var]:
    """The gradient of `loss.sum()` for each target, which can be differentiated again.

    A target that `loss` does not depend on gets zeros, with a warning.
    """
    wanted = [targets] if isinstance(targets, TensorBase) else list(targets)
    for each in (loss, *wanted):
        check_type("grad", each, TensorBase, "Vars")
        if not each._stored.type.dtype.is_float:
            raise DTypeError(f"grad takes floats, but got {each._stored.type}.")
    found = gradients(loss, wanted, differentiable=CONTEXT.grad_enabled, retain=retain_graph)
    results = []
    for number, (target, result) in enumerate(zip(wanted, found, strict=True)):
        if result is None:
            warn(
                f"The loss does not depend on target {number}, of shape {target.shape}, or one "
                "of them is stopped; its gradient is zero.",
                stacklevel=2,
            )
            results.append(zeros_like(target))
        else:
            value, node = result
            # Targets can share a gradient, but a node has one owner.
            shared = Var._of(value, STOPPED)
            shared._grad_fn = node
            results.append(shared.clone() if node is not STOPPED else Var.detach(shared))
    return results[0] if isinstance(targets, TensorBase) else results


class Function:
    """An op with a gradient of its own: define `execute` and `grad`, and call an instance.

    What `execute` leaves on `self` is what `grad` finds there for that call, however often the
    instance has been called in between.
    """

    def execute(self, *args: Any, **kw: Any) -> Any:
        """Return a Var, or a tuple or list of results."""
        raise NotImplementedError(f"{type(self).__name__} does not define execute.")

    def grad(self, *grads: Any) -> Any:
        """Take a gradient for each result, and return one for each argument.

        A result that the loss does not depend on gets None. None may be returned too, and
        trailing Nones left out.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define grad.")

    @classmethod
    def apply(cls, *args: Any, **kw: Any) -> Any:
        """Call a new instance."""
        return cls()(*args, **kw)

    def __call__(self, *args: Any, **kw: Any) -> Any:
        if not CONTEXT.grad_enabled:
            return self.execute(*args, **kw)
        for name, value in kw.items():
            if isinstance(value, TensorBase) and not value._grad_fn.stopped:
                raise TypeError(
                    f"{type(self).__name__} got a Var as the keyword {name!r}, which grad cannot "
                    "give a gradient. Pass it by position, or stop its gradient."
                )
        return _Invocation(self).forward(args, kw)


class _Invocation:
    """One call of a `Function`, with its own copy of the instance's attributes."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.name = type(function).__name__
        self.state = object.__new__(type(function))
        vars(self.state).update(vars(function))

    def run(self, method: Callable[..., Any], *args: Any, **kw: Any) -> Any:
        """Run a method of the copy, and show on the instance what it changed."""
        before = dict(vars(self.state))
        result = method(*args, **kw)
        changed = {k: v for k, v in vars(self.state).items() if before.get(k, _ABSENT) is not v}
        vars(self.function).update(changed)
        return result

    def forward(self, args: Sequence[Any], kw: dict[str, Any]) -> Any:
        rule = CustomGradient(f"{self.name}.grad", Var, args, self.backward)
        given = [arg for arg in args if isinstance(arg, TensorBase)]
        inputs = [arg._tracked() for arg in given]
        # Vars of its own, so that later assignments to the arguments do not reach `grad`.
        own = [tensor_for(Var, each) for each in inputs]
        is_var = [isinstance(arg, TensorBase) for arg in args]
        result = self.run(self.state.execute, *_merged(args, is_var, own), **kw)
        for arg, copy, (value, node) in zip(given, own, inputs, strict=True):
            if node.stopped and copy._storage.value is not value:  # such as running statistics
                arg._assign(copy)

        results = list(result) if isinstance(result, list | tuple) else [result]
        self.is_var_result = [isinstance(each, TensorBase) for each in results]
        outputs: list[Any] = [each for each in results if isinstance(each, TensorBase)]
        saved = [each if _is_newer(each, own) else None for each in outputs]
        results = _merged(results, self.is_var_result, rule.attach(outputs, saved))
        return sequence_like(result, results) if isinstance(result, list | tuple) else results[0]

    def backward(self, seeds: list[Any]) -> Any:
        absent = [None] * len(self.is_var_result)
        return self.run(self.state.grad, *_merged(absent, self.is_var_result, seeds))


def _is_newer(output: TensorBase, inputs: Sequence[TensorBase]) -> bool:
    """Whether `execute` computed this result, rather than passing on what it was given."""
    return all(output._stored.serial > each._stored.serial for each in inputs)


def _merged(items: Sequence[Any], replaced: Sequence[bool], others: Sequence[Any]) -> list[Any]:
    remaining = iter(others)
    return [next(remaining) if flag else item for item, flag in zip(items, replaced, strict=True)]


tape = Var.tape


def tape_together(
    taped_inputs: Sequence[Var], taped_outputs: Sequence[Var], grad_callback: Callable[..., Any]
) -> None:
    """From now on, `grad_callback(*output_grads)` gives the inputs their gradients."""
    for each in (*taped_inputs, *taped_outputs):
        check_type("tape_together", each, TensorBase, "Vars")
    who = "the callback of tape_together"
    results = with_backward(
        who, Var, taped_inputs, taped_outputs, lambda seeds: grad_callback(*seeds)
    )
    for output, result in zip(taped_outputs, results, strict=True):
        output._rebind(*result._tracked())
