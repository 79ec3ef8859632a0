"""Process-wide switches that devices read."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import NamedTuple

from jitloom._engine.purity import opaque


class KernelTiming(NamedTuple):
    name: str
    source: str
    nanoseconds: int
    bytes_read: int
    bytes_written: int
    operations: int


@opaque
@dataclass(slots=True)
class Settings:
    allow_tf32: bool = False
    """Whether a GPU may round the operands of a float32 contraction to 10 bits of fraction."""
    cudnn_allow_tf32: bool = True
    """It takes the place of `allow_tf32` in PyTorch's convolutions."""
    deterministic: bool = False
    """Whether a GPU must give the same bits in each run, however slowly. The CPU always does."""
    cudnn_deterministic: bool = False
    """The same for convolutions alone."""
    cudnn_workspace_ratio: float | None = None
    """The share of a GPU's memory that a convolution should at most take as scratch."""
    allow_winograd: bool = True
    """Whether the CPU may run a 3x3 convolution with fewer multiplications and other roundings."""
    debug_passes: str = os.environ.get("JITLOOM_DEBUG_PASSES", "")
    """What the compiler times, prints, verifies and skips; see `pipeline.parse_options`."""
    observer: Callable[[list[KernelTiming]], None] | None = field(default=None, compare=False)
    """If set, each run is timed kernel by kernel and reported to it."""
    plan_key: tuple[object, ...] = field(init=False, compare=False)
    """The compared settings, on which a plan depends. Every run reads it, so it is precomputed."""

    def __setattr__(self, name: str, value: object) -> None:
        if name == "debug_passes" and value != "":
            from jitloom._engine.compiler.pipeline import parse_options  # noqa: PLC0415 - slow

            parse_options(value)
        object.__setattr__(self, name, value)
        key = [getattr(self, each.name, False) for each in fields(self) if each.compare]
        object.__setattr__(self, "plan_key", tuple(key))


SETTINGS = Settings()
