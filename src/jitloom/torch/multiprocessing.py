"""Python's `multiprocessing`. A tensor that is sent to another process is copied."""

import multiprocessing
from typing import Any

from jitloom.torch._absent import absent

__all__ = [*multiprocessing.__all__, "set_sharing_strategy"]


def set_sharing_strategy(new_strategy: str) -> None:
    """Programs call this to save file descriptors, of which a tensor takes none here."""
    if new_strategy not in ("file_descriptor", "file_system"):
        raise ValueError(f"There is no sharing strategy {new_strategy!r}.")


def __getattr__(name: str) -> Any:
    return getattr(multiprocessing, name) if name in __all__ else absent(__name__)(name)
