"""A restricted unpickler, for files that are not trusted.

The standard one lets a file call methods on, and set attributes of, whatever it can name, and
sizes its buffers by the file's word. This one leaves every call to a `Builder`, which decides what
a pickle may build, fill and call. The opcodes' arguments are decoded by `pickletools`.
"""

from __future__ import annotations

import codecs
import pickle
import pickletools
import warnings
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any, BinaryIO

import numpy as np

from jitloom.checkpoint._context import ITEM_BYTES, NAMESPACES, Context, children
from jitloom.checkpoint._errors import (
    TRUST,
    CheckpointError,
    UntrustedError,
    brief,
    damaged,
    truncated,
)
from jitloom.checkpoint._placeholders import Global, ModulePlaceholder, Placeholder, is_module

MAX_KEY_ITEMS = 100
MAX_EQUAL_HASHES = 100
MAX_CHAIN_LINKS = 2000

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

_FREED_RECURSIVELY = defaultdict, deque, np.ndarray
"""Python frees these recursively, so a long chain of them overflows the C stack."""


def full_name(module: str, name: str) -> str:
    if not (isinstance(module, str) and isinstance(name, str) and len(module + name) < 1000):
        raise damaged("its pickle names a global by something other than a name")
    return f"{_OLD_MODULES.get(module, module)}.{name}"


