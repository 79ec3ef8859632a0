"""`gradcheck` and `gradgradcheck`, which compare derivatives with central differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any

from jitloom._engine.errors import GradientError
from jitloom.torch._ops.complex_ops import view_as_complex, view_as_real
from jitloom.torch._ops.creation import eye
from jitloom.torch._ops.manipulation import cat, stack
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.autograd._backward import as_sequence, grad
from jitloom.torch.autograd.functional import jacobian, vjp_of

Function = Callable[..., Any]


def _as_real(x: Tensor) -> Any:
    return view_as_real(x) if x.is_complex() else x


def _flat_result(func: Function, args: Sequence[Any], n: int, x: Tensor) -> Tensor:
    """All that can be differentiated, in real numbers, with `x` in the place of argument `n`."""
    given = view_as_complex(x) if args[n].is_complex() else x
    outputs = map(_as_real, as_sequence(func(*args[:n], given, *args[n + 1 :])))
    return cat([y.flatten() for y in outputs if y.is_floating_point()])


def _unit_vectors(x: Tensor) -> Any:
    return eye(x.numel(), dtype=x.dtype).view(x.numel(), *x.shape)


def _transforms() -> Any:
    """`torch.func`, which is built on this package and loads on first use."""
    return import_module("jitloom.torch.func")


def _column(func: Function, x: Tensor, unit: Tensor) -> Any:
    return _transforms().jvp(func, (x,), (unit,))[1]


def _by_columns(func: Function, x: Tensor) -> Any:
    return stack([_column(func, x, unit) for unit in _unit_vectors(x)], 1)


def _by_batched_columns(func: Function, x: Tensor) -> Any:
    return _transforms().vmap(partial(_column, func, x), 0, 1)(_unit_vectors(x))


def _by_batched_rows(func: Function, x: Tensor) -> Any:
    y = func(x := x.detach().requires_grad_())
    if not y.requires_grad:
        return x.new_zeros(y.shape + x.shape)
    (rows,) = grad(y, x, _unit_vectors(y), allow_unused=True, is_grads_batched=True)
    return x.new_zeros(y.shape + x.shape) if rows is None else rows


def gradcheck(
    func: Function,
    inputs: Any,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
    *,
    check_backward_ad: bool = True,
    check_forward_ad: bool = False,
    check_batched_grad: bool = False,
    check_batched_forward_grad: bool = False,
    fast_mode: bool = False,
) -> bool:
    """Whether the Jacobian for each input that requires grad matches central differences.

    `fast_mode` allows a check along random directions, which the whole Jacobian's implies.
    """
    modes: list[tuple[bool, str, Function]] = [
        (check_backward_ad, "reverse mode", jacobian),
        (check_forward_ad, "forward mode", _by_columns),
        (check_batched_grad, "batched reverse mode", _by_batched_rows),
        (check_batched_forward_grad, "batched forward mode", _by_batched_columns),
    ]
    args = as_sequence(inputs)
    checked = [n for n, x in enumerate(args) if isinstance(x, Tensor) and x.requires_grad]
    if not checked or not (check_backward_ad or check_forward_ad):
        raise ValueError("gradcheck needs an input that requires grad, and a mode to check.")
    for n in checked:
        flat, x = partial(_flat_result, func, args, n), _as_real(args[n].detach().clone())
        nudges = _unit_vectors(x) * eps
        numerical = stack([flat(x + nudge) - flat(x - nudge) for nudge in nudges], 1) / (2 * eps)
        for name, method in [mode[1:] for mode in modes if mode[0]]:
            analytical = method(flat, x).reshape(numerical.shape).to(numerical.dtype)
            if analytical.allclose(numerical, rtol, atol):
                continue
            if raise_exception:
                raise GradientError(
                    f"In {name}, input {n} has the Jacobian\n{analytical}\n"
                    f"but differences give\n{numerical}"
                )
            return False
    return True


def gradgradcheck(
    func: Function,
    inputs: Any,
    grad_outputs: Any = None,
    *,
    check_rev_over_rev: bool = True,
    check_fwd_over_rev: bool = False,
    **options: Any,
) -> bool:
    """`gradcheck`, with its `options`, of the gradients for the seeds `grad_outputs`."""
    args = as_sequence(inputs)
    places = [n for n, x in enumerate(args) if isinstance(x, Tensor) and x.requires_grad]

    def floats(given: Sequence[Any]) -> list[Tensor]:
        return [y for y in as_sequence(func(*given)) if y.is_floating_point() or y.is_complex()]

    def gradients(*given: Any) -> Any:
        own = list(given[: len(args)])
        for n in places:
            own[n] = own[n] if own[n].requires_grad else own[n].detach().requires_grad_()
        return vjp_of(floats(own), [own[n] for n in places], given[len(args) :], True)

    if grad_outputs is None:
        grad_outputs = [y.detach().clone().normal_().requires_grad_() for y in floats(args)]
    modes = {"check_backward_ad": check_rev_over_rev, "check_forward_ad": check_fwd_over_rev}
    return gradcheck(gradients, (*args, *as_sequence(grad_outputs)), **modes, **options)
