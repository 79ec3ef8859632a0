"""Transforms of functions, which compose. They take and give pytrees of tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from jitloom import torch
from jitloom._engine.layers.transforms import (
    along_basis,
    check_options,
    parts_of,
    tangents_from,
    tangents_of,
    unreached,
    vmap_leaves,
)
from jitloom._engine.ops.checks import check_choice
from jitloom._engine.runtime.value import next_serial
from jitloom._engine.tensor.context import CONTEXT
from jitloom._engine.tensor.forward import DualLevel, reaching_back
from jitloom.torch._compat.absent import publish_module
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.autograd.forward_ad import checked_tangent
from jitloom.torch.autograd.functional import jacobians_of, vjp_of
from jitloom.torch.nn.modules.batchnorm import _BatchNorm
from jitloom.torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

Function = Callable[..., Any]
ArgNums = int | tuple[int, ...]


def _variable(who: str, x: Any) -> Tensor:
    if not isinstance(x, Tensor) or not (x.is_floating_point() or x.is_complex()):
        given = x.dtype if isinstance(x, Tensor) else f"a {type(x).__name__}"
        raise RuntimeError(f"{who} differentiates by float or complex tensors, but got {given}.")
    return x.clone() if x.requires_grad else x.detach().requires_grad_()


class _Linearization:
    """A function's result at some arguments, and the tape that leads from them to it."""

    def __init__(
        self,
        who: str,
        func: Function,
        primals: Sequence[Any],
        has_aux: bool,
        is_forward: bool = False,
    ) -> None:
        given, self.input_spec = tree_flatten(tuple(primals))
        self._is_taped = CONTEXT.grad_enabled or bool(CONTEXT.duals)
        self._start = next_serial()
        with torch.inference_mode(False), torch.enable_grad():
            if is_forward:
                with DualLevel() as level:
                    self.inputs = [_variable(who, x) for x in given]
                    level.carry(self.inputs)
                    result = func(
                        *tree_unflatten([x.clone() for x in self.inputs], self.input_spec)
                    )
            else:
                self.inputs = [_variable(who, x) for x in given]
                result = func(*tree_unflatten(self.inputs, self.input_spec))
        if has_aux and not (isinstance(result, tuple) and len(result) == 2):
            raise RuntimeError(f"With has_aux, {who} needs a function that gives (result, aux).")
        self.aux: tuple[Any, ...] = (self.detach_local(result[1]),) if has_aux else ()
        self.outputs, self.output_spec = tree_flatten(result[0] if has_aux else result)
        if not self.outputs or not all(isinstance(y, Tensor) for y in self.outputs):
            raise RuntimeError(f"{who} needs a function that gives one or more tensors.")
        self._is_nested = any(self._reaching_back(self.outputs))

    def _reaching_back(self, tensors: Sequence[Tensor]) -> list[bool]:
        if not self._is_taped:
            return [False] * len(tensors)
        nodes = [part._grad_node() for x in tensors for part in parts_of(x)]
        found = iter(reaching_back(nodes, self._start))
        return [max(next(found) for _ in parts_of(x)) for x in tensors]

    def detach_local(self, tree: Any) -> Any:
        """Detach the tensors whose `grad_fn` leads to no node from before the transform."""
        leaves, spec = tree_flatten(tree)
        places = [n for n, x in enumerate(leaves) if isinstance(x, Tensor) and x.requires_grad]
        for n, is_kept in zip(
            places, self._reaching_back([leaves[n] for n in places]), strict=True
        ):
            leaves[n] = leaves[n] if is_kept else leaves[n].detach()
        return tree_unflatten(leaves, spec) if places else tree

    def result(self) -> Any:
        return self.detach_local(tree_unflatten(self.outputs, self.output_spec))

    def is_differentiated(self, vectors: Sequence[Any] = ()) -> bool:
        """Whether a product with these vectors can be differentiated from outside."""
        has_tracked = any(x is not None and x.requires_grad for x in vectors)
        is_taped = CONTEXT.grad_enabled or bool(CONTEXT.duals)
        return is_taped and (self._is_nested or has_tracked)

    def _released(self, products: Sequence[Tensor], vectors: Sequence[Any]) -> Any:
        is_tracked = any(x is not None and x.requires_grad for x in vectors)
        return (
            list(products)
            if is_tracked or not self._is_nested
            else self.detach_local(list(products))
        )

    def pull(self, cotangents: Sequence[Any]) -> Any:
        create_graph = self.is_differentiated(cotangents) and CONTEXT.grad_enabled
        return self._released(
            vjp_of(self.outputs, self.inputs, cotangents, create_graph), cotangents
        )

    def push(self, tangents: Sequence[Any]) -> Any:
        vectors = [checked_tangent(x, v) for x, v in zip(self.inputs, tangents, strict=True)]
        seeds, is_taped = tangents_from(self.inputs, vectors), self.is_differentiated(vectors)
        with torch.inference_mode(False), torch.set_grad_enabled(is_taped and CONTEXT.grad_enabled):
            found = tangents_of(Tensor, seeds, self.outputs, differentiable=is_taped)
        pairs = zip(self.outputs, found, strict=True)
        return self._released([torch.zeros_like(y) if v is None else v for y, v in pairs], vectors)


