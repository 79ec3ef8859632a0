"""Functions that see, and may replace, the gradient of a Var."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

from jitloom._engine.errors import GradientError
from jitloom._engine.purity import impure
from jitloom._engine.tensor.handle import TensorBase
from jitloom._engine.tensor.records import GradNode, Tracked
from jitloom._engine.tensor.rules import fitted, tensor_for
from jitloom._var import tensor
from jitloom._var.flags import enable_grad

if TYPE_CHECKING:
    from jitloom._var.tensor import Var

Hook: TypeAlias = "Callable[[Var], Var | None]"


class _Hooks:
    """The newest runs first, as the gradient meets it first."""

    def __init__(self, *hooks: Hook) -> None:
        self.hooks = hooks

    def __call__(self, grad: Tracked) -> Tracked:
        for hook in self.hooks:
            result = hook(given := tensor_for(tensor.Var, grad))
            if result is not None and not isinstance(result, TensorBase):
                raise TypeError(f"A hook must return a Var or None, not a {type(result).__name__}.")
            grad = fitted("A hook's gradient", given if result is None else result, grad[0].type)
        return grad


class _Keeper:
    """Puts a Var's hooks on its later records, so that they outlast a parameter's updates."""

    def __init__(self, hooks: _Hooks, was_leaf: bool) -> None:
        self.hooks, self.was_leaf = hooks, was_leaf

    def __call__(self, record: GradNode) -> None:
        # After `y *= 2`, the hooks of an activation stay with the earlier value alone.
        if self.was_leaf or record.step is None:
            record.hook = self.hooks


@impure
def register_hook(v: Var, hook: Hook) -> Var:
    """Call `hook` on the gradient that flows back from later uses of `v`, and return `v`.

    If the hook returns a Var, that is the gradient instead. A parameter keeps its hooks when it
    is updated.
    """
    if not callable(hook):
        raise TypeError(f"register_hook takes a function, but got a {type(hook).__name__}.")
    if v.is_stop_grad():
        raise GradientError("register_hook got a stopped Var, which no gradient reaches.")
    keeper = v._on_new_grad_fn
    earlier = keeper.hooks.hooks if isinstance(keeper, _Keeper) else ()
    is_leaf = v._grad_fn.step is None or (isinstance(keeper, _Keeper) and keeper.was_leaf)
    v._on_new_grad_fn = keeper = _Keeper(_Hooks(hook, *earlier), is_leaf)
    if is_leaf:
        v._grad_fn.hook = keeper.hooks
    else:
        with enable_grad():
            v.assign(v)  # a record that only later uses reach
        v._grad_fn.hook = _Hooks(hook)
    return v
