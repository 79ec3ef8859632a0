"""Data sets, and ways to join and split them."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, Generic, TypeVar

from jitloom.torch._compat.absent import publish_module
from jitloom.torch._ops.random import host_generator
from jitloom.torch._tensor.tensor import Tensor

_T_co = TypeVar("_T_co", covariant=True)


class Dataset(Generic[_T_co]):
    """Define `__getitem__` and `__len__`, and `__getitems__` if a batch is quicker read whole."""

    def __getitem__(self, index: Any) -> _T_co:
        raise NotImplementedError(f"{type(self).__name__} does not define __getitem__.")

    def __add__(self, other: Dataset[_T_co]) -> Dataset[_T_co]:
        return ConcatDataset([self, other])


class IterableDataset(Dataset[_T_co], Iterable[_T_co]):
    """Define `__iter__`. Each worker runs its own; `get_worker_info` tells them apart."""

    def __add__(self, other: Dataset[_T_co]) -> Dataset[_T_co]:
        return ChainDataset([self, other])


class TensorDataset(Dataset[tuple[Tensor, ...]]):
    """The rows of some tensors."""

    def __init__(self, *tensors: Tensor) -> None:
        if len({tensor.size(0) for tensor in tensors}) > 1:
            raise AssertionError(f"Size mismatch: the tensors have {[*map(len, tensors)]} rows.")
        self.tensors = tensors

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple([tensor[index] for tensor in self.tensors])

    def __len__(self) -> int:
        return len(self.tensors[0])


class StackDataset(Dataset[Any]):
    """Data sets side by side: a sample is a tuple, or a dict if they are given by name."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        lengths = {len(each) for each in (*args, *kwargs.values())}
        if bool(args) == bool(kwargs) or len(lengths) != 1:
            raise ValueError("StackDataset takes data sets of one length, by position or by name.")
        self.datasets: Any = args or kwargs
        (self._length,) = lengths

    def __getitem__(self, index: Any) -> Any:
        if isinstance(self.datasets, dict):
            return {name: dataset[index] for name, dataset in self.datasets.items()}
        return tuple([dataset[index] for dataset in self.datasets])

    def __len__(self) -> int:
        return self._length


class ConcatDataset(Dataset[_T_co]):
    """Data sets end to end."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)
        if not self.datasets or any(isinstance(each, IterableDataset) for each in self.datasets):
            raise AssertionError("ConcatDataset takes one data set or more that can be indexed.")
        self.cumulative_sizes = list(accumulate(map(len, self.datasets)))

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]

    def __getitem__(self, idx: Any) -> Any:
        if idx < -len(self):
            raise ValueError(f"ConcatDataset has {len(self)} samples, so none at {idx}.")
        idx = idx + len(self) if idx < 0 else idx
        number = bisect_right(self.cumulative_sizes, idx)
        return self.datasets[number][idx - (self.cumulative_sizes[number - 1] if number else 0)]


class ChainDataset(IterableDataset[Any]):
    """Iterable data sets, one after another."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = datasets

    def __iter__(self) -> Iterator[Any]:
        for dataset in self.datasets:
            yield from dataset

    def __len__(self) -> int:
        return sum(map(len, self.datasets))


def _samples_at(dataset: Any, indices: Sequence[Any]) -> Any:
    read_many = getattr(dataset, "__getitems__", None)
    return read_many(indices) if read_many else [dataset[index] for index in indices]


class Subset(Dataset[_T_co]):
    """The samples of `dataset` at `indices`."""

    def __init__(self, dataset: Any, indices: Sequence[int]) -> None:
        self.dataset, self.indices = dataset, indices

    def __getitem__(self, idx: Any) -> Any:
        is_many = isinstance(idx, list)
        return self.dataset[[self.indices[each] for each in idx] if is_many else self.indices[idx]]

    def __getitems__(self, indices: Sequence[int]) -> Any:
        if type(self).__getitem__ is not Subset.__getitem__:
            return [self[index] for index in indices]
        return _samples_at(self.dataset, [self.indices[index] for index in indices])

    def __len__(self) -> int:
        return len(self.indices)


def random_split(dataset: Any, lengths: Sequence[Any], generator: Any = None) -> list[Subset[Any]]:
    """Disjoint subsets, of these `lengths` or of these shares if they add up to 1."""
    counts = list(lengths)
    if math.isclose(sum(counts), 1) and all(0 <= share <= 1 for share in counts):
        counts = [math.floor(len(dataset) * share) for share in counts]
        for number in range(len(dataset) - sum(counts)):
            counts[number % len(counts)] += 1
    if sum(counts) != len(dataset) or min(counts) < 0:
        raise ValueError(f"random_split cannot split {len(dataset)} samples into {list(lengths)}.")
    order = host_generator(generator).permutation(len(dataset)).tolist()
    ends = accumulate(counts)
    return [Subset(dataset, order[end - n : end]) for n, end in zip(counts, ends, strict=True)]


publish_module(globals())
