"""`Dataset`, which is its own loader, and its subclasses over Vars and over a folder of images."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from numbers import Integral
from pathlib import Path
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np

from jitloom._data.images import classified_images, read_rgb
from jitloom._data.workers import EpochWorkers, bring_to_host, can_have_workers, tensors_within
from jitloom._engine.backends.host import home_folder
from jitloom._engine.errors import ShapeError
from jitloom._jittor.arguments import check_type
from jitloom._jittor.creation import array
from jitloom._jittor.dataset.sampler import BatchSampler, Shuffler, SkipFirstBatchesSampler
from jitloom._jittor.dataset.utils import collate_batch
from jitloom._jittor.functions import detach
from jitloom._jittor.var import Var, VarLike, as_var
from jitloom.distributed._sharding import BATCHES, shard_of

__all__ = ["Dataset", "ImageFolder", "TensorDataset", "VarDataset"]
__all__ += ["DataLoader", "collate_batch", "dataset_root"]

dataset_root = str(home_folder() / ".cache" / "jitloom" / "dataset")

_MINIMUMS = {"batch_size": 1, "num_workers": 0, "buffer_size": 1, "total_len": 0}
_LIVE_WORKERS: WeakKeyDictionary[EpochWorkers, int] = WeakKeyDictionary()
"""The workers of each running epoch, and the id of its data set, which stays copyable."""


class Dataset:
    """Define `__getitem__`, and set `total_len` or define `__len__`. Iterating yields batches.

    With `num_workers`, that many processes load them, each with `buffer_size` bytes of shared
    memory. An `endless` data set starts over by itself. The ranks of a job divide each batch.
    """

    # For the subclasses that never call `__init__`. Private names are mangled, to spare theirs.
    total_len: int | None = None
    batch_size, shuffle, drop_last, num_workers = 16, False, False, 0
    buffer_size, stop_grad, keep_numpy_array, endless = 512 << 20, True, False, False
    sampler: Any = None
    __counted: int | None = None

    def __init__(
        self,
        batch_size: int = 16,
        shuffle: bool = False,
        drop_last: bool = False,
        num_workers: int = 0,
        buffer_size: int = 512 << 20,
        stop_grad: bool = True,
        keep_numpy_array: bool = False,
        endless: bool = False,
    ) -> None:
        self.batch_size, self.shuffle, self.drop_last = batch_size, shuffle, drop_last
        self.num_workers, self.buffer_size = num_workers, buffer_size
        self.stop_grad, self.keep_numpy_array, self.endless = stop_grad, keep_numpy_array, endless
        super().__init__()

    def __getitem__(self, index: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define __getitem__.")

    def set_attrs(self, **kw: Any) -> Self:
        """Set attributes that exist, such as `total_len` or `batch_size`. Returns the data set."""
        for name, value in kw.items():
            if not hasattr(self, name):
                raise AttributeError(f"{type(self).__name__} has no attribute {name!r} to set.")
            _check_setting(name, value)
        for name, value in kw.items():
            setattr(self, name, value)
        if "total_len" in kw:
            self.__counted = None
        return self

    def __real_len__(self) -> int:
        """The number of samples."""
        if self.total_len is None or self.total_len == self.__counted:
            if type(self).__len__ is Dataset.__len__:
                raise TypeError(
                    f"{type(self).__name__} has no length. "
                    "Call set_attrs(total_len=...), or define __len__."
                )
            self.total_len = self.__counted = len(self)
        _check_setting("total_len", self.total_len)
        return self.total_len

    def __batch_len__(self) -> int:
        """The number of batches in an epoch."""
        return len(
            self.__batched(self.__own_order(False) if self.sampler is None else self.sampler)
        )

    def __len__(self) -> int:
        return self.__batch_len__()

    def collate_batch(self, batch: Sequence[Any]) -> Any:
        """Join a list of samples. This runs in the workers."""
        return collate_batch(batch)

    def to_jittor(self, batch: Any) -> Any:
        """Make Vars of a collated batch's arrays, and lists of its tuples."""
        if self.keep_numpy_array:
            return batch.numpy() if isinstance(batch, Var) else _mapped(self.to_jittor, batch)
        if isinstance(batch, Var):
            return detach(batch).stop_grad() if self.stop_grad else batch
        if isinstance(batch, np.ndarray) and batch.dtype.kind not in "OSU":
            return array(batch).stop_grad() if self.stop_grad else array(batch)
        return _mapped(self.to_jittor, batch)

    def __iter__(self) -> Iterator[Any]:
        while True:
            _check_setting("num_workers", self.num_workers)
            order = self.__own_order(self.shuffle) if self.sampler is None else self.sampler
            shares = [shard_of(batch) for batch in iter(self.__batched(order))]
            self.batch_len = len(shares)
            with closing(self.__loaded([share.samples for share in shares])) as batches:
                yield from BATCHES.track(self, shares, batches)
            if not (self.endless and shares):
                return

    def __loaded(self, batches: list[list[Any]]) -> Generator[Any]:
        if self.num_workers and can_have_workers():
            yield from self.__from_workers(batches)
        else:
            for indices in batches:
                yield self.to_jittor(self.__load_batch__(indices))

    def __own_order(self, shuffled: bool) -> Sequence[int]:
        count = self.__real_len__()
        return self.__shufflers()[0].permutation(count) if shuffled else range(count)

    def __batched(self, order: Any) -> Any:
        inner = order.sampler if isinstance(order, SkipFirstBatchesSampler) else order
        if isinstance(inner, BatchSampler):
            return order
        _check_setting("batch_size", self.batch_size)
        return BatchSampler(order, self.batch_size, self.drop_last)

    def __load_batch__(self, indices: list[Any]) -> Any:
        return self.collate_batch([self[index] for index in indices])

    def __from_workers(self, batches: list[list[Any]]) -> Iterator[Any]:
        _check_setting("buffer_size", self.buffer_size)
        bring_to_host(tensors_within(self, Dataset))
        workers = EpochWorkers(self.__load_batch__, batches, self.num_workers, self.buffer_size)
        try:
            _LIVE_WORKERS[workers] = id(self)
            for batch in workers:
                yield self.to_jittor(batch)
        finally:
            _LIVE_WORKERS.pop(workers, None)
            workers.close()

    def __live_workers(self) -> list[EpochWorkers]:
        return [workers for workers, owner in list(_LIVE_WORKERS.items()) if owner == id(self)]

    def terminate(self) -> None:
        """End the workers now. They also end with their epoch, or when its iterator is dropped."""
        for workers in self.__live_workers():
            workers.close()

    reset = terminate

    def display_worker_status(self) -> None:
        for workers in self.__live_workers():
            print(f"{workers.delivered} of {workers.total} batches, from processes {workers.pids}")

    def __shufflers(self) -> list[Shuffler]:
        found, sampler = [vars(self).setdefault("_jitloom_shuffler", Shuffler())], self.sampler
        while sampler is not None:
            found += [sampler._shuffler] if hasattr(sampler, "_shuffler") else []
            sampler = getattr(sampler, "sampler", None)
        return found

    def state_dict(self) -> dict[str, Any]:
        """How far the shuffling has got. Resuming from it begins with the next epoch."""
        return {"shuffles": [shuffler.passes for shuffler in self.__shufflers()]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        shufflers = self.__shufflers()
        if len(state.get("shuffles", ())) != len(shufflers):
            raise ValueError("The state is not from a data set with the same kind of sampler.")
        for shuffler, passes in zip(shufflers, state["shuffles"], strict=True):
            shuffler.passes = int(passes)


def DataLoader(dataset: Dataset, *args: Any, **kargs: Any) -> Dataset:  # noqa: N802
    """Set the data set's attributes, given as to `Dataset`, and return it."""
    check_type("DataLoader", dataset, Dataset, "a Dataset")
    names = ("batch_size", "shuffle", "drop_last", "num_workers")
    if len(args) > len(names):
        raise TypeError(f"DataLoader takes only {', '.join(names)} by position.")
    return dataset.set_attrs(**dict(zip(names, args, strict=False)), **kargs)


def _check_setting(name: str, value: Any) -> None:
    if name not in _MINIMUMS or (name == "total_len" and value is None):
        return
    if not isinstance(value, Integral) or value < _MINIMUMS[name]:
        raise ValueError(
            f"{name} must be a whole number from {_MINIMUMS[name]} up, but is {value!r}."
        )


def _mapped(function: Any, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return {key: function(value) for key, value in batch.items()}
    return [function(each) for each in batch] if isinstance(batch, list | tuple) else batch


class VarDataset(Dataset):
    """Sample n is row n of each Var, as they were when the data set was made."""

    def __init__(self, *args: VarLike) -> None:
        super().__init__()
        self._arrays = [as_var(each).numpy() for each in args]
        lengths = [len(each) for each in self._arrays]
        if len(set(lengths)) != 1:
            raise ShapeError(f"VarDataset needs Vars of one length, but got lengths {lengths}.")
        self.set_attrs(total_len=lengths[0])

    def __getitem__(self, index: Any) -> list[Var]:
        return [Var(each[index], each.dtype.name) for each in self._arrays]

    def collate_batch(self, batch: Sequence[Any]) -> Any:
        """The rows of a vector, each of shape [1], make a vector again."""
        fields = super().collate_batch(batch)
        if not isinstance(fields, list | tuple):
            return fields
        vectors = {n for n, each in enumerate(self._arrays) if each.ndim == 1}
        return [
            x.squeeze(1) if n in vectors and isinstance(x, Var) and x.shape[1:] == [1] else x
            for n, x in enumerate(fields)
        ]

    def __load_batch__(self, indices: list[Any]) -> Any:
        own = type(self).__getitem__, type(self).collate_batch
        if own != (VarDataset.__getitem__, VarDataset.collate_batch):
            return super().__load_batch__(indices)
        return self[np.array(indices)]


TensorDataset = VarDataset


class ImageFolder(Dataset):
    """Samples are (RGB image, class), from files such as `root/cat/1.jpg`.

    Classes are numbered in sorted order. Hidden files, and those of other kinds, are skipped.
    A class without an image is an error, unless `allow_empty` is set.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        transform: Callable[[Any], Any] | None = None,
        *,
        allow_empty: bool = False,
    ) -> None:
        super().__init__()
        self.root = root
        self.transform = transform
        self.classes, self.imgs = classified_images(Path(root).expanduser(), allow_empty)
        self.class_to_idx = {name: number for number, name in enumerate(self.classes)}
        self.set_attrs(total_len=len(self.imgs))

    def __getitem__(self, index: int) -> tuple[Any, int]:
        path, label = self.imgs[index]
        image = read_rgb(path)
        return image if self.transform is None else self.transform(image), label
