"""Checking gradients against finite differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from jitloom._engine.errors import GradientError
from jitloom.torch._ops.complex_ops import view_as_complex, view_as_real
from jitloom.torch._ops.manipulation import cat, stack
from jitloom.torch._tensor import Tensor
from jitloom.torch.autograd._backward import as_sequence
from jitloom.torch.autograd._products import unit_seeds
from jitloom.torch.autograd.functional import jacobian


def _as_real(x: Tensor) -> Any:
    return view_as_real(x) if x.is_complex() else x


def _flat_result(func: Callable[..., Any], args: Sequence[Any], n: int, x: Tensor) -> Tensor:
    """All that can be differentiated, in real numbers, with `x` in the place of argument `n`."""
    given = view_as_complex(x) if args[n].is_complex() else x
    outputs = map(_as_real, as_sequence(func(*args[:n], given, *args[n + 1 :])))
    return cat([y.flatten() for y in outputs if y.is_floating_point()])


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
        flat, x = partial(_flat_result, func, args, n), _as_real(args[n].detach().clone())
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
