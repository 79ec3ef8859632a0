"""Jittor's ways to ask about memory: the totals, and the peak while a flag is set."""

from __future__ import annotations

import os
from typing import NamedTuple

from jitloom._engine.backends import device_named, gpu_count
from jitloom._engine.tensor.mode import PLACEMENT
from jitloom.insight._log import LOG
from jitloom.insight._peak_memory import MemoryProfile


class MemInfo(NamedTuple):
    """In bytes. What is used counts jitloom's arrays, and the blocks that it has cached."""

    total_cpu_ram: int
    total_cuda_ram: int
    total_cpu_used: int
    total_cuda_used: int


def get_mem_info() -> MemInfo:
    """How much memory the host and the GPU have, and how much of it jitloom holds."""

    def used(device: str) -> int:
        pool = device_named(device).pool
        return pool.used_bytes + pool.idle_bytes

    host_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if not gpu_count():
        return MemInfo(host_bytes, 0, used("cpu"), 0)
    from jitloom._engine.backends.cuda.driver import driver  # noqa: PLC0415 - only with a GPU

    return MemInfo(host_bytes, driver().cuMemGetInfo()[1], used("cpu"), used("cuda"))


class PeakRecorder:
    """Behind `flags.profile_memory_enable`. Each time that it is enabled, it starts afresh."""

    def __init__(self) -> None:
        self.profile: MemoryProfile | None = None
        self._enabled = 0

    @property
    def enabled(self) -> int:
        return self._enabled

    @enabled.setter
    def enabled(self, wanted: int) -> None:
        if wanted and not self._enabled:
            self.profile = MemoryProfile(PLACEMENT.device)
        if self.profile is not None and bool(wanted) != bool(self._enabled):
            self.profile._enable(bool(wanted))
        self._enabled = wanted


PEAK_RECORDER = PeakRecorder()


def get_max_memory_info() -> str:
    """The table of `profile_memory`, for the time that `flags.profile_memory_enable` was set."""
    if PEAK_RECORDER.profile is None:
        raise RuntimeError("No peak has been recorded. Set flags.profile_memory_enable = 1 first.")
    return PEAK_RECORDER.profile.table(limit=None)


def display_max_memory_info() -> None:
    """Log `get_max_memory_info`."""
    LOG.i(get_max_memory_info())
