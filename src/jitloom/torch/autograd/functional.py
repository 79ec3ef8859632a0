"""Derivatives of a function at a point, and `gradcheck`, which compares them with differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from jitloom._engine.errors import GradientError
from jitloom.torch._compat.absent import absent
from jitloom.torch._ops.complex_ops import view_as_complex, view_as_real
from jitloom.torch._ops.creation import eye, full_like
from jitloom.torch._ops.manipulation import cat, stack
from jitloom.torch._tensor.batching import per_slice
from jitloom.torch._tensor.grad_mode import inference_mode
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.autograd._backward import as_sequence, grad

__all__ = ["hessian", "hvp", "jacobian", "jvp", "vhp", "vjp"]

Function = Callable[..., Any]
Pair = tuple[Any, Any]
Tensors = Sequence[Tensor]


@per_slice
def vjp_of(
    outputs: Tensors, inputs: Tensors, seeds: Any, create_graph: bool, strict: bool = False
) -> tuple[Any, ...]:
    pairs = [pair for pair in zip(outputs, seeds, strict=True) if pair[0].requires_grad or strict]
    if not pairs:
        return tuple(full_like(x, 0) for x in inputs)
    chosen, given = zip(*pairs, strict=True)
    return grad(chosen, inputs, given, True, create_graph, materialize_grads=not strict)


@per_slice
@inference_mode(False)
def jvp_of(
    outputs: Tensors, inputs: Tensors, tangents: Any, create_graph: bool, strict: bool = False
) -> tuple[Any, ...]:
    """A VJP is linear in its seed, so its own VJP is the JVP."""
    seeds = [full_like(y, 0, requires_grad=True) for y in outputs]
    grads = vjp_of(outputs, inputs, seeds, True, strict)
    return vjp_of(grads, seeds, tangents, create_graph, strict)


def unit_seeds(y: Tensor) -> Any:
    """A seed for each element of `y`."""
    return eye(y.numel(), dtype=y.dtype).view(y.numel(), *y.shape)


@per_slice
def jacobians_of(
    y: Tensor, inputs: Sequence[Tensor], create_graph: bool, strict: bool = False
) -> list[Tensor]:
    """One for each input, by a backward pass for each element of `y`."""
    if not y.numel():
        return [x.new_zeros(y.shape + x.shape) for x in inputs]
    rows = [vjp_of([y], inputs, [unit], create_graph, strict) for unit in unit_seeds(y)]
    columns = zip(inputs, zip(*rows, strict=True), strict=True)
    return [stack(each).view(y.shape + x.shape) for x, each in columns]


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
) -> Any:
    """The rows are computed in one flush, whatever `vectorize` says."""
    variables = _variables(inputs, create_graph)
    result = func(*variables)
    blocks = [jacobians_of(y, variables, create_graph, strict) for y in as_sequence(result)]
    return _like(result, [_like(inputs, block) for block in blocks])


def hessian(
    func: Function,
    inputs: Any,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
) -> Any:
    def gradient(*xs: Tensor) -> Any:
        return _like(inputs, vjp_of([func(*xs)], xs, [None], True, strict))

    return jacobian(gradient, inputs, create_graph, strict, vectorize)


def _as_real(x: Tensor) -> Any:
    return view_as_real(x) if x.is_complex() else x


def _flat_result(func: Function, args: Sequence[Any], n: int, x: Tensor) -> Tensor:
    """All that can be differentiated, in real numbers, with `x` in the place of argument `n`."""
    given = view_as_complex(x) if args[n].is_complex() else x
    outputs = map(_as_real, as_sequence(func(*args[:n], given, *args[n + 1 :])))
    return cat([y.flatten() for y in outputs if y.is_floating_point()])


def gradcheck(
    func: Function,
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


__getattr__ = absent(__name__)
