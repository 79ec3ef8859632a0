"""The demo's images: the packaged UCI digits, or a folder in MNIST's layout."""

from __future__ import annotations

from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import jitloom as jt
from jitloom._data.mnist import read_split
from jitloom.cli._usage import UsageError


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
    training, test = (Images(pixels[part], labels[part], 16) for part in (~held_out, held_out))
    return training, test


def idx_folder(folder: Path) -> tuple[Images, Images]:
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder.")
    try:
        pixels, labels = read_split(folder, "train")
        test_pixels, test_labels = read_split(folder, "t10k")
    except (OSError, ValueError) as error:
        raise UsageError(str(error)) from None
    if pixels.shape[1:] != test_pixels.shape[1:]:
        raise UsageError(
            f"Training images are {pixels.shape[1:]}, but test images {test_pixels.shape[1:]}."
        )
    brightest = max(abs(float(pixels.max())), abs(float(pixels.min()))) or 1.0
    return Images(pixels, labels, brightest), Images(test_pixels, test_labels, brightest)
