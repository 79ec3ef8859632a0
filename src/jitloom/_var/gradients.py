"""Taking gradients, and saying where they stop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, overload

from jitloom._engine.errors import DTypeError
from jitloom._engine.ir.capture import warn
from jitloom._engine.tensor.backward import gradients
from jitloom._engine.tensor.handle import TensorBase, fresh_leaf
from jitloom._engine.tensor.mode import CONTEXT
from jitloom._engine.tensor.records import STOPPED
from jitloom._var import tensor
from jitloom._var.creation import zeros_like

if TYPE_CHECKING:
    from jitloom._var.tensor import Var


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
        if not isinstance(each, TensorBase):
            raise TypeError(f"grad takes Vars, but got a {type(each).__name__}.")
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
            value, history = result
            # Targets can share a gradient, but a record has one owner.
            shared = tensor.Var._of(value, STOPPED)
            shared._grad_fn = history
            results.append(shared.clone() if history is not STOPPED else detach(shared))
    return results[0] if isinstance(targets, TensorBase) else results


def detach(x: Var) -> Var:
    """The same value with no history. Gradients can be taken for it, but not through it."""
    value = x._storage.value
    return tensor.Var._of(value, fresh_leaf(value.type.dtype))


def stop_grad(x: Var) -> Var:
    """Let no gradient reach `x`, also in graphs that are already recorded. Returns `x`."""
    x._stop_gradient()
    return x


def start_grad(x: Var) -> Var:
    """Cut the history of `x` and make it differentiable again. Returns `x`."""
    x._start_gradient()
    return x


def is_stop_grad(x: Var) -> bool:
    """Whether no gradient reaches `x`."""
    return x._grad_fn.stopped


def detach_inplace(x: Var) -> Var:
    """Cut the history of `x`, as `detach` does for its result. Returns `x`."""
    x._rebind(*detach(x)._tracked())
    return x


def opt_grad(x: Var, opt: Any) -> Var:
    """The gradient that the optimiser has gathered for this parameter."""
    found: Var = opt.find_grad(x)
    return found
