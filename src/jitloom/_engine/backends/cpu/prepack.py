"""Prepacking: a call's operand is packed by a kernel of its own, and a weight stays packed.

From its second use on, the packed form takes the place of a weight's plain bytes, which come back
when anyone asks for them. Where both are needed, it is a copy, within a budget for all copies.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple
from weakref import WeakSet, ref

from jitloom._engine.backends.base import LOCK
from jitloom._engine.backends.cpu.launch import Prepackable, WeightUse
from jitloom._engine.backends.memory import Memory
from jitloom._engine.compiler.graph_passes.layout import Layouts
from jitloom._engine.errors import OutOfMemoryError
from jitloom._engine.ir.expr import hint
from jitloom._engine.ir.graph import Graph
from jitloom._engine.ir.node import ArrayType, Node, Stored

MAX_REPACKS = 3
MIN_CACHED_SIZE = 1 << 13
"""In elements. Fewer are packed sooner than they are looked up."""
MIN_REPLACED_BYTES = 1 << 17
MAX_REMEMBERED_PLANS = 256
MAX_FORMS = 16
"""Of one array."""
COPIES_SHARE, MIN_COPIES_BYTES = 8, 1 << 23
"""All copies together take one part in so many of the memory in use, or else these bytes."""
BACKOFF = 4
"""A weight that had to be unpacked waits for so many times more uses before it is packed again."""

_holders: WeakSet[Memory] = WeakSet()


def prepack(graph: Graph) -> Graph:
    """Give packing its own kernel where the result serves many blocks, calls, rounds or runs."""
    packs, repeats, users = {}, Counter[object](), Counter[object]()
    for node in graph.nodes:
        call = node.primitive
        if isinstance(call, Prepackable) and (pack := call.prepack_call()):
            packs[node] = pack
            repeats[pack, node.args[1]] += call.repeats
            users[pack, node.args[1]] += 1
    if not packs:
        return graph
    lasting = {each.node for each in graph.inputs if each.is_lasting}
    layouts, readers = Layouts(graph.inputs), graph.readers()

    def is_weight(source: Node) -> bool:
        if not (isinstance(source.primitive, Stored) and source.args[0] in lasting):
            return False
        return layouts.order(source) == layouts.order(source.args[0])

    def rule(node: Node, old: Node) -> Node:
        if (pack := packs.get(old)) is None:
            return node
        assert isinstance(old.primitive, Prepackable)
        source, size = old.args[1], pack.size
        key = pack, source
        is_repeated = repeats[key] > MAX_REPACKS or layouts.is_invariant(source)
        if old.primitive.may_be_weight and is_weight(source) and hint(size) >= MIN_CACHED_SIZE:
            is_alone = len(readers[source.args[0]]) == 1 and len(readers[source]) == users[key]
            pack = replace(pack, weight=WeightUse(is_repeated, is_alone))
            size = size if is_repeated else 1
        elif not is_repeated:
            return node
        packed = Node(pack, node.args[1:2], ArrayType([size], node.dtype))
        return Node(node.primitive, (*node.args, packed), node.type)

    return graph.rewritten(rule)


class Prepack(NamedTuple):
    """A command that packs a weight. A run skips it if the weight has that form already."""

    input: int
    key: str
    """Equal only for commands that make the same bytes of the same array."""
    position: int
    """Of its first word."""
    unpack: Callable[[Any, Any], None] | None
    """From the packed bytes to the plain ones, if the plan has no other use for those."""
    nbytes: int
    tasks: int
    arena_offset: int
    """Where the result goes if it is not kept, or -1 if its readers then pack as they go."""

    def use(self, source: Memory, pack_into: Callable[[Memory], None]) -> Memory | None:
        """Count a use of `source`, which lacks this form, and make the form if that now pays."""
        forms = source.prepacked = source.prepacked or {}
        if self.key not in forms and len(forms) >= MAX_FORMS:
            return None
        uses = forms[self.key] = forms.get(self.key, 0) + 1
        if uses < 2 or uses & (uses - 1):  # powers of two, so that a refusal costs little
            return None
        is_pinned = getattr(source, "is_pinned", False)
        replaces = (
            self.unpack is not None
            and self.nbytes >= MIN_REPLACED_BYTES
            and len(forms) == 1
            and type(source) is Memory
            and not is_pinned
            and uses >= BACKOFF ** getattr(source, "unpacks", 0)
        )
        budget = max(source.pool.used_bytes // COPIES_SHARE, MIN_COPIES_BYTES)
        if not (replaces or is_pinned or _copied_bytes() + self.nbytes <= budget):
            return None
        with suppress(OutOfMemoryError):  # it only saves time
            packed = source.pool.allocate(self.nbytes)
            pack_into(packed)
            forms[self.key] = packed
            if replaces:
                source.packed = packed, self.unpack, source.block.capacity
                source.__class__ = PackedMemory
                _found.clear()
                source.pool.discard(source)
                _holders.discard(source)
            else:
                _holders.add(source)
            return packed
        return None


class _Found(NamedTuple):
    """What the commands of a plan need for certain weights, of which most are only packed."""

    identities: list[int]
    slots: list[int]
    unread: list[int]
    held: list[Memory]
    others: list[tuple[int, Prepack]]
    """Those that must be looked up at each run, with their first slots."""
    watched: list[object]


_found: dict[Prepacks, _Found] = {}
"""Emptied whenever a weight is packed in place or unpacked. An entry dies with its weights."""


class Prepacks:
    """The `Prepack`s of one plan."""

    def __init__(self, commands: Sequence[Prepack]) -> None:
        self._commands = commands
        self._pick = itemgetter(*[each.input for each in commands], commands[0].input)

    def look_up(
        self, inputs: list[Any], arena: int, pack: Callable[[Prepack, Memory, Memory], None]
    ) -> tuple[list[Any], list[int], list[Any]]:
        """The inputs, with 0 for those that are not read; the commands' slots; and their memory."""
        identities = [*map(id, self._pick(inputs))]
        if (found := _found.get(self)) is None or found.identities != identities:
            if len(_found) >= MAX_REMEMBERED_PLANS:
                _found.clear()
            found = _found[self] = self._find(inputs, identities)
        given, slots, held = inputs.copy(), found.slots.copy(), list[Any]([found.held])
        for position in found.unread:
            given[position] = 0
        for slot, each in found.others:
            source = inputs[each.input]
            packed = source.prepacked and source.prepacked.get(each.key)
            if type(packed) is not Memory:
                packed = each.use(source, partial(pack, each, source))
            if packed is not None:
                slots[slot] = packed.address
                held.append(packed)
                if each.unpack:
                    given[each.input] = 0
            elif each.arena_offset >= 0:
                slots[slot : slot + 2] = arena + each.arena_offset, each.tasks
        return given, slots, held

    def _find(self, inputs: list[Any], identities: list[int]) -> _Found:
        found = _Found(identities, [0, 0] * len(self._commands), [], [], [], [])
        for number, each in enumerate(self._commands):
            source = inputs[each.input]
            forms = source.prepacked if type(source) is PackedMemory and each.unpack else None
            if type(packed := forms and forms.get(each.key)) is Memory:
                found.slots[2 * number] = packed.address
                found.unread.append(each.input)
                found.held.append(packed)
                # A callback written in Python could swallow Ctrl-C. This one gives `pop` a default.
                found.watched.append(ref(source, partial(_found.pop, self)))
            else:
                found.others.append((2 * number, each))
        return found


class PackedMemory(Memory):
    """Holds its bytes only in a packed form. Asking for its address or its block unpacks them."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        if name in ("address", "block"):
            with LOCK:
                if type(self) is PackedMemory:  # or another thread was quicker
                    self._unpack()
        return object.__getattribute__(self, name)

    def _unpack(self) -> None:
        packed, unpack, capacity = self.packed
        plain, unpacks = self.pool.allocate(capacity), getattr(self, "unpacks", 0) + 1
        unpack(packed.block.owner, plain.block.owner)
        _found.clear()
        # With no call from here on, at which Ctrl-C could arrive.
        self.__del__, plain.__del__ = plain.__del__, object
        self.block, self.address = plain.block, plain.address
        self.packed, self.prepacked, self.unpacks = None, None, unpacks
        self.__class__ = Memory  # type: ignore[assignment]


def _copied_bytes() -> int:
    forms = (form for each in _holders for form in (each.prepacked or {}).values())
    return sum(form.block.capacity for form in forms if type(form) is Memory)


def clear_prepack_cache() -> None:
    for memory in list(_holders):
        memory.prepacked = None
    _holders.clear()
