"""Data sets over Vars, and over a folder of images."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jitloom._data.images import classified_images, read_rgb
from jitloom._engine.errors import ShapeError
from jitloom._var.recording import VarLike, as_var
from jitloom._var.tensor import Var
from jitloom.dataset._base import Dataset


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
