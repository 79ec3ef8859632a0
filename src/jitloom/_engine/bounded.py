"""A mapping that forgets its oldest entries, so that no cache grows without end."""

from itertools import islice
from typing import TypeVar

from jitloom._engine.purity import opaque

K = TypeVar("K")
V = TypeVar("V")


@opaque
class BoundedCache(dict[K, V]):
    """Reads are plain dict reads, because they are on the hot path; only `put` pays."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity

    def put(self, key: K, value: V) -> V:
        if len(self) >= self.capacity:
            for old in list(islice(self, self.capacity // 4 + 1)):
                self.pop(old, None)
        self[key] = value
        return value