class AwaitingState:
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
        self.modules: dict[Placeholder, ModulePlaceholder] = {}
        """What takes the place of each placeholder that has turned out to be a module."""
        self._constants = constants
        self._by_hash: dict[int, set[Any]] = {}
        self._chain_links = 0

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
        if type(target) is AwaitingState and not target.is_done:
            target.result, target.is_done = target.finish(state), True
            return target.result
        if type(target) is Placeholder:
            target.state = state
            if is_module(target):  # which only its state shows
                module = self.modules[target] = ModulePlaceholder(target.name)
                vars(module).update(vars(target))
                return module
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
        if isinstance(container, _FREED_RECURSIVELY) and any(
            isinstance(x, _FREED_RECURSIVELY) and children(x) is not None for x in items
        ):
            self._chain_links += 1
            if self._chain_links > MAX_CHAIN_LINKS:
                raise CheckpointError(
                    f"More than the limit of {MAX_CHAIN_LINKS:,} deques, defaultdicts or "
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


class _Machine:
    def __init__(self, builder: Builder, persistent: Callable[[Any], Any]) -> None:
        self.builder = builder
        self.persistent = persistent
        self.stack: list[Any] = []
        self.below: list[list[Any]] = []
        """The parts of the stack under each mark."""
        self.memo: dict[int, Any] = {}

    def push(self, value: Any) -> None:
        self.stack.append(value)

    def take(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def mark(self, _: None) -> None:
        self.below.append(self.stack)
        self.stack = []

    def marked(self) -> list[Any]:
        items, self.stack = self.stack, self.below.pop()
        return items

    def put(self, slot: int) -> None:
        self.memo[slot] = self.stack[-1]

    def get(self, slot: int) -> None:
        value = self.memo[slot]
        if type(value) is Placeholder:
            value = self.builder.modules.get(value, value)
        self.stack.append(value.result if type(value) is AwaitingState and value.is_done else value)

    def protocol(self, version: int) -> None:
        if version > pickle.HIGHEST_PROTOCOL:
            raise damaged(f"there is no pickle protocol {version}")

    def fill(self, items: list[Any], method: Callable[[Any, list[Any]], None]) -> None:
        method(self.stack[-1], items)

    def filled(self, container: Any, method: Callable[[Any, list[Any]], None]) -> Any:
        method(container, self.marked())
        return container

    def old_instance(self, name: str | None) -> None:
        args = self.marked()
        kind = args.pop(0) if name is None else self.builder.find(*name.split(" ", 1))
        self.push(self.builder.call(kind, tuple(args)))


_Step = Callable[[_Machine, Any], object]


_LITERALS = (
    "INT BININT BININT1 BININT2 LONG LONG1 LONG4 FLOAT BINFLOAT STRING BINSTRING SHORT_BINSTRING "
    "BINBYTES SHORT_BINBYTES BINBYTES8 BYTEARRAY8 UNICODE BINUNICODE SHORT_BINUNICODE BINUNICODE8 "
    "NONE"
)

_STEPS: dict[str, _Step] = {
    **dict.fromkeys(_LITERALS.split(), _Machine.push),
    **dict.fromkeys(("PUT", "BINPUT", "LONG_BINPUT"), _Machine.put),
    **dict.fromkeys(("GET", "BINGET", "LONG_BINGET"), _Machine.get),
    "MEMOIZE": lambda m, _: m.put(len(m.memo)),
    "PROTO": _Machine.protocol,
    "FRAME": lambda m, _: None,
    "MARK": _Machine.mark,
    "POP": lambda m, _: m.stack.pop() if m.stack else m.marked(),
    "POP_MARK": lambda m, _: m.marked(),
    "DUP": lambda m, _: m.push(m.stack[-1]),
    "NEWTRUE": lambda m, _: m.push(True),
    "NEWFALSE": lambda m, _: m.push(False),
    "EMPTY_TUPLE": lambda m, _: m.push(()),
    "EMPTY_LIST": lambda m, _: m.push([]),
    "EMPTY_DICT": lambda m, _: m.push({}),
    "EMPTY_SET": lambda m, _: m.push(set()),
    "TUPLE1": lambda m, _: m.push((m.stack.pop(),)),
    "TUPLE2": lambda m, _: m.push(tuple(m.take(2))),
    "TUPLE3": lambda m, _: m.push(tuple(m.take(3))),
    "TUPLE": lambda m, _: m.push(tuple(m.marked())),
    "LIST": lambda m, _: m.push(m.marked()),
    "DICT": lambda m, _: m.push(m.filled({}, m.builder.set_items)),
    "FROZENSET": lambda m, _: m.push(frozenset(m.filled(set(), m.builder.add))),
    "APPEND": lambda m, _: m.fill(m.take(1), m.builder.append),
    "APPENDS": lambda m, _: m.fill(m.marked(), m.builder.append),
    "SETITEM": lambda m, _: m.fill(m.take(2), m.builder.set_items),
    "SETITEMS": lambda m, _: m.fill(m.marked(), m.builder.set_items),
    "ADDITEMS": lambda m, _: m.fill(m.marked(), m.builder.add),
    "GLOBAL": lambda m, name: m.push(m.builder.find(*name.split(" ", 1))),
    "STACK_GLOBAL": lambda m, _: m.push(m.builder.find(*m.take(2))),
    "REDUCE": lambda m, _: m.push(m.builder.call(*m.take(2))),
    "NEWOBJ": lambda m, _: m.push(m.builder.instance(*m.take(2))),
    "NEWOBJ_EX": lambda m, _: m.push(m.builder.instance(*m.take(3))),
    "INST": _Machine.old_instance,
    "OBJ": _Machine.old_instance,
    "BUILD": lambda m, _: m.push(m.builder.set_state(*m.take(2))),
    "BINPERSID": lambda m, _: m.push(m.persistent(m.stack.pop())),
    "READONLY_BUFFER": lambda m, _: None,
}


def _python2_string(stream: BinaryIO) -> str:
    """As Latin-1, like its binary forms: NumPy kept its elements in such strings."""
    with warnings.catch_warnings(action="ignore"):
        return codecs.decode(stream.readline().rstrip(b"\n")[1:-1], "unicode_escape")


def _two_lines(stream: BinaryIO) -> str:
    lines = stream.readline(), stream.readline()
    if not lines[1].endswith(b"\n"):
        raise ValueError("a name has no end")
    return " ".join(line[:-1].decode() for line in lines)


_DECODERS = {"STRING": _python2_string, "GLOBAL": _two_lines, "INST": _two_lines}
_OPCODES: dict[bytes, tuple[str, Any]] = {
    op.code.encode("latin-1"): (op.name, _DECODERS.get(op.name, op.arg and op.arg.reader))
    for op in pickletools.opcodes
}

_OPERAND_ERRORS = ArithmeticError, AttributeError, LookupError, TypeError, ValueError
"""What Python raises when an opcode meets operands that no pickler would have given it."""


def unpickle(stream: BinaryIO, builder: Builder, persistent: Callable[[Any], Any]) -> Any:
    machine = _Machine(builder, persistent)
    while (code := stream.read(1)) != b".":
        if not code:
            raise truncated("its pickle has no end")
        name, decode = _OPCODES.get(code, (f"0x{code.hex()}", None))
        if (step := _STEPS.get(name)) is None:
            raise damaged(f"its pickle has the unusable opcode {name} at byte {stream.tell() - 1}")
        try:
            step(machine, decode and decode(stream))
        except CheckpointError:
            raise
        except _OPERAND_ERRORS as error:
            problem = f"its pickle fails at {name}, before byte {stream.tell()} ({brief(error)})"
            raise (damaged if stream.read(1) else truncated)(problem) from None
    if len(machine.stack) != 1 or machine.below:
        raise damaged("its pickle stops before its content is complete")
    return machine.stack[0]


class _DryBuilder(Builder):
    """Builds, fills and calls nothing."""

    def _nothing(self, *_: Any) -> None:  # type: ignore[override,unused-ignore]
        return None

    call = instance = set_state = append = set_items = add = _nothing  # type: ignore[assignment]


def persistent_ids(stream: BinaryIO, context: Context, constants: Mapping[str, Any]) -> list[Any]:
    """What the next pickle refers to outside itself."""
    found: list[Any] = []
    unpickle(stream, _DryBuilder(context, constants), found.append)
    return found
