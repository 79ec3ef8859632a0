"""Derivatives of a function at a point."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jitloom.torch._compat.absent import absent
from jitloom.torch._grad_modes import inference_mode
from jitloom.torch._tensor import Tensor
from jitloom.torch.autograd._backward import as_sequence
from jitloom.torch.autograd._products import jacobians_of, pulled_back, pushed_forward

__all__ = ["hessian", "hvp", "jacobian", "jvp", "vhp", "vjp"]


def _variables(inputs: Any, create_graph: bool) -> list[Tensor]:
    return [
        x.clone() if create_graph and x.requires_grad else x.detach().requires_grad_()
        for x in as_sequence(inputs)
    ]


def _like(model: Any, items: Sequence[Any]) -> Any:
    return items[0] if isinstance(model, Tensor) else tuple(items)


def _returned(model: Any, tensors: Sequence[Tensor], create_graph: bool) -> Any:
    return _like(model, [x if create_graph else x.detach() for x in tensors])


@inference_mode(False)
def vjp(
    func: Callable[..., Any],
    inputs: Any,
    v: Any = None,
    create_graph: bool = False,
    strict: bool = False,
) -> tuple[Any, Any]:
    variables = _variables(inputs, create_graph)
    outputs = as_sequence(result := func(*variables))
    grads = pulled_back(outputs, variables, as_sequence(v), create_graph, strict)
    return _returned(result, outputs, create_graph), _like(inputs, grads)


@inference_mode(False)
def jvp(
    func: Callable[..., Any],
    inputs: Any,
    v: Any = None,
    create_graph: bool = False,
    strict: bool = False,
) -> tuple[Any, Any]:
    variables = _variables(inputs, create_graph)
    outputs = as_sequence(result := func(*variables))
    pushed = pushed_forward(outputs, variables, as_sequence(v), create_graph, strict)
    return _returned(result, outputs, create_graph), _like(result, pushed)


@inference_mode(False)
def jacobian(
    func: Callable[..., Any],
    inputs: Any,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
) -> Any:
    """The rows are computed in one flush, whatever `vectorize` says."""
    variables = _variables(inputs, create_graph)
    result = func(*variables)
    blocks = [jacobians_of(y, variables, create_graph, strict) for y in as_sequence(result)]
    return _like(result, [_like(inputs, block) for block in blocks])


def _gradient_of(func: Callable[..., Any], inputs: Any, strict: bool) -> Callable[..., Any]:
    return lambda *xs: _like(inputs, pulled_back([func(*xs)], xs, [None], True, strict))


def hessian(
    func: Callable[..., Any],
    inputs: Any,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
) -> Any:
    return jacobian(_gradient_of(func, inputs, strict), inputs, create_graph, strict, vectorize)


@inference_mode(False)
def hvp(
    func: Callable[..., Any],
    inputs: Any,
    v: Any = None,
    create_graph: bool = False,
    strict: bool = False,
) -> tuple[Any, Any]:
    """The function's value, and its Hessian times `v`."""
    variables = _variables(inputs, create_graph)
    value = func(*variables)
    grads = pulled_back([value], variables, [None], True, strict)
    product = pulled_back(grads, variables, as_sequence(v), create_graph, strict)
    return _returned(value, [value], create_graph), _like(inputs, product)


vhp = hvp


__getattr__ = absent(__name__)
