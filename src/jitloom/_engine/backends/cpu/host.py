"""What this processor offers."""

from __future__ import annotations

import ctypes
import os
import platform
import sys
import warnings
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from jitloom._engine.backends.host import usable_cpus
from jitloom._engine.purity import pure


@dataclass(frozen=True)
class InstructionSet:
    name: str
    lanes: int
    """The float32 elements in a vector register."""
    registers: int
    flags: tuple[str, ...]
    extensions: tuple[str, ...] = ()
    """Optional features that a micro-kernel can use, by NumPy's names or else Linux's."""


AVX512 = InstructionSet(
    "avx512",
    16,
    32,
    ("-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mfma", "-mf16c"),
    extensions=("AVX2", "AVX512BF16", "AVX512VNNI"),
)
AVX2 = InstructionSet("avx2", 8, 16, ("-mavx2", "-mfma", "-mf16c"), extensions=("AVX2",))
NEON = InstructionSet("neon", 4, 32, (), extensions=("ASIMDDP", "BF16"))
BASELINE = InstructionSet("baseline", 4, 16, ())

AT_HWCAP2, HWCAP2_BF16 = 26, 1 << 14


_chosen: list[InstructionSet] = []


@cache
def instruction_set() -> InstructionSet:
    """The one that plans are made for."""
    return _chosen[0] if _chosen else host_instruction_set()


def cross_compile_for(target: InstructionSet) -> None:
    """For the whole of a process that has made no plan yet, since much is cached."""
    _chosen.append(target)
    assert instruction_set() is target


def host_instruction_set() -> InstructionSet:
    """Kernels name their features rather than say "native", so a cache can serve several hosts."""
    features = getattr(np._core._multiarray_umath, "__cpu_features__", {})  # type: ignore[attr-defined]
    if platform.machine().lower() in ("aarch64", "arm64"):
        has_bfdot = sys.platform == "linux" and ctypes.CDLL(None).getauxval(AT_HWCAP2) & HWCAP2_BF16
        features = features | {"BF16": has_bfdot}
        return replace(NEON, extensions=tuple(filter(features.get, NEON.extensions)))
    if features.get("AVX512_SKX"):
        return replace(AVX512, extensions=tuple(filter(features.get, AVX512.extensions)))
    return AVX2 if all(map(features.get, ("AVX2", "FMA3", "F16C"))) else BASELINE


@cache
@pure
def thread_count() -> int:
    setting = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if setting.isdecimal() and int(setting) > 0:
        return int(setting)
    if setting:
        warnings.warn(f"OMP_NUM_THREADS={setting} is no positive number; ignored.", stacklevel=2)
    return usable_cpus()
