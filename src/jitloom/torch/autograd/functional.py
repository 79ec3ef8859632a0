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

__all__ = ["hessian", "hvp", "jacobian", "jvp", "vhp", "vjp"]


def _variables(inputs: Any, create_graph: bool) -> list[Tensor]:
    return [
        x.clone() if create_graph and x.requires_grad else x.detach().requires_grad_()
        for x in as_sequence(inputs)
    ]


def pulled_back(
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    seeds: Any,
    create_graph: bool,
    strict: bool = False,
) -> tuple[Any, ...]:
    pairs = [pair for pair in zip(outputs, seeds, strict=True) if pair[0].requires_grad or strict]
    if not pairs:
        return tuple(full_like(x, 0) for x in inputs)
    chosen, given = zip(*pairs, strict=True)
    return grad(chosen, inputs, given, True, create_graph, materialize_grads=not strict)


@enable_grad()
def pushed_forward(
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    tangents: Any,
    create_graph: bool,
    strict: bool = False,
) -> tuple[Any, ...]:
    """A pull-back is linear in its seed, so its own pull-back is the push-forward."""
    seeds = [full_like(y, 0, requires_grad=True) for y in outputs]
    grads = pulled_back(outputs, inputs, seeds, True, strict)
    return pulled_back(grads, seeds, tangents, create_graph, strict)


def unit_seeds(y: Tensor) -> Any:
    """A seed for each element of `y`."""
    return eye(y.numel(), dtype=y.dtype).view(y.numel(), *y.shape)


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
    grads = pulled_back(outputs, variables, as_sequence(v), create_graph, strict)
    return _returned(result, outputs, create_graph), _like(inputs, grads)


@enable_grad()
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


@enable_grad()
def jacobian(
    func: Callable[..., Any], inputs: Any, create_graph: bool = False, strict: bool = False,
    vectorize: bool = False,
) -> Any:  # fmt: skip
    """The rows are computed in one flush, whatever `vectorize` says."""
    variables = _variables(inputs, create_graph)
    blocks = []
    for y in as_sequence(result := func(*variables)):
        rows = [pulled_back([y], variables, [unit], create_graph, strict) for unit in unit_seeds(y)]
        columns = zip(variables, zip(*rows, strict=True), strict=True)
        blocks.append(_like(inputs, [stack(each).view(y.shape + x.shape) for x, each in columns]))
    return _like(result, blocks)


def _gradient_of(func: Callable[..., Any], inputs: Any, strict: bool) -> Callable[..., Any]:
    return lambda *xs: _like(inputs, pulled_back([func(*xs)], xs, [None], True, strict))


def hessian(
    func: Callable[..., Any], inputs: Any, create_graph: bool = False, strict: bool = False,
    vectorize: bool = False,
) -> Any:  # fmt: skip
    return jacobian(_gradient_of(func, inputs, strict), inputs, create_graph, strict, vectorize)


def hvp(
    func: Callable[..., Any], inputs: Any, v: Any = None, create_graph: bool = False,
    strict: bool = False,
) -> tuple[Any, Any]:  # fmt: skip
    """The function's value, and its Hessian times `v`."""
    _, product = vjp(_gradient_of(func, inputs, strict), inputs, v, create_graph, strict)
    value = func(*as_sequence(inputs))
    return value if create_graph else value.detach(), product


vhp = hvp


__getattr__ = absent(__name__)
