"""The autograd methods of `Tensor`: `backward`, `detach`, hooks and `retain_grad`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import ref

from jitloom._engine.errors import GradientError
from jitloom._engine.purity import impure
from jitloom._engine.tensor.aliasing import ComplexOperandError
from jitloom._engine.tensor.context import CONTEXT
from jitloom._engine.tensor.function import tensor_for
from jitloom._engine.tensor.tape import STOPPED, Leaf, Tracked
from jitloom.torch._ops.registry import method, operation
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.autograd import _backward
from jitloom.torch.utils.hooks import RemovableHandle, add_hook


class _TensorHooks:
    """The hooks on the gradient of one node."""

    def __init__(self) -> None:
        self.before: dict[int, Callable[[Tensor], Tensor | None]] = {}
        self.after: dict[int, Callable[[Tensor], None]] = {}
        self.retainer: Callable[[], Tensor | None] = lambda: None

    def __call__(self, grad: Tracked) -> Tracked:
        given = None
        for hook in list(self.before.values()):
            # Each gets the very tensor that the last one left, with the attributes set on it.
            given = tensor_for(Tensor, grad) if given is None else given
            replacement = hook(given)
            if replacement is not None and not isinstance(replacement, Tensor):
                raise TypeError(f"A hook must return a Tensor or None, but gave {replacement!r}.")
            given = given if replacement is None else replacement
            wanted, grad = grad[0].type, given._tracked()
            if grad[0].type is not wanted:
                raise GradientError(f"A hook changed a gradient of {wanted} to {grad[0].type}.")
        x = self.retainer()
        if x is not None and x._grad_fn.hook is self:
            _backward.accumulate(x, grad, differentiable=CONTEXT.grad_enabled)
        return grad

    def accumulated(self, x: Tensor) -> None:
        for hook in list(self.after.values()):
            hook(x)


def _hooks_of(who: str, x: Tensor) -> _TensorHooks:
    if x._parts is not None:
        raise ComplexOperandError
    node = x._grad_node()
    if node.stopped:
        raise GradientError(f"{who} needs a tensor that requires grad.")
    if not isinstance(node.hook, _TensorHooks):
        node.hook = _TensorHooks()
    return node.hook


@method()
@impure
def register_hook(input: Tensor, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
    """Call `hook` on the tensor's gradient. If it returns a tensor, that flows on instead."""
    return add_hook(_hooks_of("register_hook", input).before, hook)


@method()
@impure
def register_post_accumulate_grad_hook(input: Tensor, hook: Callable[[Tensor], None]) -> Any:
    if not input.is_leaf:
        raise GradientError("Only a leaf accumulates its gradient.")
    return add_hook(_hooks_of("register_post_accumulate_grad_hook", input).after, hook)


@method()
@impure
def retain_grad(input: Tensor) -> None:
    if type(input._grad_node()) is not Leaf:
        _hooks_of("retain_grad", input).retainer = ref(input)
        input._retains_grad = True


@method()
@impure
def backward(
    input: Tensor,
    gradient: Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Any = None,
) -> None:
    _backward.backward(input, gradient, retain_graph, create_graph, inputs)


@method()
@impure
def requires_grad_(input: Tensor, requires_grad: bool = True) -> Tensor:
    input.requires_grad = requires_grad
    return input


@operation()
@impure
def detach(input: Tensor) -> Tensor:
    return input._detached()


@method()
@impure
def detach_(input: Tensor) -> Tensor:
    for each in input._parts or (input,):
        if each._view is not None and not each._view.base._grad_fn.stopped:
            raise GradientError("A view cannot be detached in place.", hint="Use detach().")
        each._grad_fn = STOPPED
    return input
