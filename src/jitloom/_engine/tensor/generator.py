"""Random state: a key, and how many numbers of its stream have been handed out."""

from __future__ import annotations

import hashlib
import os

from jitloom._engine.backends.base import LOCK
from jitloom._engine.ir.capture import capturing, refuse_capture
from jitloom._engine.purity import intrinsic


@intrinsic
class Generator:
    def __init__(self, seed: int | None = None) -> None:
        self.reseed(int.from_bytes(os.urandom(4)) if seed is None else seed)

    def reseed(self, seed: int) -> None:
        refuse_capture("it seeds a random stream")
        self.seed = seed
        self.key = int.from_bytes(hashlib.sha256(str(seed).encode()).digest()[:8], signed=True)
        self.offset = 0

    def take(self, count: int) -> tuple[int, int]:
        """Reserve `count` numbers, and return the key and the position of the first."""
        if recorder := capturing():
            return recorder.draw(self, count)  # type: ignore[no-any-return]
        with LOCK:  # which a replay holds from reading the offset until it moves it on
            self.offset += count
            return self.key, self.offset - count


GENERATOR = Generator()
