"""Prepacking: a call's operand is packed by a kernel of its own, and a weight's copy is cached.

The cache lies in the weight's `Memory.prepacked`, so it lasts until that is overwritten or freed.
"""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakSet

from jitloom._engine.backends.cpu.launch import Prepackable
from jitloom._engine.backends.memory import Memory
from jitloom._engine.compiler.graph_passes.layout import Layouts
from jitloom._engine.errors import OutOfMemoryError
from jitloom._engine.ir.expr import hint
from jitloom._engine.ir.graph import Graph
from jitloom._engine.ir.node import ArrayType, Node, Stored

MAX_REPACKS = 3
MIN_CACHED_SIZE = 1 << 13
"""In elements. Fewer are packed sooner than they are looked up."""
MAX_CACHED_COPIES = 16
MAX_GROWTH = 11
"""All the packed copies of an array take at most this many times its own bytes."""

_holders: WeakSet[Memory] = WeakSet()


def prepack(graph: Graph) -> Graph:
    """Give packing its own kernel where the result serves many blocks, calls, rounds or runs."""
    packers, repeats = {}, Counter[object]()
    for node in graph.nodes:
        call = node.primitive
        if isinstance(call, Prepackable) and (found := call.prepack_call(node.dtype)):
            packers[node] = found
            repeats[found[0], node.args[1]] += call.repeats
    lasting = {
        input.node for input in graph.inputs if not input.donated and input.is_invariant is None
    }
    layouts = Layouts(graph.inputs)

    def pays(node: Node) -> bool:
        (pack, size), source = packers[node], node.args[1]
        is_weight = isinstance(source.primitive, Stored) and source.args[0] in lasting
        is_repeated = repeats[pack, source] > MAX_REPACKS or layouts.is_invariant(source)
        return is_repeated or (is_weight and hint(size) >= MIN_CACHED_SIZE)

    chosen = set(filter(pays, packers))

    def rule(node: Node, old: Node) -> Node:
        if old not in chosen:
            return node
        pack, size = packers[old]
        packed = Node(pack, node.args[1:], ArrayType([size], node.dtype))
        return Node(node.primitive, (*node.args, packed), node.type)

    return graph.rewritten(rule) if chosen else graph


class Prepack(NamedTuple):
    """A command that packs one of its plan's inputs."""

    input: int
    key: str
    """Equal only for commands that make the same bytes of the same array."""
    nbytes: int
    tasks: int
    arena_offset: int
    """Where the copy goes if it is not cached."""

    def look_up(self, source: Memory, arena: int, fresh: list[Memory | None]) -> tuple[int, int]:
        """The copy's address, and the tasks that must run to fill it.

        It is cached from the second request on. Until the run has ended, such memory is only in
        `fresh`; see `cache_copies`.
        """
        known = source.prepacked
        if known is not None and (memory := known.get(self.key)) is not None:
            fresh.append(None)
            return memory.address, 0
        memory = None
        if known is None:
            known = source.prepacked = {}
        if self.key in known:
            held = sum(each.block.capacity for each in known.values() if each)
            if held + self.nbytes <= MAX_GROWTH * source.block.capacity:
                with suppress(OutOfMemoryError):  # the cache only saves time
                    memory = source.pool.allocate(self.nbytes)
        elif len(known) < MAX_CACHED_COPIES:
            known[self.key] = None
        fresh.append(memory)
        return arena + self.arena_offset if memory is None else memory.address, self.tasks


def cache_copies(prepacks: list[Prepack], inputs: list[Memory], fresh: list[Memory | None]) -> None:
    for each, memory in zip(prepacks, fresh, strict=True):
        source = inputs[each.input]
        if memory is not None and source.prepacked is not None:
            source.prepacked[each.key] = memory
            _holders.add(source)


def clear_prepack_cache() -> None:
    for memory in list(_holders):
        memory.prepacked = None
    _holders.clear()
