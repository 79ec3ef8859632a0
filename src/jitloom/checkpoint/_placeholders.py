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

    @property
    def is_module(self) -> bool:
        """Whether it stands for a whole `torch.nn.Module`."""
        state = self.state
        return type(state) is dict and all(isinstance(state.get(x), dict) for x in _MODULE_PARTS)

    def state_dict(self) -> dict[str, Any]:
        """A module's parameters and buffers, under PyTorch's names."""
        if not self.is_module:
            raise TypeError(f"{self!r} is not a torch.nn.Module, so it has no state dict.")
        return dict(self._named_tensors("", count()))

    def _named_tensors(self, prefix: str, visits: Iterator[int]) -> Iterator[tuple[str, Any]]:
        if next(visits) > MAX_MODULES or len(prefix) > MAX_PREFIX or prefix.count(".") > 100:
            raise damaged("its modules nest without end")
        parameters, buffers, children = (
            {name: x for name, x in self.state[part].items() if isinstance(name, str)}
            for part in _MODULE_PARTS
        )
        unsaved = self.state.get("_non_persistent_buffers_set")
        for name, tensor in (parameters | buffers).items():
            if tensor is not None and not (isinstance(unsaved, set) and name in unsaved):
                yield prefix + name, tensor
        for name, child in children.items():
            if is_module(child):
                yield from child._named_tensors(f"{prefix}{name}.", visits)


class Global(Placeholder):
    """A class or a function itself, of which a pickle holds only the name."""


def is_module(item: object) -> TypeGuard[Placeholder]:
    return isinstance(item, Placeholder) and item.is_module
