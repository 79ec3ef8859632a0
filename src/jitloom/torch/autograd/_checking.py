"""Checking gradients against finite differences."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jitloom._engine.errors import GradientError
from jitloom.torch._joining import cat, stack
from jitloom.torch._tensor import Tensor
from jitloom.torch.autograd._backward import as_sequence
from jitloom.torch.autograd.functional import jacobian, unit_seeds


def gradcheck(
    func: Callable[..., Any],
    inputs: Any,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
) -> bool:
    """Whether the Jacobian for each input that requires grad matches central differences."""
    args = as_sequence(inputs)
    checked = [n for n, x in enumerate(args) if isinstance(x, Tensor) and x.requires_grad]
    if not checked:
        raise ValueError("gradcheck needs an input that requires grad.")
    for n in checked:

        def flat(x: Tensor, n: int = n) -> Tensor:
            outputs = as_sequence(func(*args[:n], x, *args[n + 1 :]))
            return cat([y.flatten() for y in outputs if y.is_floating_point()])

        x = args[n].detach()
        nudges = unit_seeds(x) * eps
        numerical = stack([flat(x + nudge) - flat(x - nudge) for nudge in nudges], 1) / (2 * eps)
        analytical = jacobian(flat, x).reshape(numerical.shape).to(numerical.dtype)
        if not analytical.allclose(numerical, rtol, atol):
            if raise_exception:
                raise GradientError(
                    f"Input {n} has the Jacobian\n{analytical}\nbut differences give\n{numerical}"
                )
            return False
    return True
