"""Noticing a host that has gone silent, as after a power cut.

Its connections are never closed, so neither MPI nor the launcher would learn of it.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from jitloom._engine.errors import DistributedError

SILENCE = "JITLOOM_MPI_SILENCE_SECONDS"
BEAT_SECONDS, POLL_SECONDS = 1.0, 0.02


class Heartbeat:
    """A thread on each rank keeps meeting those of the others, whatever the program does."""

    def __init__(self, mpi: Any, fail: Callable[[DistributedError], None]) -> None:
        self._mpi, self._ranks, self._fail = mpi, mpi.COMM_WORLD.Dup(), fail
        self._limit = float(os.environ.get(SILENCE, 600))
        self._is_ending = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="jitloom-heartbeat", daemon=True)
        self._thread.start()
        # MPI calls this first if the program finalizes it.
        mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=lambda *_: self.stop()), None)

    def stop(self) -> None:
        """Returns when all ranks have called it."""
        self._is_ending.set()
        self._thread.join()

    def _beat(self) -> None:
        are_ending = np.zeros(1, np.int32)
        while not are_ending[0]:
            are_ending[0] = self._is_ending.wait(BEAT_SECONDS)
            request = self._ranks.Iallreduce(self._mpi.IN_PLACE, are_ending, self._mpi.MIN)
            # Polls are counted, so that a job that was suspended as a whole goes on.
            for _ in range(int((self._limit + BEAT_SECONDS) / POLL_SECONDS)):
                if request.Test():
                    break
                time.sleep(POLL_SECONDS)
            else:
                self._fail(
                    DistributedError(
                        f"A rank has not answered for {self._limit:g} seconds, so its host is "
                        "taken to have died.",
                        hint=f"{SILENCE} sets that time.",
                    )
                )
                return
