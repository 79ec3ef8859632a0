"""The segmentation task of PASCAL VOC (Everingham et al., 2010)."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from jitloom._data.voc import listed_files, read_sample
from jitloom._jittor.dataset.dataset import Dataset, dataset_root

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
        self.image_path, self.label_path = listed_files(Path(data_root).expanduser(), split)
        self.set_attrs(total_len=len(self.image_path))

    def __getitem__(self, index: int) -> tuple[NDArray[Any], NDArray[Any]]:
        image, classes = read_sample(self.image_path[index], self.label_path[index])
        labels = np.array(classes.resize(_SIZE, Image.Resampling.NEAREST))
        return np.array(image.resize(_SIZE)).transpose(2, 0, 1), labels
