"""Pytrees: nested containers. Private in PyTorch too, but many libraries import it."""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from jitloom._engine.purity import impure
from jitloom.torch._compat.absent import absent
from jitloom.torch.return_types import _Result

PyTree: TypeAlias = Any
Context: TypeAlias = Any
IsLeaf: TypeAlias = Callable[[Any], bool] | None

SUPPORTED_NODES: dict[type, tuple[Callable[..., Any], Callable[..., Any]]] = {}


def register_pytree_node(
    cls: type,
    flatten_fn: Callable[..., Any],
    unflatten_fn: Callable[..., Any],
    *,
    serialized_type_name: str | None = None,
    to_dumpable_context: Any = None,
    from_dumpable_context: Any = None,
    flatten_with_keys_fn: Any = None,
) -> None:
    """The keywords serve exporting and key paths, which jitloom does not have."""
    SUPPORTED_NODES[cls] = flatten_fn, unflatten_fn


def _dict_flatten(mapping: Any) -> tuple[list[Any], Context]:
    return list(mapping.values()), list(mapping.keys())


def _dict_unflatten(values: Iterable[Any], keys: Context) -> dict[Any, Any]:
    return dict(zip(keys, values, strict=True))


def _dict_flatten_with_keys(mapping: Any) -> tuple[list[Any], Context]:
    return list(mapping.items()), list(mapping.keys())


register_pytree_node(tuple, lambda x: (x, None), lambda items, _: tuple(items))
register_pytree_node(list, lambda x: (x, None), lambda items, _: list(items))
register_pytree_node(deque, lambda x: (x, x.maxlen), deque)
register_pytree_node(dict, _dict_flatten, _dict_unflatten)
register_pytree_node(
    OrderedDict, _dict_flatten, lambda *given: OrderedDict(_dict_unflatten(*given))
)
register_pytree_node(
    defaultdict,
    lambda x: (x.values(), (x.default_factory, list(x))),
    lambda items, context: defaultdict(context[0], _dict_unflatten(items, context[1])),
)
register_pytree_node(_Result, lambda x: (x, type(x)), lambda items, kind: kind(*items))
"""Stands for every tuple with named fields."""


@dataclass
class TreeSpec:
    """A pytree without its leaves. That of a leaf has no type."""

    type: type | None
    context: Context
    children_specs: list[TreeSpec]

    @property
    def num_leaves(self) -> int:
        return sum(each.num_leaves for each in self.children_specs) if self.type else 1

    def is_leaf(self) -> bool:
        return self.type is None

    def _unflatten(self, leaves: Iterator[Any]) -> PyTree:
        if self.type is None:
            return next(leaves)
        children = [each._unflatten(leaves) for each in self.children_specs]
        return SUPPORTED_NODES[self.type][1](children, self.context)

    def flatten_up_to(self, tree: PyTree) -> list[Any]:
        """The parts of `tree` that stand where this has leaves."""
        if self.type is None:
            return [tree]
        children, context = _flatten_node(tree) if _kind(tree) is self.type else ([], ())
        if self.type is dict and len(children) and tree.keys() == set(self.context):
            children, context = [tree[key] for key in self.context], self.context
        if (context, len(children)) != (self.context, len(self.children_specs)):
            raise ValueError(f"A {type(tree).__name__} does not have the structure {self}.")
        pairs = zip(self.children_specs, children, strict=True)
        return [leaf for spec, child in pairs for leaf in spec.flatten_up_to(child)]


def _kind(tree: PyTree) -> type:
    return _Result if isinstance(tree, tuple) and hasattr(tree, "_fields") else type(tree)


def _flatten_node(tree: PyTree) -> tuple[list[Any], Context]:
    children, context = SUPPORTED_NODES[_kind(tree)][0](tree)
    return list(children), context


def tree_flatten(tree: PyTree, is_leaf: IsLeaf = None) -> tuple[list[Any], TreeSpec]:
    if _kind(tree) not in SUPPORTED_NODES or (is_leaf is not None and is_leaf(tree)):
        return [tree], TreeSpec(None, None, [])
    children, context = _flatten_node(tree)
    parts = [tree_flatten(child, is_leaf) for child in children]
    leaves = [leaf for found, _ in parts for leaf in found]
    return leaves, TreeSpec(_kind(tree), context, [spec for _, spec in parts])


def tree_unflatten(leaves: Iterable[Any], treespec: TreeSpec) -> PyTree:
    given = list(leaves)
    if len(given) != treespec.num_leaves:
        raise ValueError(f"The structure has {treespec.num_leaves} leaves, not {len(given)}.")
    return treespec._unflatten(iter(given))


@impure
def tree_leaves(tree: PyTree, is_leaf: IsLeaf = None) -> list[Any]:
    return tree_flatten(tree, is_leaf)[0]


def tree_structure(tree: PyTree, is_leaf: IsLeaf = None) -> TreeSpec:
    return tree_flatten(tree, is_leaf)[1]


def tree_map(func: Callable[..., Any], tree: PyTree, *rests: PyTree, is_leaf: IsLeaf = None) -> Any:
    leaves, spec = tree_flatten(tree, is_leaf)
    return tree_unflatten(map(func, leaves, *map(spec.flatten_up_to, rests)), spec)


def tree_map_only(kinds: Any, func: Callable[[Any], Any], tree: PyTree) -> Any:
    return tree_map(lambda leaf: func(leaf) if isinstance(leaf, kinds) else leaf, tree)


__getattr__ = absent(__name__)
