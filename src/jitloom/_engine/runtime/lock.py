"""The one lock under which threads flush, and write to arrays."""

from __future__ import annotations

import os
import threading

LOCK = threading.RLock()
os.register_at_fork(
    before=LOCK.acquire,
    after_in_parent=LOCK.release,
    after_in_child=LOCK._at_fork_reinit,  # type: ignore[attr-defined]
)
