"""Python's `multiprocessing`. A tensor that is sent to another process moves to shared memory."""

import multiprocessing
import resource
from typing import Any

from jitloom.torch._compat.absent import absent

__all__ = [*multiprocessing.__all__, "get_sharing_strategy", "set_sharing_strategy"]

_CHOSEN = {"strategy": "file_descriptor"}


def get_sharing_strategy() -> str:
    return _CHOSEN["strategy"]


def set_sharing_strategy(new_strategy: str) -> None:
    """Each shared storage takes a descriptor. "file_system" raises the limit on those instead."""
    if new_strategy not in ("file_descriptor", "file_system"):
        raise ValueError(f"There is no sharing strategy {new_strategy!r}.")
    _CHOSEN["strategy"] = new_strategy
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if new_strategy == "file_system" and most != resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def __getattr__(name: str) -> Any:
    return getattr(multiprocessing, name) if name in __all__ else absent(__name__)(name)
