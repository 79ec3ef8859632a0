"""The command that opens a loop or ends a round: it moves the cursors, and jumps back."""

from __future__ import annotations

from jitloom._engine.backends.cpu.launch import SIGNATURE, Launch, LaunchArgument
from jitloom._engine.backends.cpu.plan import CHUNK_WORK
from jitloom._engine.backends.kernel_cache import KernelSource
from jitloom._engine.compiler.codegen.writer import FaultRecord, FrameSlot, Shifted
from jitloom._engine.compiler.loop_passes.rounds import LoopMarker
from jitloom._engine.compiler.terms import Buffer
from jitloom._engine.errors import DeviceError

MAX_CURSORS = 4000
"""Their arguments must fit in the `MAX_ARGUMENTS` of runner.c."""

_NEXT_ROUND = KernelSource(
    f"""typedef __INT64_TYPE__ index_t;
enum {{ COMMANDS_BEGUN = 4 }}; /* in the runner's progress_t */
{SIGNATURE} {{
    index_t *progress = (index_t *)args[0], *slots = (index_t *)args[1];
    const index_t count = args[2], jump = args[3], cursors = args[4];
    const index_t round = slots[0] = jump ? slots[0] + 1 : 0;
    if (round == count) return;
    for (const index_t *at = args + 5; at < args + 5 + 4 * cursors; at += 4)
        *++slots = round ? at[1] + at[2] * ((round - 1) & at[3]) : at[0];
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
    for first, second, step, alternates in marker.cursors:
        arguments += Shifted(*first), Shifted(*second), step, 1 if alternates else -1
    # Work has the runner look at the clock, so that a long loop of small kernels sees Ctrl-C.
    return Launch(_NEXT_ROUND, arguments, tasks=1, work=CHUNK_WORK)
