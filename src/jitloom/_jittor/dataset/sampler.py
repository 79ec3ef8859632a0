"""Samplers choose the order of a data set's samples. Making one attaches it to its data set."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from jitloom._engine.backends.world import WORLD
from jitloom._pickle_paths import stored

__all__ = ["RandomSampler", "Sampler", "SequentialSampler", "SubsetRandomSampler"]
__all__ += ["BatchSampler", "SkipFirstBatchesSampler"]


@stored
class Shuffler:
    """A data set's or a sampler's own generator. It ignores seeds, and its state is `passes`."""

    def __init__(self) -> None:
        self.passes = 0
        self._passes_alone = 0
        """Epochs in a `single_process_scope`, which must not put this rank out of step."""

    def next_generator(self) -> np.random.Generator:
        if WORLD.is_launched and not WORLD.is_active:
            self._passes_alone += 1
            return np.random.default_rng([self.passes, self._passes_alone])
        self.passes += 1
        return np.random.default_rng(self.passes)

    def permutation(self, count: int) -> list[Any]:
        order: list[Any] = self.next_generator().permutation(count).tolist()
        return order


class Sampler:
    """Define `__iter__`, which yields indices, and `__len__`."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        if hasattr(dataset, "__real_len__"):
            dataset.sampler = self

    def __iter__(self) -> Iterator[Any]:
        raise NotImplementedError(f"{type(self).__name__} does not define __iter__.")

    def __len__(self) -> int:
        raise TypeError(f"{type(self).__name__} does not define __len__.")


def _sample_count(dataset: Any) -> int:
    return int(dataset.__real_len__()) if hasattr(dataset, "__real_len__") else len(dataset)


class SequentialSampler(Sampler):
    """Every sample, in order."""

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return _sample_count(self.dataset)


class RandomSampler(Sampler):
    """Draws `num_samples`. Without replacement, none comes again until all have come."""

    def __init__(
        self, dataset: Any, replacement: bool = False, num_samples: int | None = None
    ) -> None:
        if num_samples is not None and num_samples < 1:
            raise ValueError(f"RandomSampler needs num_samples >= 1, but got {num_samples}.")
        super().__init__(dataset)
        self.replacement = replacement
        self._num_samples = num_samples
        self._shuffler = Shuffler()

    @property
    def num_samples(self) -> int:
        return self._num_samples or _sample_count(self.dataset)

    def __iter__(self) -> Iterator[int]:
        count, wanted = _sample_count(self.dataset), len(self)
        if wanted and not count:
            raise ValueError(f"RandomSampler cannot draw {wanted} samples from an empty data set.")
        order: list[int] = []
        if self.replacement and wanted:
            order += self._shuffler.next_generator().integers(count, size=wanted).tolist()
        while len(order) < wanted:
            order += self._shuffler.permutation(count)
        return iter(order[:wanted])

    def __len__(self) -> int:
        return self.num_samples


class SubsetRandomSampler(Sampler):
    """Shuffles the samples from `indice[0]` up to but not including `indice[1]`."""

    def __init__(self, dataset: Any, indice: Sequence[int]) -> None:
        count = _sample_count(dataset)
        if len(indice) != 2 or not 0 <= indice[0] < indice[1] <= count:
            got = list(indice) if len(indice) == 2 else f"{len(indice)} numbers"
            raise ValueError(
                f"SubsetRandomSampler needs (start, stop) within {count} samples, but got {got}."
            )
        super().__init__(dataset)
        self.indices = indice
        self._shuffler = Shuffler()

    def __iter__(self) -> Iterator[int]:
        return iter([int(self.indices[0]) + n for n in self._shuffler.permutation(len(self))])

    def __len__(self) -> int:
        return int(self.indices[1] - self.indices[0])


class BatchSampler(Sampler):
    """Yields lists of another sampler's indices. As a data set's `sampler`, it sets the batches."""

    def __init__(self, sampler: Any, batch_size: int, drop_last: bool) -> None:
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, but is {batch_size}.")
        self.sampler = sampler
        self.batch_size = batch_size
        self.drop_last = drop_last

    def __iter__(self) -> Iterator[list[Any]]:
        indices = iter(self.sampler)
        while batch := list(islice(indices, self.batch_size)):
            if len(batch) == self.batch_size or not self.drop_last:
                yield batch

    def __len__(self) -> int:
        whole, rest = divmod(len(self.sampler), self.batch_size)
        return whole + bool(rest and not self.drop_last)


class SkipFirstBatchesSampler(Sampler):
    """Another sampler without its first batches, for resuming in the middle of an epoch."""

    def __init__(self, sampler: Any, num_skip_batches: int) -> None:
        if num_skip_batches < 0:
            raise ValueError(f"num_skip_batches cannot be negative, but is {num_skip_batches}.")
        if isinstance(sampler, BatchSampler):
            self._per_batch = 1
        else:
            super().__init__(sampler.dataset)
            self._per_batch = sampler.dataset.batch_size
        self.sampler = sampler
        self.num_skip_batches = num_skip_batches

    def __iter__(self) -> Iterator[Any]:
        return islice(self.sampler, self.num_skip_batches * self._per_batch, None)

    def __len__(self) -> int:
        return max(len(self.sampler) - self.num_skip_batches * self._per_batch, 0)
