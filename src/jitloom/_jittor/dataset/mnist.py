"""The MNIST digits (LeCun, Cortes and Burges)."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from jitloom._data import mnist
from jitloom._jittor.dataset.dataset import Dataset, dataset_root
from jitloom._jittor.transform import to_tensor

__all__ = ["MNIST"]


class MNIST(Dataset):
    """Samples are (three-channel floats in [0, 1], digit). `transform` gets an RGB image.

    `data_root` holds the IDX files, gzipped or not. Those that it lacks are downloaded.
    """

    url = "https://storage.googleapis.com/cvdf-datasets/mnist/"
    checksums: ClassVar[dict[str, str]] = {
        "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
        "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
        "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
    }

    def __init__(
        self,
        data_root: str | os.PathLike[str] = f"{dataset_root}/mnist_data/",
        train: bool = True,
        download: bool = True,
        batch_size: int = 16,
        shuffle: bool = False,
        transform: Callable[[Any], Any] | None = None,
    ) -> None:
        super().__init__(batch_size, shuffle)
        self.data_root, self.is_train, self.transform = data_root, train, transform
        folder, split = Path(data_root).expanduser(), "train" if train else "t10k"
        if download:
            mnist.complete_split(folder, split, self.url, self.checksums)
        images, labels = mnist.read_split(folder, split)
        if images.dtype != np.uint8:
            raise ValueError(f"MNIST's pixels are bytes, but those in {folder} are {images.dtype}.")
        self.mnist = {"images": images, "labels": labels}
        self.set_attrs(total_len=len(labels))

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        image = Image.fromarray(self.mnist["images"][index]).convert("RGB")
        image = image if self.transform is None else self.transform(image)
        return to_tensor(image), self.mnist["labels"][index]
