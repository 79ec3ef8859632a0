"""Products of a function's Jacobian with a vector."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jitloom._engine.errors import GradientError, ShapeError
from jitloom._engine.tensor.backward import gradients
from jitloom._engine.tensor.function import tensor_for
from jitloom._jittor.creation import ones_like, zeros_like
from jitloom._jittor.flags import enable_grad
from jitloom._jittor.var import Var

__all__ = ["jvp", "vjp"]


def vjp(
    func: Callable[..., Any],
    inputs: Var | Sequence[Var],
    v: Var | Sequence[Var] | None = None,
    create_graph: bool = False,
    strict: bool = False,
) -> tuple[Any, Any]:
    """`func(*inputs)`, and `v` times its Jacobian, which is shaped like `inputs`.

    With `create_graph` both can be differentiated. `strict` refuses an input that has no effect.
    """
    with enable_grad():
        own = _own_inputs("vjp", inputs, create_graph)
        result = func(*own)
        outputs = _listed("vjp", result)
        products = _pullback(outputs, _vectors("vjp", v, outputs), own, "an input", strict)
    return _shaped(outputs, result, create_graph), _shaped(products, inputs, create_graph)


def jvp(
    func: Callable[..., Any],
    inputs: Var | Sequence[Var],
    v: Var | Sequence[Var] | None = None,
    create_graph: bool = False,
    strict: bool = False,
) -> tuple[Any, Any]:
    """`func(*inputs)`, and its Jacobian times `v`, which is shaped like the result.

    With `create_graph` both can be differentiated. `strict` refuses an input that has no effect,
    and a result that no input affects.
    """
    with enable_grad():
        own = _own_inputs("jvp", inputs, create_graph)
        tangents, result = _vectors("jvp", v, own), func(*own)
        outputs = _listed("jvp", result)
        # The VJP is linear in its vector, so its gradient with respect to that is the JVP.
        probes = [zeros_like(output).start_grad() for output in outputs]
        pulled = _pullback(outputs, probes, own, "an input", strict)
        products = _pullback(pulled, tangents, probes, "a result", strict)
    return _shaped(outputs, result, create_graph), _shaped(products, result, create_graph)


def _listed(who: str, given: Any) -> list[Var]:
    listed = list(given) if isinstance(given, list | tuple) else [given]
    if not listed or not all(isinstance(x, Var) and x.dtype.is_float() for x in listed):
        raise TypeError(f"{who} takes functions from float Vars to float Vars, but got {given!r}.")
    return listed


def _own_inputs(who: str, inputs: Any, create_graph: bool) -> list[Var]:
    """Separate, so that a Var that is given twice counts as two inputs."""
    return [
        x.clone() if create_graph and x.requires_grad else x.detach() for x in _listed(who, inputs)
    ]


def _vectors(who: str, v: Any, like: list[Var]) -> list[Var]:
    shapes = [x.shape for x in like]
    if v is None and [x.numel() for x in like] == [1]:
        return [ones_like(like[0])]
    vectors = [] if v is None else _listed(who, v)
    if [x.shape for x in vectors] != shapes:
        raise ShapeError(f"{who} needs a v of shapes {shapes}, not {[x.shape for x in vectors]}.")
    return vectors


def _pullback(
    outputs: list[Var], vectors: list[Var], inputs: list[Var], role: str, strict: bool
) -> list[Var]:
    first, *others = [(y * vector).sum() for y, vector in zip(outputs, vectors, strict=True)]
    found = gradients(sum(others, first), inputs, differentiable=True, retain=True)
    if strict and None in found:
        raise GradientError(
            f"The Jacobian is zero for {role}, number {found.index(None)}.",
            hint="Pass strict=False to get zeros.",
        )
    return [
        tensor_for(Var, grad) if grad else zeros_like(x)
        for grad, x in zip(found, inputs, strict=True)
    ]


def _shaped(results: list[Var], like: Any, create_graph: bool) -> Any:
    results = results if create_graph else [x.detach() for x in results]
    return results[0] if isinstance(like, Var) else tuple(results)
