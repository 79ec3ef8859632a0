"""Launches, which are the commands of a CPU plan, and what its library calls have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, TypeAlias, cast
from weakref import WeakKeyDictionary

from jitloom._engine.backends.compiled import header
from jitloom._engine.backends.cpu.host import instruction_set
from jitloom._engine.backends.cpu.microkernels import MicroKernel, select_microkernel
from jitloom._engine.backends.kernel_cache import NAME, KernelSource
from jitloom._engine.compiler.codegen.simd import write_c
from jitloom._engine.compiler.codegen.writer import Argument, Shifted, decoded, short_name
from jitloom._engine.compiler.loop_passes.simd_schedule import SimdSchedule
from jitloom._engine.compiler.nest import Kernel, Nest
from jitloom._engine.compiler.terms import Apply, Buffer
from jitloom._engine.ir.dtypes import DType
from jitloom._engine.ir.expr import Axis, Index, hint, product
from jitloom._engine.ir.node import LibraryCall

TILE_M = 6
"""The rows of the GEMM micro-kernel's register tile."""
SIGNATURE = f"void {NAME}(const index_t *args, index_t begin, index_t end, void *scratch)"

LaunchArgument: TypeAlias = "Argument | KernelSource"
Strided = tuple[tuple[Index, Index], ...]
"""An extent and a stride for each axis, outermost first."""


@dataclass(frozen=True)
class Launch:
    """`source` defines a function of `SIGNATURE`, or an epilogue. The sizes may be symbolic."""

    source: KernelSource
    arguments: Sequence[LaunchArgument]
    """A `KernelSource` among them is passed as a function pointer."""
    tasks: Index
    work: Index
    """Roughly, in additions of one element. It decides how many threads are worth waking."""


_written: WeakKeyDictionary[SimdSchedule, Launch] = WeakKeyDictionary()


def nest_launch(kernel: Kernel) -> Launch:
    """Kernels that share a nest are written once."""
    schedule, nest = cast("SimdSchedule", kernel.schedule), cast("Nest", kernel.nest)
    if (launch := _written.get(schedule)) is None:
        text, arguments = write_c(schedule, NAME)
        source = KernelSource(text, vector_prelude(schedule.lanes, "cpu/vector_math.h"))
        cost = len(nest.loads) + sum(t.op.cost for t in nest.terms if isinstance(t, Apply)) + 2
        launch = _written[schedule] = Launch(source, arguments, schedule.tasks, nest.points * cost)
    own = [
        Shifted(kernel.own(each.buffer), each.elements) if isinstance(each, Shifted) else each
        for each in launch.arguments
    ]
    return Launch(launch.source, own, launch.tasks, launch.work)


@cache
def vector_prelude(lanes: int, *files: str) -> str:
    halved = f"#undef LANES\n#define LANES {lanes}\n#define WIDE_ELEMENTS\n"
    files = "cpu/base.h", "index.h", "scalar.h", "cpu/vector.h", *files
    return halved * (lanes != instruction_set().lanes) + header(*files)


def defines(**macros: object) -> str:
    return "".join(f"#define {key} {value}\n" for key, value in macros.items())


def calling(function: str, prelude: str) -> KernelSource:
    """The kernel that is `function` of `prelude`."""
    text = f"{SIGNATURE} {{\n    {function}(args, begin, end, scratch);\n}}\n"
    return KernelSource(text, prelude)


class CpuLibraryCall(LibraryCall, ABC):
    @abstractmethod
    def launch(self, reads: Sequence[Buffer], result: Buffer, epilogue: Launch | None) -> Launch:
        """With an `epilogue`, the result goes to it, and is not stored."""


class WeightUse(NamedTuple):
    is_repeated: bool
    """Whether packing pays within one run. If not, the result has no room in the arena."""
    is_alone: bool
    """Whether the plan needs no other form of the weight."""


Unpack: TypeAlias = Callable[[Sequence[int], Any, Any], None]
"""Takes a `Pack`'s integer arguments and the bytes of its result, and fills in its operand's."""


@dataclass(frozen=True, kw_only=True)
class Pack(CpuLibraryCall, ABC):
    """Packs one array, so that its result is valid until that array changes."""

    weight: WeightUse | None = None
    """Given if the array is an input that outlives the run."""

    @property
    @abstractmethod
    def size(self) -> Index:
        """Of the result, which has the dtype of its readers' results."""

    def inverse(self, size: Index) -> Unpack | None:
        """If the result has all the `size` elements of the array, and so can take its place."""
        return None


