"""Jittor's ways to count what is alive, to ask how much memory is in use, and to give it back."""

from __future__ import annotations

import os
from typing import NamedTuple

from jitloom._engine.backends import device_named, gpu_count
from jitloom._engine.backends.base import LOCK, Device
from jitloom._engine.ir.call import Call
from jitloom._engine.runtime.value import Value
from jitloom._engine.tensor.base import TensorBase
from jitloom._engine.tensor.context import PLACEMENT
from jitloom._engine.tensor.tape import GradNode, prune
from jitloom._jittor.log import LOG
from jitloom.insight._profile import MemoryProfile, live_instances


def liveness_info() -> dict[str, int]:
    """Counts of the Vars held, the arrays alive, and the ops pending or kept for a gradient."""
    found = live_instances(TensorBase, Value, GradNode)
    values = [x for x in found if isinstance(x, Value) and (x.call or hasattr(x, "memory"))]
    taped = [each for each in found if isinstance(each, GradNode) and any(each.outputs)]
    # An op that is both pending and taped is counted once, by the site that the two share.
    ops: set[object] = {(id(x.site), x.call) for x in values if isinstance(x.call, Call)}
    ops |= {(id(next(filter(None, each.outputs)).site), each.step) for each in taped}
    return {
        "hold_vars": sum(isinstance(each, TensorBase) for each in found),
        "lived_vars": sum(not value.type.weak for value in values),
        "lived_ops": len(ops),
    }


def number_of_hold_vars() -> int:
    """How many Vars the program holds."""
    return liveness_info()["hold_vars"]


def number_of_lived_vars() -> int:
    """How many arrays are alive, computed or pending."""
    return liveness_info()["lived_vars"]


def number_of_lived_ops() -> int:
    """How many ops are pending, or kept for a gradient."""
    return liveness_info()["lived_ops"]


def _devices() -> list[Device]:
    return list(dict.fromkeys([device_named("cpu"), PLACEMENT.device]))


def display_memory_info() -> None:
    """Log the counts of `liveness_info`, and the bytes used and cached on each device."""
    lines = [", ".join(f"{name}: {count}" for name, count in liveness_info().items())]
    for pool in dict.fromkeys(device.pool for device in _devices()):
        lines.append(
            f"{pool.name}: {pool.used_bytes:,} bytes used, {pool.idle_bytes:,} cached, "
            f"{pool.peak_bytes:,} at the peak"
        )
    LOG.i("\n".join(["Memory", *lines]))


def gc() -> None:
    """Give the cached memory of the host and the current device back to the system."""
    with LOCK:
        for device in _devices():
            device.release_cache()


def clean_graph() -> None:
    """Drop the autograd nodes that lead to no live Var. Every gradient stays as it is."""
    with LOCK:
        prune(x._grad_fn for x in live_instances(TensorBase) if hasattr(x, "_grad_fn"))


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
