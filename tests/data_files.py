"""Writers for the formats in which data sets are published."""

import gzip
import struct

import numpy as np

_CODES = {"uint8": 0x08, "int32": 0x0C, "float32": 0x0D}


def idx(array):
    header = struct.pack(
        f">HBB{array.ndim}I", 0, _CODES[array.dtype.name], array.ndim, *array.shape
    )
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def bars(count):
    """Images of 6x5 whose label, from 0 to 2, says which row is bright."""
    labels = np.arange(count, dtype=np.uint8) % 3
    images = np.random.default_rng(count).integers(50, size=(count, 6, 5), dtype=np.uint8)
    images[np.arange(count), 2 * labels] = 255
    return images, labels


def write_mnist(folder, name="{split}-{kind}-idx{rank}-ubyte", gzipped=False):
    folder.mkdir(exist_ok=True)
    for split, count in (("train", 192), ("t10k", 30)):
        for kind, array in zip(("images", "labels"), bars(count), strict=True):
            path = folder / name.format(split=split, kind=kind, rank=array.ndim)
            path.write_bytes(gzip.compress(idx(array)) if gzipped else idx(array))
    return folder