class Prepackable(CpuLibraryCall, ABC):
    """A call that packs its second operand as it goes, unless that is prepacked."""

    may_be_weight: bool = True
    """False if that operand is known to be data, such as an image."""

    @property
    @abstractmethod
    def repeats(self) -> int:
        """About how many times it would pack each element."""

    @abstractmethod
    def prepack_call(self) -> Pack | None:
        """Given its result as one more operand, this call gives the same bits, and does not read
        the plain one. That operand's address may also be 0, and is then ignored."""


def _tile_vectors() -> int:
    return 2 if instruction_set().registers == 16 else 4


def tile_n(dtype: DType) -> int:
    return _tile_vectors() * instruction_set().lanes * 4 // dtype.itemsize


@cache
def library_source(
    files: tuple[str, ...], function: str, kernel: MicroKernel | DType, **constants: int
) -> KernelSource:
    """A kernel that is `function` of `files`, which build on microkernel.h."""
    return calling(function, _library_prelude(files, kernel, constants))


@cache
def microkernel(kernel: MicroKernel | DType, stride: int = 1, min_rows: int = 2) -> KernelSource:
    """A `microkernel_t`; see `multiply_strip`. A prelude of its own has it compiled in parallel."""
    text = (
        f"void {NAME}(index_t rows, const strip_t *strip, const packed_t *panels, real *block)"
        " {\n"
        "    multiply_strip(LHS_STRIDE, MIN_ROWS, rows, strip, panels, block);\n}\n"
    )
    constants = {"LHS_STRIDE": stride, "MIN_ROWS": min_rows}
    return KernelSource(text, _library_prelude((), kernel, constants))


def _library_prelude(
    files: tuple[str, ...], kernel: MicroKernel | DType, constants: dict[str, int]
) -> str:
    library = header(*(f"cpu/{file}" for file in files))
    widens = isinstance(kernel, MicroKernel) and kernel.widens_rhs
    base = vector_prelude(instruction_set().lanes) if widens else header("cpu/base.h", "index.h")
    return base + microkernel_prelude(kernel, **constants) + library


def microkernel_prelude(kernel: MicroKernel | DType, **constants: int) -> str:
    """microkernel.h and the macros that it needs. A dtype stands for its own micro-kernel."""
    if isinstance(kernel, DType):
        kernel = select_microkernel(kernel, kernel, kernel)
    name = short_name(kernel.accumulator)
    macros = {
        "TILE_M": TILE_M,
        "TILE_VECTORS": _tile_vectors(),
        "real": f"{name}_t",
        "vec": f"native_{name}",
        "factor_t": f"{short_name(kernel.lhs)}_t",
        "rhs_t": f"{short_name(kernel.rhs)}_t",
        "packed_t": "rhs_t" if kernel.widens_rhs else "real",
        "WIDEN(x)": decoded("x", kernel.rhs) if kernel.widens_rhs else "(x)",
        "K_GROUP": kernel.k_group,
        "FMA": kernel.multiply_add,
        **constants,
    }
    return defines(**macros) + header("cpu/microkernel.h")


def output_arguments(result: Buffer, epilogue: Launch | None) -> list[LaunchArgument]:
    """The arguments that start an `output_t`."""
    return [0, epilogue.source] if epilogue else [result, 0]


def size_of(axes: Strided) -> Index:
    return product(extent for extent, _ in axes)


def is_dense(axes: Iterable[tuple[Index, Index]], size: Index) -> bool:
    """Whether these extents and strides reach each of `size` elements once."""
    covered: Index = 1
    for extent, stride in sorted(axes, key=lambda axis: hint(axis[1])):
        if stride != covered:
            return False
        covered *= extent
    return covered == size


def by_stride(axes: Sequence[Axis], strides: dict[Axis, Index]) -> list[Axis]:
    return sorted((a for a in axes if a.extent != 1), key=lambda a: -abs(hint(strides.get(a, 0))))


def strided(axes: Sequence[Axis], strides: dict[Axis, Index]) -> Strided:
    """Adjacent axes that are contiguous in memory become one."""
    merged: list[tuple[Index, Index]] = []
    for axis in axes:
        extent, stride = axis.extent, strides.get(axis, 0)
        if merged and merged[-1][1] == extent * stride:
            extent *= merged.pop()[0]
        merged.append((extent, stride))
    return tuple(merged)
