"""The private random stream of a data set or a sampler."""

from __future__ import annotations

from typing import Any

import numpy as np

from jitloom._engine.backends.world import WORLD


class Shuffler:
    """It has a fixed start and is untouched by seeds. Its whole state is `passes`."""

    def __init__(self) -> None:
        self.passes = 0
        self._passes_alone = 0
        """In a job, those that one rank makes by itself must not put it out of step."""

    def next_generator(self) -> np.random.Generator:
        if WORLD.is_launched and not WORLD.is_active:
            self._passes_alone += 1
            return np.random.default_rng([self.passes, self._passes_alone])
        self.passes += 1
        return np.random.default_rng(self.passes)

    def permutation(self, count: int) -> list[Any]:
        order: list[Any] = self.next_generator().permutation(count).tolist()
        return order
