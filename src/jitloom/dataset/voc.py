"""The segmentation task of PASCAL VOC (Everingham et al., 2010)."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from jitloom.dataset.dataset import Dataset, dataset_root
from jitloom.loading._images import read_rgb

__all__ = ["VOC"]

_SIZE = 513, 513


class VOC(Dataset):
    """Samples are bytes: an image of [3, 513, 513], and its classes of [513, 513].

    `data_root` holds JPEGImages, SegmentationClass and ImageSets. Nothing is downloaded.
    """

    NUM_CLASSES = 21

    def __init__(
        self, data_root: str | os.PathLike[str] = f"{dataset_root}/voc/", split: str = "train"
    ) -> None:
        super().__init__()
        self.data_root, self.split = data_root, split
        root = Path(data_root).expanduser()
        names = (root / "ImageSets" / "Segmentation" / f"{split}.txt").read_text("utf-8").split()
        self.image_path = [str(root / "JPEGImages" / f"{name}.jpg") for name in names]
        self.label_path = [str(root / "SegmentationClass" / f"{name}.png") for name in names]
        for path in (*self.image_path, *self.label_path):
            if not Path(path).is_file():
                raise FileNotFoundError(f"VOC's split {split!r} needs {path}, which is missing.")
        self.set_attrs(total_len=len(names))

    def __getitem__(self, index: int) -> tuple[NDArray[Any], NDArray[Any]]:
        image = np.array(read_rgb(self.image_path[index]).resize(_SIZE))
        with Image.open(self.label_path[index]) as classes:
            labels = np.array(classes.resize(_SIZE, Image.Resampling.NEAREST))
        return image.transpose(2, 0, 1), labels
