"""The driver of `scan`: between the user's trees and the flat lists of a recorded loop."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jitloom._engine.errors import ShapeError
from jitloom._engine.layers.trees import tree_leaves, tree_map
from jitloom._engine.purity import impure
from jitloom._engine.tensor.base import TensorBase
from jitloom._engine.tensor.rounds import record_loop


@impure
def scan(
    kind: type[TensorBase],
    as_tensor: Callable[[Any], Any],
    fn: Callable[[Any, Any], Any],
    init: Any,
    xs: Any,
    length: int | None,
    reverse: bool,
) -> tuple[Any, Any]:
    """`as_tensor` converts each leaf but None, which stays."""
    carries = [as_tensor(leaf) for leaf in _leaves(init)]
    sliced = [as_tensor(leaf) for leaf in _leaves(xs)]
    if not sliced and length is None:
        raise TypeError("scan needs xs or a length, to know the number of rounds.")
    outputs = []

    def step(state: list[Any], slices: list[Any]) -> list[Any]:
        result = fn(_with_leaves(init, state), _with_leaves(xs, slices))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                f"scan's function must return a pair of the carry and an output, which may be "
                f"None, but it returned {_described(result)}."
            )
        outputs.append(result[1])
        leaves = _carried_leaves(init, result[0], "carry") + _leaves(result[1])
        return [as_tensor(leaf) for leaf in leaves]

    results = record_loop(kind, step, carries, sliced, length, reverse)
    count = len(carries)
    return _with_leaves(init, results[:count]), _with_leaves(outputs[0], results[count:])


def _leaves(tree: Any) -> list[Any]:
    return [leaf for leaf in tree_leaves(tree) if leaf is not None]


def _with_leaves(tree: Any, leaves: Sequence[Any]) -> Any:
    remaining = iter(leaves)
    return tree_map(lambda leaf: None if leaf is None else next(remaining), tree)


def _carried_leaves(old: Any, new: Any, path: str) -> list[Any]:
    """The leaves of `new`, in the order that those of `old` have."""
    if _children(old) != _children(new):
        raise ShapeError(
            f"scan's function turns {_described(old)} into {_described(new)}, as {path}.",
            hint="The carry must keep the structure of init.",
        )
    if not isinstance(old, Mapping | list | tuple):
        return _leaves(new)
    keys = list(old) if isinstance(old, Mapping) else range(len(old))
    return [x for key in keys for x in _carried_leaves(old[key], new[key], f"{path}[{key!r}]")]


def _children(tree: Any) -> object:
    """Equal for trees whose top levels are alike."""
    if isinstance(tree, Mapping):
        return set(tree)
    if isinstance(tree, list | tuple):
        return len(tree)
    return None if tree is None else "a leaf"


def _described(tree: Any) -> str:
    if isinstance(tree, Mapping):
        return f"a dict with the keys {list(tree)}"
    if isinstance(tree, list | tuple):
        return f"a sequence of {len(tree)}"
    return "None" if tree is None else "one array"
