"""The base of the transforms, composing them, and converting between images and arrays."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from jitloom._engine.errors import ShapeError
from jitloom._jittor.var import Var


class Transform:
    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({settings})"


class RandomTransform(Transform):
    """A transform that is applied with probability `p`, drawn from Python's `random`."""

    def __init__(self, p: float = 0.5) -> None:
        if not 0 <= p <= 1:
            raise ValueError(f"{type(self).__name__} needs p from 0 to 1, but got {p}.")
        self.p = p

    def _is_applied(self) -> bool:
        return random.random() < self.p


def _checked(who: object, transforms: Iterable[Callable[..., Any]]) -> list[Callable[..., Any]]:
    listed = list(transforms)
    for each in listed:
        if not callable(each) or (isinstance(each, type) and issubclass(each, Transform)):
            raise TypeError(f"{type(who).__name__} takes transforms, but got {each!r}.")
    return listed


class Compose(Transform):
    """Applies each transform in turn. Given several arguments, each takes and returns them all."""

    def __init__(self, transforms: Iterable[Callable[..., Any]]) -> None:
        self.transforms = _checked(self, transforms)

    def __call__(self, *data: Any) -> Any:
        result = data[0] if len(data) == 1 else data
        for transform in self.transforms:
            result = transform(result) if len(data) == 1 else transform(*result)
        return result


class Lambda(Transform):
    """Any function as a transform."""

    def __init__(self, lambd: Callable[[Any], Any]) -> None:
        (self.lambd,) = _checked(self, [lambd])

    def __call__(self, img: Any) -> Any:
        return self.lambd(img)


class RandomApply(RandomTransform):
    """Applies all of the transforms, or none."""

    def __init__(self, transforms: Iterable[Callable[..., Any]], p: float = 0.5) -> None:
        super().__init__(p)
        self.transforms = _checked(self, transforms)

    def __call__(self, img: Any) -> Any:
        return Compose(self.transforms)(img) if self._is_applied() else img


class RandomChoice(Compose):
    """Applies one of the transforms."""

    def __call__(self, *data: Any) -> Any:
        return random.choice(self.transforms)(*data)


class RandomOrder(Compose):
    """Applies the transforms in a new order each time."""

    def __call__(self, *data: Any) -> Any:
        return Compose(random.sample(self.transforms, len(self.transforms)))(*data)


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
        pixels = (pixels.clip(0, 1) * 255).astype(np.uint8)
    elif pixels.dtype == np.int16 and pixels.ndim == 2 and mode in (None, "I;16"):
        pixels = pixels.view(np.uint16)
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
    means, stds = (np.asarray(each, np.float32).reshape(-1, 1, 1) for each in (mean, std))
    if not stds.all():
        raise ValueError(f"std cannot hold a zero, but is {stds.ravel().tolist()}.")
    channels = pixels.shape[-3] if pixels.ndim >= 3 else 1
    # One channel may broadcast over three means: programs feed grey images to RGB networks so.
    if len({channels, len(means), len(stds)} - {1}) > 1:
        raise ShapeError(
            f"{len(means)} means and {len(stds)} deviations do not fit an image of shape "
            f"{list(pixels.shape)}.",
            hint="Its channels must come first.",
        )
    return (pixels - means) / stds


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
