"""Lets the ranks on a host do once what several of them ask for, though none knows who will."""

from __future__ import annotations

import fcntl
import os
import tempfile
import threading
from collections import Counter
from collections.abc import Callable
from hashlib import blake2b
from typing import Any

import numpy as np

SLOTS = 1 << 16
"""Two names in one slot only make some work be done twice."""


class Ledger:
    """A sparse file with a slot for each name, which holds the request that was served last."""

    def __init__(self, host: Any) -> None:
        """Every rank of the communicator `host` opens the file, which then loses its name."""
        with tempfile.NamedTemporaryFile(prefix="jitloom-") as own:
            self._file = os.open(host.bcast(own.name), os.O_RDWR)
            host.Barrier()
        self._asked: Counter[tuple[str, int]] = Counter()
        self._lock = threading.Lock()

    def once(self, name: str, turn: int, work: Callable[[], None]) -> None:
        """Do `work`, or wait for the rank that has made the same request first.

        Requests are the same if they are a rank's nth for `name` since the job's `turn`.
        """
        key = int.from_bytes(blake2b(os.fsencode(name), digest_size=7).digest())
        with self._lock:
            self._asked[name, turn] += 1
            request = np.array([key, turn, self._asked[name, turn]], np.int64)
            size, offset = request.nbytes, key % SLOTS * request.nbytes
            fcntl.lockf(self._file, fcntl.LOCK_EX, size, offset)
            try:
                served = np.frombuffer(os.pread(self._file, size, offset), np.int64).tolist()
                if served[:1] != [key] or served < request.tolist():
                    work()
                    os.pwrite(self._file, request.tobytes(), offset)
            finally:
                fcntl.lockf(self._file, fcntl.LOCK_UN, size, offset)
