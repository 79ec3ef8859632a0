"""Products with the Jacobian of a recorded graph, and the Jacobian itself."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jitloom.torch._grad_modes import inference_mode
from jitloom.torch._ops.creation import eye, full_like
from jitloom.torch._ops.manipulation import stack
from jitloom.torch._tensor import Tensor
from jitloom.torch.autograd._backward import grad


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


@inference_mode(False)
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


def jacobians_of(
    y: Tensor, inputs: Sequence[Tensor], create_graph: bool, strict: bool = False
) -> list[Tensor]:
    """One for each input, by a backward pass for each element of `y`."""
    if not y.numel():
        return [x.new_zeros(y.shape + x.shape) for x in inputs]
    rows = [pulled_back([y], inputs, [unit], create_graph, strict) for unit in unit_seeds(y)]
    columns = zip(inputs, zip(*rows, strict=True), strict=True)
    return [stack(each).view(y.shape + x.shape) for x, each in columns]
