"""The instruction sets that a library can be built for, and how it tells that they are there."""

from __future__ import annotations

import platform
from dataclasses import replace

from jitloom._engine.backends.cpu import host
from jitloom._engine.backends.cpu.host import InstructionSet

_X86 = {
    "baseline": host.BASELINE,
    "avx2": host.AVX2,
    "avx512": replace(host.AVX512, extensions=("AVX2",)),
    "avx512_vnni": replace(host.AVX512, extensions=("AVX2", "AVX512VNNI")),
    "avx512_bf16": host.AVX512,
}
_ARM = {
    "neon": replace(host.NEON, extensions=()),
    "neon_dotprod": replace(host.NEON, extensions=("ASIMDDP",)),
    "neon_bf16": host.NEON,
}
_OTHERS = {"baseline": host.BASELINE}
NAMED = {"x86_64": _X86, "aarch64": _ARM}.get(platform.machine(), _OTHERS)

_YMM, _ZMM = 0x06, 0xE6
"""The bits of XCR0 that say that the system saves these registers."""
FEATURE_TESTS = {
    "FMA": f"has_cpuid(1, 0, ECX, 12, {_YMM})",
    "F16C": f"has_cpuid(1, 0, ECX, 29, {_YMM})",
    "AVX2": f"has_cpuid(7, 0, EBX, 5, {_YMM})",
    "AVX512F": f"has_cpuid(7, 0, EBX, 16, {_ZMM})",
    "AVX512DQ": f"has_cpuid(7, 0, EBX, 17, {_ZMM})",
    "AVX512BW": f"has_cpuid(7, 0, EBX, 30, {_ZMM})",
    "AVX512VL": f"has_cpuid(7, 0, EBX, 31, {_ZMM})",
    "AVX512VNNI": f"has_cpuid(7, 0, ECX, 11, {_ZMM})",
    "AVX512BF16": f"has_cpuid(7, 1, EAX, 5, {_ZMM})",
    "ASIMDDP": "HAS_HWCAP(AT_HWCAP, 20)",
    "BF16": "HAS_HWCAP(AT_HWCAP2, 14)",
}
"""A condition in C for each of `features`."""


def instruction_set_named(name: str | None) -> InstructionSet:
    if name is not None and name not in NAMED:
        raise ValueError(
            f"export builds for the instruction sets {', '.join(NAMED)} here, but got {name!r}."
        )
    return host.instruction_set() if name is None else NAMED[name]


def name_of(target: InstructionSet) -> str:
    return next((name for name, each in NAMED.items() if each == target), target.name)


def features(target: InstructionSet) -> set[str]:
    return {*target.extensions, *[flag.removeprefix("-m").upper() for flag in target.flags]}
