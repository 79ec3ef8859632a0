"""Transforms of functions: `vmap`, `jvp`, `vjp`, `jacobian` and `hessian`. They compose."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jitloom._engine.errors import ShapeError
from jitloom._engine.layers.transforms import (
    along_basis,
    check_options,
    rows_per_pass,
    summarize_tape,
    vmap_leaves,
)
from jitloom._engine.layers.trees import tree_leaves, tree_map
from jitloom._engine.purity import impure
from jitloom._engine.tensor.context import CONTEXT
from jitloom._jittor import gradfunctional
from jitloom._jittor.flags import enable_grad
from jitloom._jittor.gradfunctional import _listed, _own_inputs, _pullback, _pushforward
from jitloom._jittor.var import Var

Function = Callable[..., Any]
Vars = Var | Sequence[Var]


def _dims_for(name: str, dims: Any, tree: Any) -> list[Any]:
    """One for each leaf of `tree`, of which `dims` may be any outer part."""
    if isinstance(dims, Mapping) and isinstance(tree, Mapping) and set(dims) == set(tree):
        return [dim for key in tree for dim in _dims_for(name, dims[key], tree[key])]
    if isinstance(dims, list | tuple) and isinstance(tree, list | tuple) and len(dims) == len(tree):
        return [dim for pair in zip(dims, tree, strict=True) for dim in _dims_for(name, *pair)]
    if isinstance(dims, Mapping | list | tuple):
        raise ValueError(f"vmap got {dims!r} in {name}, which is nested otherwise than the values.")
    return [dims for _ in tree_leaves(tree)]


def _refilled(tree: Any, leaves: Sequence[Any]) -> Any:
    remaining = iter(leaves)
    return tree_map(lambda _: next(remaining), tree)


@impure
def vmap(
    func: Function,
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: str = "error",
    *,
    chunk_size: int | None = None,
) -> Function:
    """A function that gives the stacked results of `func` for each slice of its arguments.

    `in_dims` has the axis to map for each argument, or None for one that all slices share, and
    `out_dims` says where that axis goes in each result. Both may be nested as the values are.
    A random op needs `randomness` "different" or "same". `func` runs once, or once for each
    `chunk_size` slices.
    """
    check_options(randomness, chunk_size)

    def mapped(*args: Any, **keywords: Any) -> Any:
        results = []

        def of_leaves(slices: list[Any]) -> tuple[list[Any], list[Any]]:
            results.append(func(*_refilled(args, slices), **keywords))
            return list(tree_leaves(results[-1])), _dims_for("out_dims", out_dims, results[-1])

        leaves, axes = list(tree_leaves(args)), _dims_for("in_dims", in_dims, args)
        outputs = vmap_leaves(Var, of_leaves, leaves, axes, randomness, chunk_size, Var.assign)
        return _refilled(results[0], outputs)

    return functools.wraps(func, updated=())(mapped)


@impure
def jvp(func: Function, inputs: Vars, v: Vars | None = None) -> tuple[Any, Any]:
    """`func(*inputs)`, and its derivative along `v`, by forward mode."""
    return gradfunctional.jvp(func, inputs, v, CONTEXT.grad_enabled)


@impure
def vjp(func: Function, inputs: Vars, v: Vars | None = None) -> tuple[Any, Any]:
    """`func(*inputs)`, and `v` times its Jacobian, by reverse mode."""
    return gradfunctional.vjp(func, inputs, v, CONTEXT.grad_enabled)


def _like(model: Any, items: Sequence[Any]) -> Any:
    return items[0] if isinstance(model, Var) else tuple(items)


@impure
def jacobian(func: Function, inputs: Vars | None = None, *, chunk_size: int | None = None) -> Any:
    """The Jacobian of `func(*inputs)`, of shape `result.shape + input.shape`.

    Several results give a tuple, and several inputs a tuple within that. Without `inputs`, it
    returns the function that gives the Jacobian for its first argument. It is computed in forward
    mode if there are fewer inputs than results, at most `chunk_size` rows or columns at a time.
    """
    check_options("same", chunk_size)
    if inputs is None:
        return _at_first_argument(jacobian, func, chunk_size)
    is_taped = CONTEXT.grad_enabled
    with enable_grad():
        own = _own_inputs("jacobian", inputs, is_taped)
        outputs = _listed("jacobian", result := func(*[x.clone() for x in own]))
        tape = summarize_tape(outputs, own)
        rows = rows_per_pass(tape, chunk_size)
        has_few_inputs = sum(x.numel() for x in own) <= sum(y.numel() for y in outputs)
        if has_few_inputs and not (tape.has_hooks or tape.has_python):
            column = functools.partial(_pushforward, outputs, own, is_taped=is_taped)
            blocks = along_basis(Var, column, own, is_forward=True, chunk_size=rows)
        else:
            blocks = []
            for y in outputs:
                row = functools.partial(_pullback, [y], own, is_taped=is_taped)
                found = along_basis(Var, row, [y], is_forward=False, chunk_size=rows)
                blocks.append([block for (block,) in found])
    blocks = blocks if is_taped else [[x.detach() for x in row] for row in blocks]
    return _like(result, [_like(inputs, row) for row in blocks])


@impure
def hessian(func: Function, inputs: Vars | None = None, *, chunk_size: int | None = None) -> Any:
    """The `jacobian` of the gradient of `func(*inputs)`, which must be one number."""
    check_options("same", chunk_size)
    if inputs is None:
        return _at_first_argument(hessian, func, chunk_size)

    def scalar(*xs: Var) -> Var:
        y = func(*xs)
        if not isinstance(y, Var) or y.numel() != 1:
            given = f"shape {y.shape}" if isinstance(y, Var) else f"a {type(y).__name__}"
            raise ShapeError(f"hessian needs a function that gives one number, but got {given}.")
        return y

    return jacobian(lambda *xs: _like(inputs, vjp(scalar, xs)[1]), inputs, chunk_size=chunk_size)


def _at_first_argument(transform: Function, func: Function, chunk_size: int | None) -> Function:
    def transformed(x: Var, /, *args: Any, **keywords: Any) -> Any:
        if not isinstance(x, Var):
            raise TypeError(f"{transform.__name__} is for a Var, but got a {type(x).__name__}.")
        return transform(lambda own: func(own, *args, **keywords), x, chunk_size=chunk_size)

    return functools.wraps(func, updated=())(transformed)
