"""The demo's images: the packaged UCI digits, or a folder in MNIST's layout."""

from __future__ import annotations

import re
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import jitloom as jt
from jitloom.cli._usage import UsageError
from jitloom.loading._idx import read_idx

MAX_CLASSES = 65536


@dataclass(frozen=True)
class Images:
    pixels: NDArray[Any]
    labels: NDArray[np.int32]
    brightest: float

    def batch(self, chosen: Any) -> jt.Var:
        return jt.array(self.pixels[chosen][:, None], "float32") / self.brightest


def digits() -> tuple[Images, Images]:
    """Every fifth image is held out for the test."""
    with resources.files(__package__).joinpath("digits.npz").open("rb") as file:
        archive = np.load(file)
        pixels, labels = archive["pixels"], archive["labels"].astype(np.int32)
    held_out = np.arange(len(labels)) % 5 == 0
    return Images(pixels[~held_out], labels[~held_out], 16), Images(
        pixels[held_out], labels[held_out], 16
    )


def idx_folder(folder: Path) -> tuple[Images, Images]:
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder.")
    (pixels, labels), (test_pixels, test_labels) = (_split(folder, s) for s in ("train", "t10k"))
    if pixels.shape[1:] != test_pixels.shape[1:]:
        raise UsageError(
            f"Training images are {pixels.shape[1:]}, but test images {test_pixels.shape[1:]}."
        )
    brightest = max(abs(float(pixels.max())), abs(float(pixels.min()))) or 1.0
    return Images(pixels, labels, brightest), Images(test_pixels, test_labels, brightest)


def _split(folder: Path, split: str) -> tuple[NDArray[Any], NDArray[np.int32]]:
    pixels, labels = _read(folder, split, "images", 3), _read(folder, split, "labels", 1)
    if len(pixels) != len(labels) or pixels.size == 0:
        raise UsageError(
            f"The {split} files hold images of {pixels.shape} and {len(labels)} labels."
        )
    if labels.dtype.kind == "f" or not 0 <= labels.min() <= labels.max() < MAX_CLASSES:
        raise UsageError(f"The {split} labels must be whole numbers from 0 to {MAX_CLASSES - 1}.")
    return pixels, labels.astype(np.int32)


def _read(folder: Path, split: str, kind: str, rank: int) -> NDArray[Any]:
    """Archivers turn the last dash into a dot, and some sets add a prefix or say "test"."""
    names = "t10k|test" if split == "t10k" else split
    pattern = re.compile(rf"([^.].*[-_])?({names})[-_]{kind}[-_.]idx{rank}[-_.]ubyte(\.gz)?", re.I)
    found = sorted(p for p in folder.iterdir() if p.is_file() and pattern.fullmatch(p.name))
    if not found:
        raise UsageError(f"{folder} has no {split}-{kind}-idx{rank}-ubyte, gzipped or not.")
    if len({pattern.sub(r"\1", path.name) for path in found}) > 1:
        raise UsageError(f"{folder} holds several sets: {', '.join(path.name for path in found)}.")
    try:
        array = read_idx(found[0])
    except (OSError, ValueError) as error:
        raise UsageError(str(error)) from None
    if array.ndim != rank:
        raise UsageError(f"{found[0]} should have {rank} axes, but has shape {array.shape}.")
    return array