def _of_chosen(
    func: Function, args: Sequence[Any], keywords: Any, argnums: ArgNums
) -> tuple[Function, list[Any]]:
    """`func` as a function of the arguments that `argnums` names, and those arguments."""
    places = [argnums] if isinstance(argnums, int) else list(argnums)
    if not places or not all(isinstance(n, int) and -len(args) <= n < len(args) for n in places):
        raise RuntimeError(f"argnums is {argnums!r}, but there are {len(args)} arguments.")
    if len({n % len(args) for n in places}) < len(places):
        raise RuntimeError(f"argnums names an argument twice: {argnums!r}.")

    def of_chosen(*chosen: Any) -> Any:
        everything = list(args)
        for place, each in zip(places, chosen, strict=True):
            everything[place] = each
        return func(*everything, **keywords)

    return of_chosen, [args[place] for place in places]


def _as_arguments(spec: Any, tensors: Sequence[Tensor], argnums: ArgNums) -> Any:
    trees = tree_unflatten(tensors, spec)
    return trees[0] if isinstance(argnums, int) else trees


def vjp(func: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """The result, and a function from its cotangents to those of `primals`."""
    point = _Linearization("vjp", func, primals, has_aux)

    def pull(cotangents: Any) -> Any:
        seeds = point.output_spec.flatten_up_to(cotangents)
        return tree_unflatten(point.pull(seeds), point.input_spec)

    return point.result(), pull, *point.aux


def jvp(
    func: Function, primals: Any, tangents: Any, *, strict: bool = False, has_aux: bool = False
) -> tuple[Any, ...]:
    """The result, and its derivative along `tangents`."""
    if not isinstance(primals, tuple) or not isinstance(tangents, tuple):
        raise RuntimeError("jvp takes its primals and its tangents as tuples.")
    point = _Linearization("jvp", func, primals, has_aux, True)
    if strict and any(
        len(unreached(point.inputs, [y])) == len(point.inputs) for y in point.outputs
    ):
        raise RuntimeError("jvp is strict, but a result does not depend on the primals.")
    pushed = point.push(point.input_spec.flatten_up_to(tangents))
    return point.result(), tree_unflatten(pushed, point.output_spec), *point.aux


def linearize(func: Function, *primals: Any) -> tuple[Any, Function]:
    """The result, and a function from tangents of `primals` to its own. `func` runs only once."""
    point = _Linearization("linearize", func, primals, False, True)

    def push(*tangents: Any) -> Any:
        pushed = point.push(point.input_spec.flatten_up_to(tangents))
        return tree_unflatten(pushed, point.output_spec)

    return point.result(), push


def grad_and_value(func: Function, argnums: ArgNums = 0, has_aux: bool = False) -> Function:
    @functools.wraps(func)
    def transformed(*args: Any, **keywords: Any) -> Any:
        point = _Linearization("grad", *_of_chosen(func, args, keywords, argnums), has_aux)
        value = point.result()
        if not isinstance(value, Tensor) or value.ndim:
            raise RuntimeError("grad needs a function that gives a 0-d tensor. Use jacrev or vjp.")
        grads = _as_arguments(point.input_spec, point.pull([None]), argnums)
        return grads, (value, *point.aux) if has_aux else value

    return transformed


def grad(func: Function, argnums: ArgNums = 0, has_aux: bool = False) -> Function:
    with_value = grad_and_value(func, argnums, has_aux)

    @functools.wraps(func)
    def transformed(*args: Any, **keywords: Any) -> Any:
        grads, value = with_value(*args, **keywords)
        return (grads, value[1]) if has_aux else grads

    return transformed


def jacrev(
    func: Function, argnums: ArgNums = 0, *, has_aux: bool = False, chunk_size: int | None = None
) -> Function:
    """The Jacobian, by one batched backward pass for each result."""
    check_options("same", chunk_size)

    @functools.wraps(func)
    def transformed(*args: Any, **keywords: Any) -> Any:
        point = _Linearization("jacrev", *_of_chosen(func, args, keywords, argnums), has_aux)
        create_graph, blocks = point.is_differentiated() and CONTEXT.grad_enabled, []
        for y in point.outputs:
            row = point.detach_local(jacobians_of(y, point.inputs, create_graph, False, chunk_size))
            blocks.append(_as_arguments(point.input_spec, row, argnums))
        jacobian = tree_unflatten(blocks, point.output_spec)
        return (jacobian, *point.aux) if has_aux else jacobian

    return transformed


def jacfwd(
    func: Function, argnums: ArgNums = 0, has_aux: bool = False, *, randomness: str = "error"
) -> Function:
    """The Jacobian, by one batched forward pass. It suits a function of few numbers."""
    check_options(randomness, None)

    @functools.wraps(func)
    def transformed(*args: Any, **keywords: Any) -> Any:
        of_chosen, primals = _of_chosen(func, args, keywords, argnums)
        points = []

        def column(tangents: list[Any]) -> Any:
            points.append(_Linearization("jacfwd", of_chosen, primals, has_aux, True))
            return points[-1].push(tangents)

        likes = [_variable("jacfwd", x) for x in tree_leaves(primals)]
        rows = along_basis(
            Tensor, column, likes, is_forward=True, chunk_size=None, randomness=randomness
        )
        point = points[-1]
        blocks = [_as_arguments(point.input_spec, row, argnums) for row in rows]
        jacobian = tree_unflatten(blocks, point.output_spec)
        return (jacobian, *point.aux) if has_aux else jacobian

    return transformed


def hessian(func: Function, argnums: ArgNums = 0) -> Function:
    """Forward mode over reverse mode."""
    return jacfwd(jacrev(func, argnums), argnums)


def _dims_for(name: str, dims: Any, tree: Any, count: int) -> list[int | None]:
    """One for each of the `count` leaves of `tree`, of which `dims` may be any outer part."""
    if dims is None or isinstance(dims, int):
        return [dims] * count
    given, spec = tree_flatten(dims)
    try:
        pairs = zip(given, spec.flatten_up_to(tree), strict=True)
    except ValueError as error:
        raise ValueError(f"vmap cannot match {name}={dims!r}: {error}") from None
    return [dim for dim, part in pairs for _ in tree_leaves(part)]


def vmap(
    func: Function,
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: str = "error",
    *,
    chunk_size: int | None = None,
) -> Function:
    """`func` for each slice of its arguments. It runs once, or once for each chunk."""
    check_options(randomness, chunk_size)

    @functools.wraps(func)
    def transformed(*args: Any, **keywords: Any) -> Any:
        leaves, spec = tree_flatten(args)
        specs = []

        def of_leaves(slices: list[Any]) -> tuple[list[Any], list[int | None]]:
            result = func(*tree_unflatten(slices, spec), **keywords)
            outputs, output_spec = tree_flatten(result)
            specs.append(output_spec)
            is_wrapped = isinstance(result, Tensor) and isinstance(out_dims, tuple)
            tree = (result,) if is_wrapped else result
            return outputs, _dims_for("out_dims", out_dims, tree, len(outputs))

        axes = _dims_for("in_dims", in_dims, args, len(leaves))
        outputs = vmap_leaves(
            Tensor, of_leaves, leaves, axes, randomness, chunk_size, Tensor._write
        )
        return tree_unflatten(outputs, specs[0])

    return transformed


def functionalize(func: Function, *, remove: str = "mutations") -> Function:
    """`func` itself: every write and view is recorded as a pure op already."""
    check_choice("functionalize", "remove", remove, ("mutations", "mutations_and_views"))
    return func


def _member_table(module: Any, key: str) -> tuple[dict[str, Any], str]:
    """The dict that holds a dotted name's tensor, which may be a plain attribute, and its key."""
    path, _, name = key.rpartition(".")
    owner = module.get_submodule(path)
    if name in owner._parameters:
        return owner._parameters, name
    return owner._buffers if name in owner._buffers else owner.__dict__, name


@contextmanager
def _swapped_in(module: Any, tensors: dict[str, Any]) -> Iterator[None]:
    """Afterwards `tensors` has what the module has assigned to these names meanwhile."""
    replaced = []
    try:
        for key, tensor in tensors.items():
            table, name = _member_table(module, key)
            if not isinstance(tensor, Tensor | None):
                raise TypeError(f"functional_call got a {type(tensor).__name__} for {key!r}.")
            replaced.append((key, table, name, name in table, table.get(name)))
            table[name] = tensor
        yield
    finally:
        for key, table, name, was_there, own in reversed(replaced):
            tensors[key] = table.get(name)
            if was_there:
                table[name] = own
            else:
                table.pop(name, None)


def _merged(tables: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for table in tables:
        if repeated := [key for key in table if key in merged]:
            raise ValueError(f"functional_call got {repeated} in more than one dict.")
        merged.update(table)
    return merged


def _with_ties(given: Mapping[str, Any], own: Mapping[str, Tensor]) -> dict[str, Any]:
    """A tensor that is given for one name of a tied weight stands for its other names too."""
    chosen = {id(own[key]): key for key in given if key in own}
    ties = {key: chosen[id(x)] for key, x in own.items() if id(x) in chosen}
    for key, other in ties.items():
        if key in given and given[key] is not given[other]:
            raise ValueError(
                f"functional_call got different tensors for {key!r} and {other!r}, which are "
                "tied. Pass only one, or tie_weights=False."
            )
    return {**given, **{key: given[other] for key, other in ties.items()}}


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
    given = tables if isinstance(tables, Mapping) else _merged(tables)
    own = dict(module.named_parameters(remove_duplicate=False))
    own |= module.named_buffers(remove_duplicate=False)
    chosen = _with_ties(given, own) if tie_weights else dict(given)
    if strict and (odd := own.keys() ^ chosen.keys()):
        raise RuntimeError(f"These keys are missing or unexpected: {sorted(odd)}.")
    arguments = () if args is None else args if isinstance(args, tuple) else (args,)
    with _swapped_in(module, chosen):
        result = module(*arguments, **(kwargs or {}))
    if isinstance(given, dict):
        for key in [key for key in given if given[key] is not chosen[key]]:
            given[key] = chosen[key]
    return result


def replace_all_batch_norm_modules_(root: Any) -> Any:
    """Have each batch norm use its batch's statistics alone, so that it can be mapped."""
    for module in root.modules():
        if isinstance(module, _BatchNorm) and module.track_running_stats:
            module.running_mean = module.running_var = module.num_batches_tracked = None
            module.track_running_stats = False
    return root


def stack_module_state(models: Sequence[Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The parameters and the buffers of like models, stacked for `vmap`."""

    def stacked(*parts: Tensor) -> Any:
        return torch.stack(parts).detach().requires_grad_(parts[0].requires_grad)

    parameters = tree_map(stacked, *[dict(each.named_parameters()) for each in models])
    return parameters, tree_map(stacked, *[dict(each.named_buffers()) for each in models])


publish_module(globals())
