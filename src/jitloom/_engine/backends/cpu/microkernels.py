"""The table of GEMM micro-kernels. All share microkernel.h, and differ in one instruction."""

from __future__ import annotations

from dataclasses import dataclass

from jitloom._engine.backends.cpu.host import instruction_set
from jitloom._engine.ir.dtypes import BFLOAT16, FLOAT32, FLOAT64, DType


@dataclass(frozen=True)
class MicroKernel:
    lhs: DType
    rhs: DType
    accumulator: DType
    extension: str | None
    """What it needs of `InstructionSet.extensions`."""
    multiply_add: str
    """The macro of base.h that gives `a * b + c` for vectors, as a dot product in each lane."""

    @property
    def k_group(self) -> int:
        """How many consecutive elements of K share a lane, and so make one step."""
        return self.accumulator.itemsize // self.lhs.itemsize


MICROKERNELS = (
    MicroKernel(BFLOAT16, BFLOAT16, FLOAT32, "AVX512BF16", "VDPBF16PS"),
    MicroKernel(FLOAT32, FLOAT32, FLOAT32, None, "FMA_f32"),
    MicroKernel(FLOAT64, FLOAT64, FLOAT64, None, "FMA_f64"),
)
"""Of rows with the same types, the fastest comes first."""


def select_microkernel(lhs: DType, rhs: DType, accumulator: DType) -> MicroKernel:
    """The host's best for these types, or else the one for factors widened to the accumulator's."""
    available = None, *instruction_set().extensions
    return next(
        kernel
        for types in ((lhs, rhs, accumulator), (accumulator,) * 3)
        for kernel in MICROKERNELS
        if (kernel.lhs, kernel.rhs, kernel.accumulator) == types and kernel.extension in available
    )
