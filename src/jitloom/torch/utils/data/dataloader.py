"""`DataLoader`: which samples make each batch, and who loads them."""

from __future__ import annotations

import itertools
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from jitloom import torch
from jitloom._data.workers import (
    EXHAUSTED,
    Failure,
    WorkerError,
    WorkerPool,
    bring_to_host,
    can_have_workers,
    tensors_within,
)
from jitloom.torch._compat.absent import unsupported
from jitloom.torch._ops.random import stream
from jitloom.torch.utils.data._utils.collate import default_collate, default_convert
from jitloom.torch.utils.data.dataset import (
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
    _samples_at,
)
from jitloom.torch.utils.data.sampler import BatchSampler, RandomSampler, SequentialSampler

__all__ = ["DataLoader", "default_collate", "default_convert", "get_worker_info"]

T_co = TypeVar("T_co", covariant=True)
_T = TypeVar("_T")
_collate_fn_t = Callable[[list[_T]], Any]
_worker_init_fn_t = Callable[[int], None]

_BYTES_FOR_A_BATCH = 256 << 20
_FIXED = "batch_size", "batch_sampler", "sampler", "drop_last", "dataset", "persistent_workers"


@dataclass(frozen=True)
class WorkerInfo:
    id: int
    num_workers: int
    seed: int
    dataset: Any


_THIS_WORKER: list[WorkerInfo] = []


def get_worker_info() -> WorkerInfo | None:
    """None outside a loader's worker."""
    return _THIS_WORKER[-1] if _THIS_WORKER else None


class _DatasetKind:
    Map, Iterable = 0, 1


def _check_workers(count: int, timeout: float, ahead: int | None, are_persistent: bool) -> None:
    if count < 0 or timeout < 0 or (ahead is not None and ahead < 1):
        raise ValueError("num_workers and timeout cannot be negative, nor prefetch_factor 0.")
    if not count and (ahead or are_persistent):
        raise ValueError("prefetch_factor and persistent_workers need workers.")


def _check_start_method(workers: int, context: Any) -> None:
    if not context:
        return
    if not workers:
        raise ValueError("multiprocessing_context needs workers.")
    method = context if isinstance(context, str) else context.get_start_method()
    if method != "fork":
        raise unsupported(f"multiprocessing_context={method!r} in DataLoader")


