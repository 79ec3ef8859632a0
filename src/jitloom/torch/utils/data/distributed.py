"""Giving each rank its own samples."""

from __future__ import annotations

from collections.abc import Iterator, Sized

import numpy as np

from jitloom import torch
from jitloom.torch._ops.random import host_generator
from jitloom.torch.utils.data.sampler import Sampler

__all__ = ["DistributedSampler"]


class DistributedSampler(Sampler[int]):
    """Every `num_replicas`th index of an order that all ranks share. `set_epoch` changes it.

    All get equally many: the first indices are repeated, or with `drop_last` the last are dropped.
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        count = torch.distributed.get_world_size() if num_replicas is None else num_replicas
        self.rank: int = torch.distributed.get_rank() if rank is None else rank
        if not 0 <= self.rank < count:
            raise ValueError(f"DistributedSampler got rank {self.rank}, but {count} replicas.")
        self.dataset, self.num_replicas, self.epoch = dataset, count, 0
        self.shuffle, self.seed, self.drop_last = shuffle, seed, drop_last
        self.num_samples: int = (len(dataset) + (0 if drop_last else count - 1)) // count
        self.total_size = self.num_samples * count

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        order = np.arange(len(self.dataset))
        if self.shuffle:
            host_generator(torch.Generator().manual_seed(self.seed + self.epoch)).shuffle(order)
        own: list[int] = np.resize(order, self.total_size)[self.rank :: self.num_replicas].tolist()
        return iter(own)

    def __len__(self) -> int:
        return self.num_samples
