"""How a device describes itself to the passes, and the constants that tune them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from jitloom._engine.compiler.graph_passes.contraction import Contraction
from jitloom._engine.compiler.graph_passes.layout import Layouts
from jitloom._engine.compiler.graph_passes.quantized import QuantizedProduct
from jitloom._engine.ir.expr import Index, hint
from jitloom._engine.ir.graph import Graph
from jitloom._engine.ir.node import Node


class ReductionShape(NamedTuple):
    rows: Index
    length: Index
    along_memory: bool
    footprint: int
    """The elements of the largest array that it reads."""

    @property
    def streams(self) -> bool:
        """Whether it reads about as many elements as it combines, rather than reusing a few."""
        return 4 * self.footprint >= hint(self.rows * self.length)


def _unclaimed(node: Node, layouts: Layouts) -> None:
    return None


@dataclass(eq=False, kw_only=True)
class Target:
    """Costs are in additions, and points are iterations of a whole nest."""

    lanes: int
    """How many adjacent elements are best processed together."""
    recompute_limit: int
    """The cost from which a value with several readers is stored."""
    claim: Callable[[Contraction, Layouts], Node | None] = field(repr=False)
    """The contraction's result in terms of library calls, or None to leave it to a loop nest."""
    reduction_splits: Callable[[ReductionShape], int] = field(repr=False)
    """It must not depend on the number of threads, or the result would."""
    claim_row_op: Callable[[Node, Layouts], Node | None] = field(default=_unclaimed, repr=False)
    """As `claim`, for an op along rows. One that is left gets its operand in row-major order."""
    claim_quantized: Callable[[QuantizedProduct, Layouts], Node | None] | None = field(
        default=None, repr=False
    )
    """As `claim`, for a device that multiplies bytes without a decoded copy."""
    graph_passes: Mapping[str, Callable[[Graph], Graph]] = field(default_factory=dict, repr=False)
    """The device's own passes over its library calls, by their names in `PASSES`."""

    # Graph passes
    sparse_ratio: int = 8  # a scatter stays one if the gather would visit this many times more
    min_padded_reads: int = 32  # of each element of a padded copy
    max_shards: int = 0  # of a loop's batch, for a device whose threads can each run a loop
    min_shard_rows: int = 4
    usual_shard_rows: int = 16
    max_shard_points: int = 1 << 21  # of one op in one round
    max_shared_bytes: int = 3 << 18  # of the arrays that every shard reads
    # Lowering
    max_unrolled_reduction: int = 4
    max_inline_depth: int = 48
    max_inline_terms: int = 128
    max_non_affine_maps: int = 3  # that one index passes through
    expansion_ratio: int = 4  # a node this much larger than all it reads is not stored,
    max_table_bytes: int = 1 << 22  # unless it is expensive, read repeatedly and this small
    min_gather_repeats: int = 4  # a gather is scalar work, so one that is read so often is stored
    # Fusion and loop order
    max_fused_terms: int = 192
    max_siblings: int = 4
    gather_cost: int = 8  # of a strided vector access
    min_copy_reuse: int = 8
    min_copy_points: int = 1 << 14
    # Schedules
    max_blocked_terms: int = 112  # bounds both register pressure and the time to compile
    min_blocked_points: int = 1 << 14
    max_float32_sum: int = 128  # an accumulator that might take more terms is a float64


@dataclass(eq=False, kw_only=True)
class SimdTarget(Target):
    """Threads take ranges of tasks, and compute on vector registers."""

    cache_line: int
    gemm_tile_rows: int
    """The rows that an epilogue gets at a time."""
    max_shards: int = 64
    task_elements: int = 2048
    max_accumulators: int = 8
    max_tile_accumulators: int = 12  # a plain product has no temporaries
    short_body_terms: int = 12
    max_unrolled_trips: int = 3
    min_cached_cost: int = 6  # less is recomputed about as soon as it is stored and loaded
    max_cached_terms: int = 4
    max_cached_steps: int = 1 << 14  # vectors of scratch memory for each
    min_peeled_points: int = 1 << 18  # fewer do not repay compiling the loops twice
    min_prefetched_bytes: int = 1 << 19
    min_prefetched_in_epilogue: int = 1 << 17  # a GEMM's weights push small arrays out too
    max_prefetch_distance: int = 1 << 16  # in bytes, as the next is
    prefetch_lead: int = 4096
    max_window: int = 64
    short_row: int = 32  # such rows are read so nearly in order that the hardware prefetches them


@dataclass(eq=False, kw_only=True)
class SimtTarget(Target):
    """Each row of a nest gets a group of threads."""

    deterministic: bool = False
    """Whether a scatter must give the same bits in each run."""
    warp: int = 32
    block: int = 256
    max_block: int = 1024
    resident_threads: int = 1 << 18  # about as many as a large GPU holds at once
    max_blocked_rows: int = 4
    max_unrolled_trips: int = 9
    unroll_factor: int = 4
