"""The table of GEMM micro-kernels. Rows differ in one instruction.

Those for floats share microkernel.h, and those for bytes quantized_gemm.h.
"""

from __future__ import annotations

from dataclasses import dataclass

from jitloom._engine.backends.cpu.host import instruction_set
from jitloom._engine.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT8, INT32, UINT8, DType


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

    @property
    def widens_rhs(self) -> bool:
        """Whether the rhs alone has 16 bits, which it keeps until it is in a register."""
        return self.rhs.itemsize < self.lhs.itemsize


MICROKERNELS = (
    MicroKernel(BFLOAT16, BFLOAT16, FLOAT32, "AVX512BF16", "VDPBF16PS"),
    MicroKernel(BFLOAT16, BFLOAT16, FLOAT32, "BF16", "BFDOT"),
    MicroKernel(FLOAT32, BFLOAT16, FLOAT32, None, "FMA_f32"),
    MicroKernel(FLOAT32, FLOAT16, FLOAT32, None, "FMA_f32"),
    MicroKernel(FLOAT32, FLOAT32, FLOAT32, None, "FMA_f32"),
    MicroKernel(FLOAT64, FLOAT64, FLOAT64, None, "FMA_f64"),
    MicroKernel(INT8, UINT8, INT32, "AVX512VNNI", "VPDPBUSD"),
    MicroKernel(INT8, UINT8, INT32, "AVX2", "DOT_BY_VPMADDWD"),
    MicroKernel(INT8, INT8, INT32, "ASIMDDP", "SDOT"),
    MicroKernel(INT8, INT8, INT32, None, "DOT_OF_BYTES"),
)
"""Of rows with the same types, the fastest comes first."""


def select_microkernel(lhs: DType, rhs: DType, accumulator: DType) -> MicroKernel:
    """The host's best for these types, or else for a widened lhs, or for both widened."""
    available = None, *instruction_set().extensions
    return next(
        kernel
        for types in ((lhs, rhs), (accumulator, rhs), (accumulator, accumulator))
        for kernel in MICROKERNELS
        if (kernel.lhs, kernel.rhs, kernel.accumulator) == (*types, accumulator)
        and kernel.extension in available
    )


def select_byte_microkernel() -> MicroKernel:
    """The host's best for signed bytes times bytes of whichever kind it prefers."""
    available = None, *instruction_set().extensions
    return next(each for each in MICROKERNELS if each.lhs is INT8 and each.extension in available)