class DataLoader(Generic[T_co]):
    """Iterating gives batches, in order. Workers are forks, so only batches need be picklable.

    A batch is copied to the GPU when it is first used, so `pin_memory` changes nothing.
    """

    __initialized = False  # subclasses reset it, by its mangled name, to swap the sampler
    _dataset_kind = property(lambda self: int(isinstance(self.dataset, IterableDataset)))
    _auto_collation = property(lambda self: self.batch_sampler is not None)

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Any = None,
        batch_sampler: Any = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: Any = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        _check_workers(num_workers, timeout, prefetch_factor, persistent_workers)
        _check_start_method(num_workers, multiprocessing_context)
        is_iterable = isinstance(dataset, IterableDataset)
        orders = bool(shuffle) + (sampler is not None) + (batch_sampler is not None)
        if orders > (0 if is_iterable else 1):
            raise ValueError(
                "DataLoader takes one of shuffle, sampler and batch_sampler, and none of them for "
                "an IterableDataset."
            )
        if batch_sampler is not None and (batch_size != 1 or drop_last):
            raise ValueError("A batch_sampler leaves no room for batch_size or drop_last.")
        if batch_size is None and drop_last:
            raise ValueError("drop_last needs a batch_size.")

        if shuffle:
            sampler = RandomSampler(dataset, generator=generator)
        elif sampler is None and not is_iterable:
            sampler = SequentialSampler(dataset)
        if batch_sampler is not None:
            batch_size = None
        elif batch_size is not None:
            batch_sampler = BatchSampler(dataset if is_iterable else sampler, batch_size, drop_last)
        self.dataset, self.sampler, self.batch_sampler = dataset, sampler, batch_sampler
        self.batch_size, self.drop_last, self.generator = batch_size, drop_last, generator
        self.collate_fn = collate_fn or (
            default_convert if batch_sampler is None else default_collate
        )
        self.num_workers, self.worker_init_fn, self.timeout = num_workers, worker_init_fn, timeout
        self.prefetch_factor = prefetch_factor or (2 if num_workers else None)
        self.persistent_workers, self.in_order = persistent_workers, in_order
        self.pin_memory, self.pin_memory_device = pin_memory, pin_memory_device
        self.multiprocessing_context = multiprocessing_context
        self._pool: WorkerPool | None = None
        self._passes, self.__initialized = 0, True

    def __setattr__(self, name: str, value: Any) -> None:
        if self.__initialized and name in _FIXED:
            raise ValueError(f"A DataLoader's {name} cannot be changed. Make another loader.")
        super().__setattr__(name, value)

    def _tasks(self) -> Any:
        """An index or a list of them for each batch; of an iterable data set, the samples."""
        if self.batch_sampler is not None:
            return self.batch_sampler
        return self.dataset if self.sampler is None else self.sampler

    def __len__(self) -> int:
        return len(self._tasks())

    def __iter__(self) -> Iterator[Any]:
        return self._get_iterator()

    def _get_iterator(self) -> Iterator[Any]:
        """Subclasses call this for a pass that outlasts an epoch, or override it to wrap each."""
        entropy = stream(1, self.generator)  # also without workers, so that later draws are alike
        is_parallel = self.num_workers and can_have_workers()
        batches = self._from_workers(entropy) if is_parallel else map(self._load, self._tasks())
        kind = _MultiProcessingDataLoaderIter if is_parallel else _SingleProcessDataLoaderIter
        return kind(self, batches)

    def _load(self, task: Any) -> Any:
        if isinstance(self.dataset, IterableDataset):
            return self.collate_fn(task)
        if self.batch_sampler is None:
            return self.collate_fn(self.dataset[task])
        if self.collate_fn is default_collate and (rows := _gathered(self.dataset, task)):
            return rows
        return self.collate_fn(_samples_at(self.dataset, task))

    def _from_workers(self, entropy: tuple[int, int]) -> Iterator[Any]:
        self._passes += 1
        is_iterable = isinstance(self.dataset, IterableDataset)
        tasks = itertools.repeat(self._passes) if is_iterable else self._tasks()
        load = self._streamer() if is_iterable else self._load
        pool = self._pool or self._new_pool(load, entropy)
        if self.persistent_workers:
            if self._pool is None:
                self._pool = pool
                weakref.finalize(self, pool.close)
            return pool.map(tasks)
        return pool.map_and_close(tasks)

    def _streamer(self) -> Callable[[int], Any]:
        """Gives a worker's next batch in the pass of that number."""
        passes: dict[int, Iterator[Any]] = {}

        def load(number: int) -> Any:
            if number not in passes:
                passes.clear()
                passes[number] = map(self._load, self._tasks())
            return next(passes[number], EXHAUSTED)

        return load

    def _new_pool(self, load: Callable[[Any], Any], entropy: tuple[int, int]) -> WorkerPool:
        def prepare(number: int, seed: int) -> None:
            _THIS_WORKER.append(WorkerInfo(number, self.num_workers, seed, self.dataset))
            if self.worker_init_fn is not None:
                self.worker_init_fn(number)

        tensors = tensors_within(self.dataset, Dataset)
        bring_to_host([x if x._base is None else x._base for x in tensors if torch.is_tensor(x)])
        ahead = self.prefetch_factor or 2
        return WorkerPool(
            partial(_or_failure, load),
            self.num_workers,
            ahead * _BYTES_FOR_A_BATCH,
            entropy,
            ahead=ahead,
            prepare=prepare,
            timeout=self.timeout,
        )


class _FailedBatch(NamedTuple):
    """Travels as a batch does, so that the pass can go on after the program has caught it."""

    failure: Failure
    worker: int


def _or_failure(load: Callable[[Any], Any], task: Any) -> Any:
    try:
        return load(task)
    except Exception as error:
        return _FailedBatch(Failure(error), _THIS_WORKER[-1].id)


def _gathered(dataset: Any, indices: Any) -> list[Any] | None:
    """A batch of a `TensorDataset`, or of a subset of one, by one gather from each tensor."""
    while type(dataset) is Subset:
        dataset, indices = dataset.dataset, [dataset.indices[index] for index in indices]
    if type(dataset) is not TensorDataset or not all(map(torch.is_tensor, dataset.tensors)):
        return None
    return list(dataset[torch.tensor([*map(operator.index, indices)])])


class _BaseDataLoaderIter(Iterator[Any]):
    def __init__(self, loader: DataLoader[Any], batches: Iterable[Any]) -> None:
        self._loader, self._batches = loader, iter(batches)
        self._is_broken = False

    def __next__(self) -> Any:
        if self._is_broken:
            raise WorkerError("This pass cannot go on, since its workers have ended.")
        try:
            batch = next(self._batches)
        except WorkerError:
            self._is_broken = True
            raise
        if type(batch) is _FailedBatch:
            del self  # or the traceback would keep the workers alive
            raise batch.failure.as_error(batch.worker)
        return batch

    def __len__(self) -> int:
        return len(self._loader)


class _SingleProcessDataLoaderIter(_BaseDataLoaderIter):
    """Libraries tell the two kinds of pass apart by their class."""


class _MultiProcessingDataLoaderIter(_BaseDataLoaderIter):
    def _shutdown_workers(self) -> None:
        """Libraries call this to end a pass. The workers end with the last reference to it."""
        self._batches = iter(())

    __del__ = _shutdown_workers
