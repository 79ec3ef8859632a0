"""A folder in MNIST's layout: images and labels as IDX files, for "train" and for "t10k"."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitloom.loading._idx import read_idx

MAX_CLASSES = 65536
RANKS = {"images": 3, "labels": 1}


def published_name(split: str, kind: str) -> str:
    return f"{split}-{kind}-idx{RANKS[kind]}-ubyte.gz"


def find_file(folder: Path, split: str, kind: str) -> Path | None:
    """Archivers turn the last dash into a dot, and some sets add a prefix or say "test"."""
    names = "t10k|test" if split == "t10k" else split
    pattern = re.compile(
        rf"([^.].*[-_])?({names})[-_]{kind}[-_.]idx{RANKS[kind]}[-_.]ubyte(\.gz)?", re.I
    )
    listed = folder.iterdir() if folder.is_dir() else ()
    found = sorted(path for path in listed if path.is_file() and pattern.fullmatch(path.name))
    if len({pattern.sub(r"\1", path.name) for path in found}) > 1:
        raise ValueError(f"{folder} holds several sets: {', '.join(path.name for path in found)}.")
    return found[0] if found else None


def read_split(folder: Path, split: str) -> tuple[NDArray[Any], NDArray[np.int32]]:
    """Images of [count, height, width] and their labels. Bad files are a `ValueError`."""
    pixels, labels = _read(folder, split, "images"), _read(folder, split, "labels")
    if len(pixels) != len(labels) or pixels.size == 0:
        raise ValueError(
            f"The {split} files in {folder} hold images of {pixels.shape} and {len(labels)} labels."
        )
    if labels.dtype.kind == "f" or not 0 <= labels.min() <= labels.max() < MAX_CLASSES:
        raise ValueError(f"The {split} labels must be whole numbers from 0 to {MAX_CLASSES - 1}.")
    if pixels.dtype.kind == "f" and not np.isfinite(pixels).all():
        raise ValueError(f"The {split} images in {folder} hold NaN or infinity.")
    return pixels, labels.astype(np.int32)


def _read(folder: Path, split: str, kind: str) -> NDArray[Any]:
    path = find_file(folder, split, kind)
    if path is None:
        name = published_name(split, kind).removesuffix(".gz")
        raise FileNotFoundError(f"{folder} has no {name}, gzipped or not.")
    array = read_idx(path)
    if array.ndim != RANKS[kind]:
        raise ValueError(f"{path} should have {RANKS[kind]} axes, but has shape {array.shape}.")
    return array
