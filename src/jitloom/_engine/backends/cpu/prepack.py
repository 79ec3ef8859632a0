"""Prepacking: a call's operand is packed by a kernel of its own, and a weight stays packed.

From its second use on, the packed form takes the place of a weight's plain bytes, which come back
when anyone asks for them. Where both are needed, it is a copy, within a budget for all copies.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakSet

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
                source.pool.discard(source)
                _holders.discard(source)
            else:
                _holders.add(source)
            return packed
        return None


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
