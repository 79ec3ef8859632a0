"""The pickle machine, for files that are not trusted.

The standard one lets a file call methods on, and set attributes of, whatever it can name, and
sizes its buffers by the file's word. This one only builds containers, and leaves every call to a
`Builder`. The opcodes' arguments are decoded by `pickletools`.
"""

from __future__ import annotations

import codecs
import pickletools
import warnings
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO

from jitloom.checkpoint._builder import Builder, Unfinished
from jitloom.checkpoint._context import Context
from jitloom.checkpoint._errors import CheckpointError, brief, damaged, truncated

HIGHEST_PROTOCOL = 5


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
        self.stack.append(value.result if type(value) is Unfinished and value.is_done else value)

    def protocol(self, version: int) -> None:
        if version > HIGHEST_PROTOCOL:
            raise damaged(f"there is no pickle protocol {version}")

    def fill(self, items: list[Any], method: Callable[[Any, list[Any]], None]) -> None:
        method(self.stack[-1], items)

    def filled(self, container: Any, method: Callable[[Any, list[Any]], None]) -> Any:
        method(container, self.marked())
        return container

    def set_state(self, _: None) -> None:
        self.push(self.builder.set_state(*self.take(2)))

    def old_instance(self, name: str | None) -> None:
        args = self.marked()
        kind = args.pop(0) if name is None else self.builder.find(*name.split(" ", 1))
        self.push(self.builder.call(kind, tuple(args)))


_Step = Callable[[_Machine, Any], object]


def _pushing(compute: Callable[[_Machine], Any]) -> _Step:
    return lambda m, _: m.push(compute(m))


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
    "DUP": _pushing(lambda m: m.stack[-1]),
    "NEWTRUE": lambda m, _: m.push(True),
    "NEWFALSE": lambda m, _: m.push(False),
    "EMPTY_TUPLE": lambda m, _: m.push(()),
    "EMPTY_LIST": lambda m, _: m.push([]),
    "EMPTY_DICT": lambda m, _: m.push({}),
    "EMPTY_SET": lambda m, _: m.push(set()),
    "TUPLE1": lambda m, _: m.push((m.stack.pop(),)),
    "TUPLE2": _pushing(lambda m: tuple(m.take(2))),
    "TUPLE3": _pushing(lambda m: tuple(m.take(3))),
    "TUPLE": _pushing(lambda m: tuple(m.marked())),
    "LIST": _pushing(_Machine.marked),
    "DICT": _pushing(lambda m: m.filled({}, m.builder.set_items)),
    "FROZENSET": _pushing(lambda m: frozenset(m.filled(set(), m.builder.add))),
    "APPEND": lambda m, _: m.fill(m.take(1), m.builder.append),
    "APPENDS": lambda m, _: m.fill(m.marked(), m.builder.append),
    "SETITEM": lambda m, _: m.fill(m.take(2), m.builder.set_items),
    "SETITEMS": lambda m, _: m.fill(m.marked(), m.builder.set_items),
    "ADDITEMS": lambda m, _: m.fill(m.marked(), m.builder.add),
    "GLOBAL": lambda m, name: m.push(m.builder.find(*name.split(" ", 1))),
    "STACK_GLOBAL": _pushing(lambda m: m.builder.find(*m.take(2))),
    "REDUCE": _pushing(lambda m: m.builder.call(*m.take(2))),
    "NEWOBJ": _pushing(lambda m: m.builder.instance(*m.take(2))),
    "NEWOBJ_EX": _pushing(lambda m: m.builder.instance(*m.take(3))),
    "INST": _Machine.old_instance,
    "OBJ": _Machine.old_instance,
    "BUILD": _Machine.set_state,
    "BINPERSID": _pushing(lambda m: m.persistent(m.stack.pop())),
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
_OPCODES: dict[bytes, tuple[str, Any, _Step | None]] = {
    op.code.encode("latin-1"): (
        op.name,
        _DECODERS.get(op.name, op.arg and op.arg.reader),
        _STEPS.get(op.name),
    )
    for op in pickletools.opcodes
}

_MISFITS = ArithmeticError, AttributeError, LookupError, TypeError, ValueError
"""What Python raises when an opcode meets operands that no pickler would have given it."""


def unpickle(stream: BinaryIO, builder: Builder, persistent: Callable[[Any], Any]) -> Any:
    machine = _Machine(builder, persistent)
    while (code := stream.read(1)) != b".":
        if not code:
            raise truncated("its pickle has no end")
        name, decode, step = _OPCODES.get(code, (f"0x{code.hex()}", None, None))
        if step is None:
            raise damaged(f"its pickle has the unusable opcode {name} at byte {stream.tell() - 1}")
        try:
            step(machine, decode and decode(stream))
        except CheckpointError:
            raise
        except _MISFITS as error:
            problem = f"its pickle fails at {name}, before byte {stream.tell()} ({brief(error)})"
            raise (damaged if stream.read(1) else truncated)(problem) from None
    if len(machine.stack) != 1 or machine.below:
        raise damaged("its pickle stops before its content is complete")
    return machine.stack[0]


class _Skimmer(Builder):
    """Builds, fills and calls nothing."""

    def _nothing(self, *_: Any) -> None:  # type: ignore[override,unused-ignore]
        return None

    call = instance = set_state = append = set_items = add = _nothing  # type: ignore[assignment]


def persistent_ids(stream: BinaryIO, context: Context, constants: Mapping[str, Any]) -> list[Any]:
    """What the next pickle refers to outside itself."""
    found: list[Any] = []
    unpickle(stream, _Skimmer(context, constants), found.append)
    return found
