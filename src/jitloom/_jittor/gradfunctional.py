"""Products of a function's Jacobian with a vector."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jitloom._engine.errors import GradientError, ShapeError
from jitloom._engine.layers.transforms import tangents_from, tangents_of, unreached
from jitloom._engine.tensor.backward import propagate
from jitloom._engine.tensor.function import tensor_for
from jitloom._jittor.complex_number import ComplexNumber, view_as_complex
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
        result = func(*_like(inputs, [x.clone() for x in own]))
        outputs = _listed("vjp", result)
        vectors = _vectors("vjp", v, outputs)
        products = _pullback(outputs, own, vectors, is_taped=create_graph, strict=strict)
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
        tangents, result = _vectors("jvp", v, own), func(*_like(inputs, [x.clone() for x in own]))
        outputs = _listed("jvp", result)
        products = _pushforward(outputs, own, tangents, is_taped=create_graph, strict=strict)
    return _shaped(outputs, result, create_graph), _shaped(products, result, create_graph)


def _members(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def _like(given: Any, values: list[Var]) -> list[Any]:
    """Each of `values` as a `ComplexNumber` where `given` has one."""
    pairs = zip(_members(given), values, strict=True)
    return [view_as_complex(x) if isinstance(each, ComplexNumber) else x for each, x in pairs]


def _listed(who: str, given: Any) -> list[Var]:
    """A complex array counts as the Var of its two parts."""
    listed = [x.value if isinstance(x, ComplexNumber) else x for x in _members(given)]
    if not listed or not all(isinstance(x, Var) and x.dtype.is_float() for x in listed):
        raise TypeError(f"{who} takes functions from float Vars to float Vars, but got {given!r}.")
    return listed


def _own_inputs(who: str, inputs: Any, create_graph: bool) -> list[Var]:
    """Separate, so that a Var that is given twice counts as two inputs."""
    return [
        x.clone() if create_graph and x.requires_grad else x.detach().start_grad()
        for x in _listed(who, inputs)
    ]


def _vectors(who: str, v: Any, like: list[Var]) -> list[Var]:
    shapes = [x.shape for x in like]
    if v is None and [x.numel() for x in like] == [1]:
        return [ones_like(like[0])]
    vectors = [] if v is None else _listed(who, v)
    if [x.shape for x in vectors] != shapes:
        raise ShapeError(f"{who} needs a v of shapes {shapes}, not {[x.shape for x in vectors]}.")
    return [vector.cast(x.dtype) for vector, x in zip(vectors, like, strict=True)]


def _refuse_zeros(role: str, numbers: list[int]) -> None:
    if numbers:
        raise GradientError(
            f"The Jacobian is zero for {role}, number {numbers[0]}.",
            hint="Pass strict=False to get zeros.",
        )


def _pullback(
    outputs: list[Var],
    inputs: list[Var],
    vectors: list[Var],
    *,
    is_taped: bool,
    strict: bool = False,
) -> list[Var]:
    seeds = [(y._grad_fn, v._tracked()) for y, v in zip(outputs, vectors, strict=True)]
    nodes = [x._grad_fn for x in inputs]
    seeds = [seed for seed in seeds if not seed[0].stopped]
    found, _ = propagate(seeds, nodes, differentiable=is_taped)
    if strict:
        _refuse_zeros("an input", [n for n, node in enumerate(nodes) if node not in found])
    return [
        tensor_for(Var, found[node]) if node in found else zeros_like(x)
        for node, x in zip(nodes, inputs, strict=True)
    ]


def _pushforward(
    outputs: list[Var],
    inputs: list[Var],
    vectors: list[Var],
    *,
    is_taped: bool,
    strict: bool = False,
) -> list[Var]:
    found = tangents_of(Var, tangents_from(inputs, vectors), outputs, differentiable=is_taped)
    if strict:
        _refuse_zeros("an input", unreached(inputs, outputs))
        _refuse_zeros("a result", [n for n, each in enumerate(found) if each is None])
    return [zeros_like(y) if v is None else v for y, v in zip(outputs, found, strict=True)]


def _shaped(results: list[Var], like: Any, create_graph: bool) -> Any:
    shaped = _like(like, results if create_graph else [x.detach() for x in results])
    return tuple(shaped) if isinstance(like, list | tuple) else shaped[0]
