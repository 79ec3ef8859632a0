"""Choosing among attention kernels. jitloom compiles its own, whichever is asked for."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from contextlib import contextmanager

from jitloom.torch._compat.absent import publish_module


class SDPBackend(enum.Enum):
    MATH, FLASH_ATTENTION, EFFICIENT_ATTENTION, CUDNN_ATTENTION, OVERRIDEABLE = range(5)


@contextmanager
def sdpa_kernel(
    backends: SDPBackend | list[SDPBackend], set_priority: bool = False
) -> Iterator[None]:
    """The kernels differ in speed only, so the choice changes nothing here."""
    for backend in backends if isinstance(backends, list) else [backends]:
        if not isinstance(backend, SDPBackend):
            raise TypeError(f"sdpa_kernel takes members of SDPBackend, but got {backend!r}.")
    yield


publish_module(globals())
