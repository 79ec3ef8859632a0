"""Derivatives of a function at a point."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jitloom.torch._absent import absent
from jitloom.torch._creation import eye, full_like
from jitloom.torch._grad_modes import enable_grad
from jitloom.torch._joining import stack
from jitloom.torch._tensor import Tensor
from jitloom.torch.autograd._backward import as_sequence, grad

__all__ = ["hessian", "jacobian", "jvp", "vjp"]


def _variables(inputs: Any, create_graph: bool) -> list[Tensor]:
    return [
        x.clone() if create_graph and x.requires_grad else x.detach().requires_grad_()
        for x in as_sequence(inputs)
    ]


def _pulled_back(
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    seeds: Any,
    create_graph: bool,
    strict: bool,
) -> tuple[Any, ...]:
    pairs = [pair for pair in zip(outputs, seeds, strict=True) if pair[0].requires_grad or strict]
    if not pairs:
        return tuple(full_like(x, 0) for x in inputs)
    chosen, given = zip(*pairs, strict=True)
    return grad(chosen, inputs, given, True, create_graph, materialize_grads=not strict)


def _like(model: Any, items: Sequence[Any]) -> Any:
    return items[0] if isinstance(model, Tensor) else tuple(items)


def _returned(model: Any, tensors: Sequence[Tensor], create_graph: bool) -> Any:
    return _like(model, [x if create_graph else x.detach() for x in tensors])


@enable_grad()
def vjp(
    func: Callable[..., Any],
    inputs: Any,
    v: Any = None,
    create_graph: bool = False,
    strict: bool = False,
) -> tuple[Any, Any]:
    variables = _variables(inputs, create_graph)
    outputs = as_sequence(result := func(*variables))
    grads = _pulled_back(outputs, variables, as_sequence(v), create_graph, strict)
    return _returned(result, outputs, create_graph), _like(inputs, grads)


@enable_grad()
def jvp(
    func: Callable[..., Any],
    inputs: Any,
    v: Any = None,
    create_graph: bool = False,
    strict: bool = False,
) -> tuple[Any, Any]:
    """A pull-back is linear in its seed, so its own pull-back is the push-forward."""
    variables = _variables(inputs, create_graph)
    outputs = as_sequence(result := func(*variables))
    seeds = [full_like(y, 0, requires_grad=True) for y in outputs]
    grads = _pulled_back(outputs, variables, seeds, True, strict)
    pushed = _pulled_back(grads, seeds, as_sequence(v), create_graph, strict)
    return _returned(result, outputs, create_graph), _like(result, pushed)


@enable_grad()
def jacobian(
    func: Callable[..., Any], inputs: Any, create_graph: bool = False, strict: bool = False
) -> Any:
    variables = _variables(inputs, create_graph)
    blocks = []
    for y in as_sequence(result := func(*variables)):
        units = eye(y.numel(), dtype=y.dtype).view(y.numel(), *y.shape)
        rows = [_pulled_back([y], variables, [unit], create_graph, strict) for unit in units]
        columns = zip(variables, zip(*rows, strict=True), strict=True)
        blocks.append(_like(inputs, [stack(each).view(y.shape + x.shape) for x, each in columns]))
    return _like(result, blocks)


def hessian(
    func: Callable[..., Any], inputs: Any, create_graph: bool = False, strict: bool = False
) -> Any:
    def gradient(*variables: Tensor) -> Any:
        return _like(inputs, _pulled_back([func(*variables)], variables, [None], True, strict))

    return jacobian(gradient, inputs, create_graph, strict)


__getattr__ = absent(__name__)
