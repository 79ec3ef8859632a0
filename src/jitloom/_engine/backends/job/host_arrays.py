"""The start and the wait of a collective on arrays in this process's own memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitloom._engine.backends.job.world import WORLD

Bytes = NDArray[np.uint8]


def start_on_host(parts: Sequence[Bytes], result: Bytes) -> Callable[[], None]:
    """Start the collective whose turn it is, and return the function that waits for it."""
    turn, start = WORLD.next_turn()
    collective = start.collective
    own = result.reshape(WORLD.size, -1)[WORLD.rank] if collective.kind == "all_gather" else result
    if not parts:
        own.fill(0)
    elif not np.may_share_memory(parts[0], own):  # a lone part may lie there already
        np.concatenate(parts, out=own)
    elements: NDArray[Any] = result.view(start.dtype.numpy)
    exchange = WORLD.channel.start(turn, collective, elements)

    def wait() -> None:
        WORLD.channel.wait(exchange)
        if collective.kind == "reduce" and WORLD.rank != collective.root:
            result.fill(0)

    return wait
