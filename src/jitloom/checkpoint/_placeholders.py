"""What stands in for an object whose class is not imported."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count
from typing import Any, TypeGuard

from jitloom.checkpoint._errors import brief, damaged

MAX_MODULES = 100_000
MAX_PREFIX = 1000
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")


class Placeholder:
    """The data from which an object would have been built. None of its code has run."""

    def __init__(self, name: str, args: tuple[Any, ...] = ()) -> None:
        self.name = name
        """The module and name of its class."""
        self.args = args
        """What its constructor would have got."""
        self.state: Any = None
        """Usually a dict of its attributes."""
        self.entries: dict[Any, Any] = {}
        """Its items, if it is a kind of dict."""
        self.elements: list[Any] = []
        """Its items, if it is a kind of list."""

    def __repr__(self) -> str:
        return f"<placeholder for {brief(self.name)}>"


class Global(Placeholder):
    """A class or a function itself, of which a pickle holds only the name."""


class ModulePlaceholder(Placeholder):
    """A whole `torch.nn.Module`."""

    def state_dict(self) -> dict[str, Any]:
        """Its parameters and buffers, under PyTorch's names."""
        return dict(_named_tensors(self, "", count()))


def is_module(item: object) -> TypeGuard[Placeholder]:
    state = item.state if isinstance(item, Placeholder) else None
    return type(state) is dict and all(isinstance(state.get(x), dict) for x in _MODULE_PARTS)


def _named_tensors(
    module: Placeholder, prefix: str, visits: Iterator[int]
) -> Iterator[tuple[str, Any]]:
    if next(visits) > MAX_MODULES or len(prefix) > MAX_PREFIX or prefix.count(".") > 100:
        raise damaged("its modules nest without end")
    parameters, buffers, children = (
        {name: x for name, x in module.state[part].items() if isinstance(name, str)}
        for part in _MODULE_PARTS
    )
    unsaved = module.state.get("_non_persistent_buffers_set")
    for name, tensor in (parameters | buffers).items():
        if tensor is not None and not (isinstance(unsaved, set) and name in unsaved):
            yield prefix + name, tensor
    for name, child in children.items():
        if is_module(child):
            yield from _named_tensors(child, f"{prefix}{name}.", visits)
