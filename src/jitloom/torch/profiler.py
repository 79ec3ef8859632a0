"""Annotations for PyTorch's profiler, as no-ops. jitloom's own is `jitloom.profile`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from jitloom.torch._compat.absent import publish_module


@contextmanager
def record_function(name: str, args: str | None = None) -> Iterator[None]:
    """A block or a decorator that only labels, so that kernels still fuse across its ends."""
    yield


publish_module(globals())
