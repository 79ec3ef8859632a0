"""The devices, compilers and vector widths that programs run on. A process takes one for life."""

import importlib.util
import os
from pathlib import Path
from typing import NamedTuple

import jitloom as jt
from fuzzing import sanitizers
from jitloom._engine.backends.cpu import host, toolchain
from jitloom._engine.runtime import flush, regions


def force_regions(patch):
    """Cut each flush at any repeated op, as in a long loop, and run some regions as single ops."""
    patch(flush, "MIN_CALLS", 0)
    for name in ("MAX_CALLS", "MIN_LOOP", "MAX_ROUND"):
        patch(regions, name, 0)
    patch(regions, "token", lambda value: getattr(value.call, "op", None))
    patch(regions.FlushSite, "cold_regions", lambda _, regions: set(regions[1::3]))


class Setup(NamedTuple):
    device: str = "cpu"
    flags: tuple[str, ...] = ()
    """They follow the product's own. Without optimisation, compiling takes a third of the time."""
    instructions: host.InstructionSet | None = None
    uses_clang: bool = False
    in_regions: bool = False
    """Whether each flush is cut wherever a call repeats."""

    @property
    def is_sanitized(self):
        return sanitizers.FLAGS[0] in self.flags

    def environment(self):
        """For the process that takes it, or None if this machine lacks what it needs."""
        if self.uses_clang:
            zig = importlib.util.find_spec("ziglang")
            return zig and {"CC": f"'{Path(zig.origin).with_name('zig')}' cc"}
        return sanitizers.environment() if self.is_sanitized else {}

    def take(self):
        assert self.environment().items() <= os.environ.items()
        toolchain.FLAGS += self.flags
        if self.instructions:
            host.BASELINE = host.AVX2 = host.AVX512 = host.NEON = self.instructions
        if self.is_sanitized:
            sanitizers.expose_buffers(setattr)
        if self.in_regions:
            force_regions(setattr)
        jt.flags.device = self.device


# Without flags, the compiler builds vectors of any width from what every processor has.
NARROW = host.InstructionSet("4 lanes", 4, 32, ())
WIDE = host.InstructionSet("16 lanes", 16, 32, ())

SETUPS = {
    "reference": Setup("reference"),
    "cpu": Setup(),
    "cpu-O0": Setup(flags=("-O0",)),
    "16-lanes-O0": Setup(flags=("-O0",), instructions=WIDE),
    "regions-O0": Setup(flags=("-O0",), in_regions=True),
    "clang": Setup(uses_clang=True),
    # Masked loads and stores are out of a sanitizer's sight, and 4 lanes have none.
    "sanitized": Setup(flags=("-O1", *sanitizers.FLAGS), instructions=NARROW),
}
