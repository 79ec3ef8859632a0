"""Derivatives of a function at a point."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from jitloom._engine.errors import GradientError
from jitloom._engine.layers.transforms import (
    along_basis,
    rows_per_pass,
    summarize_tape,
    tangents_from,
    tangents_of,
    unreached,
)
from jitloom._engine.ops.checks import check_choice
from jitloom.torch._compat.absent import absent
from jitloom.torch._ops.creation import full_like
from jitloom.torch._tensor.grad_mode import inference_mode
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.autograd._backward import as_sequence, grad
from jitloom.torch.autograd.forward_ad import checked_tangent

__all__ = ["hessian", "hvp", "jacobian", "jvp", "vhp", "vjp"]

Function = Callable[..., Any]
Pair = tuple[Any, Any]
Tensors = Sequence[Tensor]


def vjp_of(
    outputs: Tensors, inputs: Tensors, seeds: Any, create_graph: bool, strict: bool = False
) -> tuple[Any, ...]:
    pairs = [pair for pair in zip(outputs, seeds, strict=True) if pair[0].requires_grad or strict]
    if not pairs:
        return tuple(full_like(x, 0) for x in inputs)
    chosen, given = zip(*pairs, strict=True)
    return grad(chosen, inputs, given, True, create_graph, materialize_grads=not strict)


@inference_mode(False)
def jvp_of(
    outputs: Tensors, inputs: Tensors, tangents: Any, create_graph: bool, strict: bool = False
) -> tuple[Any, ...]:
    if len(tangents) != len(inputs):
        raise GradientError(f"jvp got {len(tangents)} vectors for {len(inputs)} inputs.")
    vectors = [
        full_like(x, 1) if v is None and x.numel() == 1 else checked_tangent(x, v)
        for x, v in zip(inputs, tangents, strict=True)
    ]
    found = tangents_of(
        Tensor, tangents_from(inputs, vectors), outputs, differentiable=create_graph
    )
    if strict and (unreached(inputs, outputs) or any(each is None for each in found)):
        raise GradientError(
            "An input has no effect, or an output depends on no input.",
            hint="Pass strict=False to get zeros.",
        )
    return tuple(full_like(y, 0) if v is None else v for y, v in zip(outputs, found, strict=True))


def jacobians_of(
    y: Tensor, inputs: Tensors, create_graph: bool, strict: bool, chunk_size: int | None
) -> list[Tensor]:
    """One for each input, by a backward pass that is batched over the elements of `y`."""
    if not y.requires_grad and not strict:
        return [x.new_zeros(y.shape + x.shape) for x in inputs]

    def row(seeds: list[Tensor]) -> Any:
        return vjp_of([y], inputs, seeds, create_graph, strict)

    rows = rows_per_pass(summarize_tape([y], inputs), chunk_size)
    return [block for (block,) in along_basis(Tensor, row, [y], is_forward=False, chunk_size=rows)]


def _variables(inputs: Any, create_graph: bool) -> list[Tensor]:
    return [
        x.clone() if create_graph and x.requires_grad else x.detach().requires_grad_()
        for x in as_sequence(inputs)
    ]


def _like(model: Any, items: Sequence[Any]) -> Any:
    return items[0] if isinstance(model, Tensor) else tuple(items)


@inference_mode(False)
def _product(
    mode: Function, func: Function, inputs: Any, v: Any, create_graph: bool, strict: bool
) -> Pair:
    variables = _variables(inputs, create_graph)
    outputs = as_sequence(result := func(*variables))
    product = mode(outputs, variables, as_sequence(v), create_graph, strict)
    value = _like(result, [y if create_graph else y.detach() for y in outputs])
    return value, _like(result if mode is jvp_of else inputs, product)


def vjp(
    func: Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False
) -> Pair:
    return _product(vjp_of, func, inputs, v, create_graph, strict)


def jvp(
    func: Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False
) -> Pair:
    return _product(jvp_of, func, inputs, v, create_graph, strict)


def hvp(
    func: Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False
) -> Pair:
    """The function's value, and its Hessian times `v`."""

    def of_gradient(outputs: Any, variables: Any, *others: Any) -> Any:
        return vjp_of(vjp_of(outputs, variables, [None], True, strict), variables, *others)

    return _product(of_gradient, func, inputs, v, create_graph, strict)


vhp = hvp


@inference_mode(False)
def jacobian(
    func: Function,
    inputs: Any,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    strategy: str = "reverse-mode",
) -> Any:
    """The rows, or in forward mode the columns, are batched whatever `vectorize` says."""
    check_choice("jacobian", "strategy", strategy, ("reverse-mode", "forward-mode"))
    variables = _variables(inputs, create_graph)
    outputs = as_sequence(result := func(*variables))
    if strategy == "reverse-mode":
        blocks = [jacobians_of(y, variables, create_graph, strict, None) for y in outputs]
    else:
        column = partial(jvp_of, outputs, variables, create_graph=create_graph, strict=strict)
        columns = rows_per_pass(summarize_tape(outputs, variables), None)
        blocks = along_basis(Tensor, column, variables, is_forward=True, chunk_size=columns)
    return _like(result, [_like(inputs, block) for block in blocks])


def hessian(
    func: Function,
    inputs: Any,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    outer_jacobian_strategy: str = "reverse-mode",
) -> Any:
    def gradient(*xs: Tensor) -> Any:
        return _like(inputs, vjp_of([func(*xs)], xs, [None], True, strict))

    return jacobian(gradient, inputs, create_graph, strict, vectorize, outer_jacobian_strategy)


__getattr__ = absent(__name__)
