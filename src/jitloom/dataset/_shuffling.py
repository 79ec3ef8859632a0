"""The private random stream of a data set or a sampler."""

from __future__ import annotations

from typing import Any

import numpy as np


class Shuffler:
    """It has a fixed start and is untouched by seeds. Its whole state is `passes`."""

    def __init__(self) -> None:
        self.passes = 0

    def next_generator(self) -> np.random.Generator:
        self.passes += 1
        return np.random.default_rng(self.passes)

    def permutation(self, count: int) -> list[Any]:
        order: list[Any] = self.next_generator().permutation(count).tolist()
        return order
