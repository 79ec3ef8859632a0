"""The CIFAR images (Krizhevsky, 2009)."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from jitloom._data import cifar
from jitloom._data import download as _download
from jitloom._jittor.dataset.dataset import Dataset, dataset_root

__all__ = ["CIFAR10", "CIFAR100"]


class CIFAR10(Dataset):
    """Samples are (RGB image, class), and `len` counts them.

    `root` holds the published archive or its unpacked folder, or is that folder itself.
    """

    url = "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz"
    tgz_md5 = "c58f30108f718f92721af3b95e74349a"
    base_folder = "cifar-10-batches-py"
    _training: tuple[str, ...] = tuple(f"data_batch_{n}" for n in range(1, 6))
    _test, _meta = "test_batch", "batches.meta"
    _labels, _names = "labels", "label_names"

    def __init__(
        self,
        root: str | os.PathLike[str] = f"{dataset_root}/cifar_data/",
        train: bool = True,
        transform: Callable[[Any], Any] | None = None,
        target_transform: Callable[[Any], Any] | None = None,
        download: bool = True,
    ) -> None:
        super().__init__()
        self.root, self.train = root, train
        self.transform, self.target_transform = transform, target_transform
        source = self._source(Path(root).expanduser(), download)
        files = self._training if train else (self._test,)
        meta, *records = cifar.read_records(source, (self._meta, *files))
        parts = [
            cifar.images_and_labels(record, self._labels, source / name)
            for name, record in zip(files, records, strict=True)
        ]
        self.data = np.ascontiguousarray(np.concatenate([images for images, _ in parts]))
        self.targets = [label for _, labels in parts for label in labels]
        if not isinstance(meta.get(self._names), list):
            raise ValueError(f"{source / self._meta} has no list of {self._names}.")
        self.classes = [cifar.as_text(name) for name in meta[self._names]]
        self.class_to_idx = {name: number for number, name in enumerate(self.classes)}
        self.__real_len__()

    def _source(self, root: Path, download: bool) -> Path:
        for folder in (root / self.base_folder, root):
            if (folder / self._meta).is_file():
                return folder
        archive = root / self.url.rpartition("/")[2]
        if not archive.is_file():
            if not download:
                raise FileNotFoundError(f"{root} has no {self.base_folder} and no {archive.name}.")
            _download.download(self.url, archive, self.tgz_md5)
        return archive

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        image, label = Image.fromarray(self.data[index]), self.targets[index]
        return (
            image if self.transform is None else self.transform(image),
            label if self.target_transform is None else self.target_transform(label),
        )


class CIFAR100(CIFAR10):
    """`CIFAR10` with a hundred classes."""

    url = "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz"
    tgz_md5 = "eb9058c3a382ffc7106e4002c42a8d85"
    base_folder = "cifar-100-python"
    _training = ("train",)
    _test, _meta = "test", "meta"
    _labels, _names = "fine_labels", "fine_label_names"
