"""Ways to look inside: what a flush would run, what running it cost, and where a NaN came from."""

from jitloom._pickle_paths import set_public_module as _set_public_module
from jitloom.insight._explain import Explanation, KernelReport, explain
from jitloom.insight._nan import NanError, detect_nan
from jitloom.insight._profile import (
    KernelProfile,
    LineMemory,
    MemoryProfile,
    Profile,
    Stats,
    profile,
    profile_memory,
    stats,
)

__all__ = [
    "Explanation",
    "KernelProfile",
    "KernelReport",
    "LineMemory",
    "MemoryProfile",
    "NanError",
    "Profile",
    "Stats",
    "detect_nan",
    "explain",
    "profile",
    "profile_memory",
    "stats",
]
_set_public_module(globals())
