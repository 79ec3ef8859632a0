"""A loop's own commands: its markers, which move the cursors and jump back, and its fork."""

from __future__ import annotations

from collections.abc import Callable

from jitloom._engine.backends.cpu.launch import SIGNATURE, Launch, LaunchArgument
from jitloom._engine.backends.cpu.plan import CHUNK_WORK
from jitloom._engine.backends.kernel_cache import KernelSource
from jitloom._engine.compiler.codegen.writer import FaultRecord, FrameSlot, Shifted
from jitloom._engine.compiler.loop_passes.rounds import (
    Fork,
    LoopMarker,
    cursor_slots,
    launches_per_run,
)
from jitloom._engine.compiler.nest import Kernel, LoopProgram
from jitloom._engine.compiler.terms import Buffer
from jitloom._engine.errors import DeviceError
from jitloom._engine.ir.algebra import floordiv
from jitloom._engine.ir.expr import total

MAX_CURSORS = 3200
"""Their arguments must fit in the `MAX_ARGUMENTS` of runner.c."""

FORK = KernelSource("/* The runner hands the shards of a loop to its threads. */\n", prelude="")
"""It stands for the address 0."""
_NEXT_ROUND = KernelSource(
    f"""typedef __INT64_TYPE__ index_t;
enum {{ COMMANDS_BEGUN = 4 }}; /* in the runner's progress_t */
{SIGNATURE} {{
    index_t *progress = (index_t *)args[0], *slots = (index_t *)args[1];
    const index_t count = args[2], jump = args[3], cursors = args[4];
    const index_t round = slots[0] = jump ? slots[0] + 1 : 0;
    if (round == count) return;
    const index_t shard = *++slots;
    for (const index_t *at = args + 5; at < args + 5 + 5 * cursors; at += 5)
        *++slots = (round ? at[1] + at[2] * ((round - 1) & at[3]) : at[0]) + at[4] * shard;
    progress[COMMANDS_BEGUN] -= jump;
}}
""",
    prelude="",
)


def marker_launch(marker: LoopMarker, slot: Buffer) -> Launch:
    if len(marker.cursors) > MAX_CURSORS:
        raise DeviceError(
            f"A loop carries, slices and stacks {len(marker.cursors)} arrays, and the cpu device "
            f"takes {MAX_CURSORS}."
        )
    arguments: list[LaunchArgument] = [FaultRecord, FrameSlot(slot), marker.count, marker.jump]
    arguments.append(len(marker.cursors))
    for first, second, step, alternates, shard_step in marker.cursors:
        arguments += Shifted(*first), Shifted(*second), step, 1 if alternates else -1, shard_step
    # Work has the runner look at the clock, so that a long loop of small kernels sees Ctrl-C.
    return Launch(_NEXT_ROUND, arguments, tasks=1, work=CHUNK_WORK)


def with_forks(program: LoopProgram, launch: Callable[[Kernel], Launch]) -> list[Launch]:
    """The `launch` of each kernel but the forks, which do the work of their kernels."""
    kernels, counts = program.kernels, launches_per_run(program.kernels)
    launches: dict[int, Launch] = {}
    for number, kernel in reversed(list(enumerate(kernels))):
        if kernel.extern and isinstance(fork := kernel.extern.primitive, Fork):
            own, slot = range(number + 1, number + 1 + fork.kernels), kernel.extern.buffer
            work = floordiv(total(counts[n] * launches[n].work for n in own), counts[number])
            to_end = cursor_slots(program) - program.memory.places[slot].number
            arguments: list[LaunchArgument] = [fork.kernels, FrameSlot(slot), to_end]
            launches[number] = Launch(FORK, arguments, fork.shards, work)
        else:
            launches[number] = launch(kernel)
    return [launches[number] for number in range(len(kernels))]
