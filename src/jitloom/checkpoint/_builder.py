"""What an untrusted pickle may build, fill and call."""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from jitloom.checkpoint._context import Context
from jitloom.checkpoint._errors import TRUST, CheckpointError, UntrustedError, brief, damaged
from jitloom.checkpoint._limits import ITEM_BYTES, NAMESPACES, children
from jitloom.checkpoint._placeholder import Global, ModulePlaceholder, Placeholder

MAX_KEY_ITEMS = 100
MAX_EQUAL_HASHES = 100
MAX_BRITTLE_LINKS = 2000

_OLD_MODULES = {
    "__builtin__": "builtins",
    "commands": "subprocess",
    "copy_reg": "copyreg",
    "dill.dill": "dill._dill",
    "pathlib._local": "pathlib",
    "numpy.core.multiarray": "numpy._core.multiarray",
    "numpy.core.numeric": "numpy._core.numeric",
}
_SYSTEM_MODULES = frozenset(
    ("_io", "code", "ctypes", "io", "multiprocessing", "os", "pdb", "socket", "subprocess")
)
"""Their classes act when they are built and hold no data, so naming one is never innocent."""

_BRITTLE = defaultdict, deque, np.ndarray
"""Python frees these recursively, so a long chain of them overflows the C stack."""


def full_name(module: str, name: str) -> str:
    if not (isinstance(module, str) and isinstance(name, str) and len(module + name) < 1000):
        raise damaged("its pickle names a global by something other than a name")
    return f"{_OLD_MODULES.get(module, module)}.{name}"


class Unfinished:
    """An object that is made only once its state has come, and has been checked."""

    result: Any

    def __init__(self, finish: Callable[[Any], Any]) -> None:
        self.finish = finish
        self.is_done = False


class Builder:
    def __init__(self, context: Context, constants: Mapping[str, Any]) -> None:
        self.context = context
        self.functions: dict[str, Callable[..., Any]] = {}
        """All that a file can call, by the name that it uses."""
        self._constants = constants
        self._by_hash: dict[int, set[Any]] = {}
        self._brittle_links = 0

    def find(self, module: str, name: str) -> Any:
        whole = full_name(module, name)
        return self._constants[whole] if whole in self._constants else Global(whole)

    def call(self, function: Any, args: Any) -> Any:
        if type(function) not in (Global, Placeholder) or type(args) is not tuple:
            raise damaged("its pickle calls something that is not a function")
        if type(function) is Global and function.name in self.functions:
            self._charge((args, *args))
            return self.functions[function.name](*args)
        # A pickle does not say which names are classes. Nothing runs either way.
        package, last = function.name.partition(".")[0], function.name.rpartition(".")[2]
        is_class = type(function) is Global and last.lstrip("_")[:1].isupper()
        if is_class and package not in _SYSTEM_MODULES:
            return Placeholder(function.name, args)
        raise UntrustedError(
            f"It calls {brief(function.name)}, which is refused: a call can run any code.",
            hint=TRUST,
        )

    def instance(self, kind: Any, args: Any, keywords: Any = None) -> Any:
        if type(kind) is Global and type(args) is tuple and kind.name not in self.functions:
            return Placeholder(kind.name, (args, keywords) if keywords else args)
        return self.call(kind, args)

    def set_state(self, target: Any, state: Any) -> Any:
        self._charge(state if type(state) is tuple else (state,))
        if type(target) is Unfinished and not target.is_done:
            target.result, target.is_done = target.finish(state), True
            return target.result
        if type(target) is Placeholder:
            target.state = state
            parts = ModulePlaceholder.PARTS
            if type(state) is dict and all(isinstance(state.get(part), dict) for part in parts):
                target.__class__ = ModulePlaceholder
        elif type(target) in NAMESPACES and type(state) is dict:
            vars(target).update(state)
        elif type(target) is OrderedDict and type(state) is dict:  # a state dict's `_metadata`
            if not all(type(name) is str and not hasattr(OrderedDict, name) for name in state):
                raise damaged("its pickle replaces a method of a dict")
            vars(target).update(state)
        elif not self.context.has_made(target):
            raise damaged(f"its pickle sets the state of a {type(target).__name__}")
        return target

    def append(self, target: Any, items: list[Any]) -> None:
        target = target.elements if type(target) is Placeholder else target
        if type(target) not in (list, deque):
            raise damaged(f"its pickle appends to a {type(target).__name__}")
        self.check_chain(target, items)
        target.extend(items)

    def set_items(self, target: Any, items: list[Any]) -> None:
        target = target.entries if type(target) in (Placeholder, Global) else target
        if type(target) not in (dict, OrderedDict, defaultdict, Counter):
            raise damaged(f"its pickle sets items of a {type(target).__name__}")
        self.check_chain(target, items)
        for key, value in zip(items[::2], items[1::2], strict=True):
            target[self._hashable(key)] = value

    def add(self, target: Any, items: list[Any]) -> None:
        if type(target) is not set:
            raise damaged(f"its pickle adds to a {type(target).__name__}")
        target.update(map(self._hashable, items))

    def check_chain(self, container: Any, items: Iterable[Any]) -> None:
        if isinstance(container, _BRITTLE) and any(
            isinstance(x, _BRITTLE) and children(x) is not None for x in items
        ):
            self._brittle_links += 1
            if self._brittle_links > MAX_BRITTLE_LINKS:
                raise CheckpointError(
                    f"More than the limit of {MAX_BRITTLE_LINKS:,} deques, defaultdicts or "
                    "object arrays directly hold another.",
                    hint=TRUST,
                )

    def _hashable(self, key: Any) -> Any:
        """`key`, once it is certain that hashing and comparing it are quick."""
        if (type(key) is str and len(key) < 256) or (type(key) is int and abs(key) < 1 << 60):
            return key
        parts = [key]
        for part in parts:
            if isinstance(part, tuple | frozenset):
                parts += part
            if len(parts) > MAX_KEY_ITEMS or (type(part) is int and part.bit_length() > 1024):
                raise CheckpointError(f"A key nests or holds over {MAX_KEY_ITEMS} items.")
        self._charge((parts, *parts))
        rivals = self._by_hash.setdefault(hash(key), set())
        rivals.add(key)
        if len(rivals) > MAX_EQUAL_HASHES:
            raise CheckpointError(f"More than the limit of {MAX_EQUAL_HASHES} keys share a hash.")
        return key

    def _charge(self, operands: Iterable[Any]) -> None:
        """A two-byte opcode can pass a large operand again and again."""
        nbytes = 0
        for operand in operands:
            if isinstance(operand, str | bytes | bytearray):
                nbytes += len(operand)
            elif isinstance(operand, list | tuple | dict):
                nbytes += ITEM_BYTES * len(operand)
        self.context.budget.spend(nbytes, "objects that it builds repeatedly")
