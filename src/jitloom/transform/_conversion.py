"""Between Pillow's images and channel-first arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from jitloom._engine.errors import ShapeError
from jitloom._var.tensor import Var
from jitloom.transform._combining import Transform


def pil_to_tensor(pic: Image.Image) -> NDArray[Any]:
    """The pixels as [channels, height, width], unscaled. A palette image gives its indices."""
    if not isinstance(pic, Image.Image):
        raise TypeError(f"Expected a Pillow image, but got a {type(pic).__name__}.")
    pixels = np.asarray(pic.convert("L") if pic.mode == "1" else pic)
    return np.array(np.atleast_3d(pixels).transpose(2, 0, 1), pixels.dtype.name, order="C")


def to_tensor(pic: Any) -> Any:
    """An image as [channels, height, width], with bytes scaled to [0, 1].

    An array keeps the order of its axes, and a Var is returned as it is.
    """
    if isinstance(pic, Var):
        return pic
    if isinstance(pic, tuple):
        return np.stack([to_tensor(each) for each in pic])
    pixels = pic if isinstance(pic, np.ndarray) else pil_to_tensor(pic)
    if pixels.ndim not in (2, 3):
        raise ShapeError(f"to_tensor expects 2 or 3 axes, but got shape {list(pixels.shape)}.")
    pixels = pixels[None] if pixels.ndim == 2 else pixels
    return pixels / np.float32(255) if pixels.dtype == np.uint8 else pixels


def to_pil_image(pic: Any, mode: str | None = None) -> Image.Image:
    """An image from [height, width], or from three axes with up to 4 channels last or first.

    Floats are taken to lie in [0, 1]. One channel of them stays floats, unless `mode` is "L".
    """
    if not isinstance(pic, Var | np.ndarray):
        raise TypeError(f"Expected an image, an array or a Var, but got a {type(pic).__name__}.")
    pixels = np.asarray(pic)
    if pixels.ndim == 3 and pixels.shape[2] > 4 >= pixels.shape[0]:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[:, :, 0]
    if pixels.ndim not in (2, 3) or pixels.shape[2:] > (4,):
        raise ShapeError(f"An array of shape {list(pic.shape)} is not an image.")
    if pixels.dtype.kind == "f" and pixels.ndim == 2 and mode in (None, "F"):
        pixels = pixels.astype(np.float32)
    elif pixels.dtype.kind == "f":
        if pixels.size and not -0.5 <= pixels.min() <= pixels.max() <= 1.5:
            raise ValueError(
                f"An image's floats must lie in [0, 1], but span {pixels.min()} to {pixels.max()}."
            )
        pixels = np.rint(pixels.clip(0, 1) * 255).astype(np.uint8)
    image = Image.fromarray(pixels)
    if mode in (None, image.mode):
        return image
    if pixels.dtype != np.uint8 or Image.getmodebands(mode) != len(image.getbands()):
        raise ValueError(f"{pixels.dtype} of shape {list(pic.shape)} cannot have mode {mode!r}.")
    return Image.frombytes(mode, image.size, pixels.tobytes())


def as_image(img: Any) -> Image.Image:
    return img if isinstance(img, Image.Image) else to_pil_image(img)


def image_normalize(img: Any, mean: float | Sequence[float], std: float | Sequence[float]) -> Any:
    """`(img - mean) / std` for each channel. A Pillow image goes through `to_tensor` first."""
    pixels = img if isinstance(img, Var | np.ndarray) else to_tensor(img)
    centre, spread = (np.asarray(each, np.float32).reshape(-1, 1, 1) for each in (mean, std))
    if not spread.all():
        raise ValueError(f"std cannot hold a zero, but is {spread.ravel().tolist()}.")
    channels = pixels.shape[-3] if pixels.ndim >= 3 else 1
    # One channel may spread over three means: programs feed grey images to RGB networks so.
    if len({channels, len(centre), len(spread)} - {1}) > 1:
        raise ShapeError(
            f"{len(centre)} means and {len(spread)} deviations do not fit an image of shape "
            f"{list(pixels.shape)}.",
            hint="Its channels must come first.",
        )
    return (pixels - centre) / spread


class ToTensor(Transform):
    """`to_tensor` as a transform."""

    def __call__(self, pic: Any) -> Any:
        return to_tensor(pic)


class ToPILImage(Transform):
    """`to_pil_image` as a transform."""

    def __init__(self, mode: str | None = None) -> None:
        self.mode = mode

    def __call__(self, pic: Any) -> Image.Image:
        return to_pil_image(pic, self.mode)


class ImageNormalize(Transform):
    """`image_normalize` as a transform."""

    def __init__(self, mean: float | Sequence[float], std: float | Sequence[float]) -> None:
        self.mean, self.std = mean, std

    def __call__(self, img: Any) -> Any:
        return image_normalize(img, self.mean, self.std)
