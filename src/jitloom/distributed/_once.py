"""Do once on each host what several of its ranks ask for, though none knows which of them will.

The host's shared file has a slot for each name, which holds the request that was served last.
"""

from __future__ import annotations

import fcntl
import os
import threading
from collections import Counter
from collections.abc import Callable
from hashlib import blake2b

import numpy as np

from jitloom._engine.backends.world import WORLD

SLOTS = 1 << 16
"""Two names in one slot only make some work be done twice."""

_REQUESTS: Counter[tuple[str, int]] = Counter()
_LOCK = threading.Lock()


def run_once(name: str, sequence_number: int, work: Callable[[], None]) -> None:
    """Do `work`, or wait for the rank that has made the same request first.

    Requests are the same if they are a rank's nth for `name` after that many collectives.
    """
    key = int.from_bytes(blake2b(os.fsencode(name), digest_size=7).digest())
    with _LOCK:
        _REQUESTS[name, sequence_number] += 1
        request = np.array([key, sequence_number, _REQUESTS[name, sequence_number]], np.int64)
        file, size, offset = WORLD.host_file, request.nbytes, key % SLOTS * request.nbytes
        fcntl.lockf(file, fcntl.LOCK_EX, size, offset)
        try:
            served = np.frombuffer(os.pread(file, size, offset), np.int64).tolist()
            if served[:1] != [key] or served < request.tolist():
                work()
                os.pwrite(file, request.tobytes(), offset)
        finally:
            fcntl.lockf(file, fcntl.LOCK_UN, size, offset)
