"""Plans on another library's OpenMP threads, so that two pools never fight for the cores."""

from __future__ import annotations

import ctypes
import struct

from jitloom._engine.backends.cpu.runner import Runner

_SET_TEAM = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p, *[ctypes.c_void_p] * 2)
_TEAM = struct.Struct("Pq")
"""The `team_t` of runner.c."""


def parallel_entry(library: str) -> int:
    """The address of `GOMP_parallel` in a library's dependencies, or 0. LLVM has it too."""
    entry = getattr(ctypes.CDLL(library), "GOMP_parallel", 0)
    return ctypes.cast(entry, ctypes.c_void_p).value or 0


def set_team(runner: Runner, entry: int = 0, threads: int = 0) -> None:
    """For the runs that follow, while `LOCK` is held. The defaults bring back the runner's pool."""
    if runner.entry is not None:
        _SET_TEAM(runner.entry)(None, _TEAM.pack(entry, threads), None, None)
