"""One worker's line to its parent: a pipe for messages, and shared memory for their arrays."""

from __future__ import annotations

import mmap
import pickle
from multiprocessing.connection import Connection
from typing import Any

from jitloom._data.failures import Failure


class Channel:
    """Made before the fork. The memory has no name, so nothing is left behind by a crash.

    Its pages cost nothing until they are written. An array that finds no room takes the pipe.
    No more than `slots` messages may be waiting at a time.
    """

    def __init__(self, size: int, slots: int) -> None:
        self._slots, self._slot_size = slots, max(size // slots, 1)
        self._memory = mmap.mmap(-1, slots * self._slot_size)
        self._count = 0

    def send(self, pipe: Connection, message: Any) -> None:
        try:
            packed = self._pack(message)
        except Exception as error:  # it cannot be pickled, or holds an array that fails to compute
            packed = self._pack(Failure(error))
        pipe.send(packed)
        self._count += 1

    def _pack(self, message: Any) -> tuple[bytes, list[tuple[int, int]]]:
        free = self._count % self._slots * self._slot_size
        end = free + self._slot_size
        spans: list[tuple[int, int]] = []

        def stays_in_band(buffer: pickle.PickleBuffer) -> bool:
            nonlocal free
            raw = buffer.raw()
            if free + raw.nbytes > end:
                return True
            spans.append((free, free + raw.nbytes))
            self._memory[free : free + raw.nbytes] = raw
            free += raw.nbytes
            return False

        return pickle.dumps(message, protocol=5, buffer_callback=stays_in_band), spans

    def receive(self, pipe: Connection) -> tuple[bytes, list[bytearray]]:
        """A pickle and its buffers. Raises `EOFError` or `OSError` if the worker has gone."""
        payload, spans = pipe.recv()
        with memoryview(self._memory) as memory:
            buffers = [bytearray(memory[start:end]) for start, end in spans]
        return payload, buffers

    def close(self) -> None:
        self._memory.close()
