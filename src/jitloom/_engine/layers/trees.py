"""Pytrees: nested mappings, lists and tuples. Anything else is a leaf."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any


def sequence_like(model: Any, items: Iterable[Any]) -> Any:
    """`items` in the type of the list, tuple or named tuple `model`."""
    return getattr(model, "_make", type(model))(items)


def tree_map(
    function: Callable[[Any], Any], tree: Any, is_leaf: Callable[[Any], bool] | None = None
) -> Any:
    """`tree` with `function` applied to each leaf. Every mapping becomes a dict."""
    if not isinstance(tree, Mapping | list | tuple) or (is_leaf is not None and is_leaf(tree)):
        return function(tree)
    if isinstance(tree, Mapping):
        return {key: tree_map(function, each, is_leaf) for key, each in tree.items()}
    return sequence_like(tree, [tree_map(function, each, is_leaf) for each in tree])


def tree_leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, Mapping | list | tuple):
        for each in tree.values() if isinstance(tree, Mapping) else tree:
            yield from tree_leaves(each)
    else:
        yield tree
