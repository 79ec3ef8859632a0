"""Transforms of functions, which compose. They take and give pytrees of tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from jitloom import torch
from jitloom._engine.runtime.value import next_serial
from jitloom._engine.tensor.tape import ancestry
from jitloom.torch._compat.absent import publish_module
from jitloom.torch._ops.dispatch import pop_mode, push_mode
from jitloom.torch._tensor.batching import Batching, per_slice
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.autograd.functional import jacobians_of, jvp_of, vjp_of
from jitloom.torch.utils._pytree import (
    tree_flatten,
    tree_leaves,
    tree_map,
    tree_map_only,
    tree_unflatten,
)

Function = Callable[..., Any]
ArgNums = int | tuple[int, ...]


@per_slice
def _reaches_back(x: Tensor, start: int) -> bool:
    """Whether its `grad_fn` leads to a node from before the serial `start`."""
    own = ancestry([part._grad_node() for part in x._parts or (x,)], start)
    reached = [*own, *[parent for each in own for parent in each.parents]]
    return any(not each.stopped and each.serial < start for each in reached)


class _Linearization:
    """A function's result at some arguments, and the tape that leads from them to it."""

    def __init__(self, func: Function, primals: Sequence[Any], has_aux: bool) -> None:
        given, self.input_spec = tree_flatten(tuple(primals))
        self.is_recorded, self._start = torch.is_grad_enabled(), next_serial()
        with torch.inference_mode(False), torch.enable_grad():
            self.inputs = [
                x.clone() if x.requires_grad else x.detach().requires_grad_() for x in given
            ]
            result = func(*tree_unflatten(self.inputs, self.input_spec))
        self.aux: tuple[Any, ...] = (self.detach_local(result[1]),) if has_aux else ()
        self.outputs, self.output_spec = tree_flatten(result[0] if has_aux else result)

    def result(self) -> Any:
        return self.detach_local(tree_unflatten(self.outputs, self.output_spec))

    def detach_local(self, tree: Any) -> Any:
        """Detach the tensors whose `grad_fn` leads to no node from before the transform."""

        def release(x: Tensor) -> Any:
            return x if self.is_recorded and _reaches_back(x, self._start) else x.detach()

        return tree_map_only(Tensor, release, tree)

    def pull(self, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        return vjp_of(self.outputs, self.inputs, cotangents, self.is_recorded)


def _linearize(
    func: Function, args: Any, keywords: Any, argnums: ArgNums, has_aux: bool
) -> _Linearization:
    places = [argnums] if isinstance(argnums, int) else argnums

    def of_chosen(*chosen: Any) -> Any:
        everything = list(args)
        for place, each in zip(places, chosen, strict=True):
            everything[place] = each
        return func(*everything, **keywords)

    return _Linearization(of_chosen, [args[place] for place in places], has_aux)


def _as_arguments(point: _Linearization, tensors: Sequence[Tensor], argnums: ArgNums) -> Any:
    trees = point.detach_local(tree_unflatten(tensors, point.input_spec))
    return trees[0] if isinstance(argnums, int) else trees


def vjp(func: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """The result, and a function from its cotangents to those of `primals`."""
    point = _Linearization(func, primals, has_aux)

    def pull(cotangents: Any) -> Any:
        seeds = point.output_spec.flatten_up_to(cotangents)
        grads = tree_unflatten(point.pull(seeds), point.input_spec)
        return grads if any(seed.requires_grad for seed in seeds) else point.detach_local(grads)

    return point.result(), pull, *point.aux


def jvp(func: Function, primals: Any, tangents: Any, *, has_aux: bool = False) -> tuple[Any, ...]:
    """The result, and its derivative along `tangents`."""
    point = _Linearization(func, primals, has_aux)
    directions = point.input_spec.flatten_up_to(tuple(tangents))
    pushed = jvp_of(point.outputs, point.inputs, directions, point.is_recorded)
    return point.result(), point.detach_local(tree_unflatten(pushed, point.output_spec)), *point.aux


def grad_and_value(func: Function, argnums: ArgNums = 0, has_aux: bool = False) -> Function:
    @functools.wraps(func)
    def transformed(*args: Any, **keywords: Any) -> Any:
        point = _linearize(func, args, keywords, argnums, has_aux)
        value = point.result()
        if not isinstance(value, Tensor) or value.ndim:
            raise RuntimeError("grad needs a function that gives a 0-d tensor. Use jacrev or vjp.")
        grads = _as_arguments(point, point.pull([None]), argnums)
        return grads, (value, *point.aux) if has_aux else value

    return transformed


def grad(func: Function, argnums: ArgNums = 0, has_aux: bool = False) -> Function:
    @functools.wraps(func)
    def transformed(*args: Any, **keywords: Any) -> Any:
        grads, value = grad_and_value(func, argnums, has_aux)(*args, **keywords)
        return (grads, value[1]) if has_aux else grads

    return transformed


def jacrev(func: Function, argnums: ArgNums = 0, *, has_aux: bool = False) -> Function:
    """The Jacobian, by a backward pass for each element of the result."""

    @functools.wraps(func)
    def transformed(*args: Any, **keywords: Any) -> Any:
        point, blocks = _linearize(func, args, keywords, argnums, has_aux), []
        for y in point.outputs:
            stacked = jacobians_of(y, point.inputs, point.is_recorded)
            blocks.append(_as_arguments(point, stacked, argnums))
        jacobian = tree_unflatten(blocks, point.output_spec)
        return (jacobian, *point.aux) if has_aux else jacobian

    return transformed


jacfwd = jacrev


def hessian(func: Function, argnums: ArgNums = 0) -> Function:
    return jacrev(jacrev(func, argnums), argnums)


def _dims_for(dims: Any, tree: Any) -> list[int | None]:
    """One for each leaf of `tree`, of which `dims` may be any outer part."""
    given, spec = tree_flatten(dims)
    pairs = zip(given, spec.flatten_up_to(tree), strict=True)
    return [dim for dim, part in pairs for _ in tree_leaves(part)]


def vmap(
    func: Function,
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: str = "error",
    *,
    chunk_size: int | None = None,
) -> Function:
    """Calls `func` once, and each op in it for each slice, which meets any `chunk_size`."""
    if randomness not in ("error", "different", "same"):
        raise RuntimeError(f"randomness is 'error', 'different' or 'same', not {randomness!r}.")

    @functools.wraps(func)
    def transformed(*args: Any, **keywords: Any) -> Any:
        leaves, spec = tree_flatten(args)
        mapped = list(zip(leaves, _dims_for(in_dims, args), strict=True))
        counts = {x.shape[dim] for x, dim in mapped if dim is not None}
        if len(counts) != 1 or 0 in counts:
            raise ValueError(f"vmap needs one extent above 0 to map over, but got {list(counts)}.")
        mode = Batching(counts.pop(), randomness, [x for x, dim in mapped if dim is not None])
        given = [x if dim is None else mode.batched("vmap", x.unbind(dim)) for x, dim in mapped]
        push_mode(mode)
        try:
            result = func(*tree_unflatten(given, spec), **keywords)
        finally:
            pop_mode()
        dims = iter(_dims_for(out_dims, result))
        return tree_map(lambda y: _stacked(mode, y, next(dims)), result)

    return transformed


def _stacked(mode: Batching, y: Any, dim: int | None) -> Any:
    slices = mode.slices_of(y)
    if dim is not None:
        return torch.stack(slices or [y] * mode.count, dim)
    if slices:
        raise ValueError("vmap got None in out_dims for a result that differs between the slices.")
    return y


@contextmanager
def _swapped_in(module: Any, tensors: Mapping[str, Tensor]) -> Iterator[None]:
    replaced = []
    try:
        for key, tensor in tensors.items():
            path, _, name = key.rpartition(".")
            owner = module.get_submodule(path)
            table = owner._parameters if name in owner._parameters else owner._buffers
            replaced.append((table, name, table[name]))
            table[name] = tensor
        yield
    finally:
        for table, name, own in reversed(replaced):
            table[name] = own


def functional_call(
    module: Any,
    parameter_and_buffer_dicts: Any,
    args: Any = None,
    kwargs: Any = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """Call `module` with these tensors in the place of its own."""
    tables = parameter_and_buffer_dicts
    given = dict(tables) if isinstance(tables, Mapping) else {k: t[k] for t in tables for k in t}
    own = dict(module.named_parameters(remove_duplicate=False))
    own |= module.named_buffers(remove_duplicate=False)
    chosen = {key: given[key] for key in own if key in given}
    if tie_weights:
        for_own = {id(own[key]): tensor for key, tensor in chosen.items()}
        chosen = {key: for_own[id(x)] for key, x in own.items() if id(x) in for_own} | chosen
    if strict and (odd := (given.keys() - own.keys()) | (own.keys() - chosen.keys())):
        raise RuntimeError(f"These keys are missing or unexpected: {sorted(odd)}.")
    arguments = () if args is None else args if isinstance(args, tuple) else (args,)
    with _swapped_in(module, chosen):
        return module(*arguments, **(kwargs or {}))


def stack_module_state(models: Sequence[Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The parameters and the buffers of like models, stacked for `vmap`."""

    def stacked(*parts: Tensor) -> Any:
        return torch.stack(parts).detach().requires_grad_(parts[0].requires_grad)

    parameters = tree_map(stacked, *[dict(each.named_parameters()) for each in models])
    return parameters, tree_map(stacked, *[dict(each.named_buffers()) for each in models])


publish_module(globals())
