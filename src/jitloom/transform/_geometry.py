"""Cropping, resizing, flipping and turning. A size is one number, or (height, width)."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
from PIL import Image

from jitloom._engine.errors import ShapeError
from jitloom.transform._combining import Sometimes, Transform
from jitloom.transform._conversion import as_image

Size: TypeAlias = int | Sequence[int]
BILINEAR = Image.Resampling.BILINEAR
ATTEMPTS = 10


def _pair(size: Any) -> tuple[int, int]:
    given: list[Any] = [size] if isinstance(size, Real) else list(size)
    if len(given) not in (1, 2) or not all(hasattr(n, "__int__") and n >= 1 for n in given):
        raise ValueError(f"A size is a positive number or (height, width), but got {size!r}.")
    return int(given[0]), int(given[-1])


def number_range(who: object, name: str, given: Any) -> tuple[float, float]:
    """(least, greatest), given as such or as a distance from zero."""
    limits = tuple(given) if np.ndim(given) else (-given, given)
    if len(limits) != 2 or limits[0] > limits[1]:
        raise ValueError(f"{type(who).__name__} got {name}={given}, which is no range.")
    return limits[0], limits[1]


def fill_for(image: Image.Image, fill: Any) -> Any:
    """One number is a grey; Pillow would take it for a red."""
    bands = len(image.getbands())
    return (fill,) * bands if isinstance(fill, Real) and bands > 1 else fill


def crop(img: Any, top: float, left: float, height: int, width: int) -> Image.Image:
    """What lies outside the image is black."""
    top, left = round(top), round(left)
    return as_image(img).crop((left, top, left + width, top + height))


def center_crop(img: Any, output_size: Size) -> Image.Image:
    """The middle of the image, which is padded with black if it is too small."""
    image, (height, width) = as_image(img), _pair(output_size)
    top, left = round((image.height - height) / 2), round((image.width - width) / 2)
    return crop(image, top, left, height, width)


def resize(img: Any, size: Size, interpolation: int = BILINEAR) -> Image.Image:
    """Here one number is the length of the shorter side, and the proportions are kept."""
    image, (height, width) = as_image(img), _pair(size)
    if isinstance(size, Real):
        width, height = (round(height * side / min(image.size)) for side in image.size)
    return image.resize((width, height), interpolation)


def crop_and_resize(
    img: Any,
    top: int,
    left: int,
    height: int,
    width: int,
    size: Size,
    interpolation: int = BILINEAR,
) -> Image.Image:
    """`crop`, and then `resize`."""
    return resize(crop(img, top, left, height, width), size, interpolation)


def hflip(img: Any) -> Image.Image:
    """Left and right swapped."""
    return as_image(img).transpose(Image.Transpose.FLIP_LEFT_RIGHT)


def vflip(img: Any) -> Image.Image:
    """Top and bottom swapped."""
    return as_image(img).transpose(Image.Transpose.FLIP_TOP_BOTTOM)


def _slack(who: object, image: Image.Image, size: tuple[int, int]) -> tuple[int, int]:
    if size[0] > image.height or size[1] > image.width:
        raise ShapeError(
            f"{type(who).__name__} cannot cut {size} out of {(image.height, image.width)}."
        )
    return image.height - size[0], image.width - size[1]


class Resize(Transform):
    """One number makes a square."""

    def __init__(self, size: Size, mode: int = BILINEAR) -> None:
        self.size, self.mode = _pair(size), mode

    def __call__(self, img: Any) -> Image.Image:
        return resize(img, self.size, self.mode)


class Crop(Transform):
    """Cuts out a fixed rectangle."""

    def __init__(self, top: int, left: int, height: int, width: int) -> None:
        self.top, self.left, self.height, self.width = top, left, height, width

    def __call__(self, img: Any) -> Image.Image:
        return crop(img, self.top, self.left, self.height, self.width)


class _Sized(Transform):
    def __init__(self, size: Size) -> None:
        self.size = _pair(size)


class CenterCrop(_Sized):
    """Cuts `size` out of the middle."""

    def __call__(self, img: Any) -> Image.Image:
        return center_crop(img, self.size)


class RandomCrop(_Sized):
    """Cuts `size` out at a random place."""

    def __call__(self, img: Any) -> Image.Image:
        image = as_image(img)
        down, across = _slack(self, image, self.size)
        return crop(image, random.randint(0, down), random.randint(0, across), *self.size)


class FiveCrop(_Sized):
    """The four corners in reading order, then the centre."""

    def __call__(self, img: Any) -> tuple[Image.Image, ...]:
        image = as_image(img)
        down, across = _slack(self, image, self.size)
        corners = [crop(image, top, left, *self.size) for top in (0, down) for left in (0, across)]
        return *corners, center_crop(image, self.size)


class TenCrop(FiveCrop):
    """The five crops of the image, then those of its mirror image."""

    def __init__(self, size: Size, vertical_flip: bool = False) -> None:
        super().__init__(size)
        self.vertical_flip = vertical_flip

    def __call__(self, img: Any) -> tuple[Image.Image, ...]:
        mirrored = vflip(img) if self.vertical_flip else hflip(img)
        return super().__call__(img) + super().__call__(mirrored)


class RandomCropAndResize(_Sized):
    """Resizes a part whose share of the area lies in `scale`, and width / height in `ratio`."""

    def __init__(
        self,
        size: Size,
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: int = BILINEAR,
    ) -> None:
        for name, pair in (("scale", scale), ("ratio", ratio)):
            if len(pair) != 2 or not 0 < pair[0] <= pair[1]:
                raise ValueError(f"{name} must be a positive (least, greatest), but is {pair}.")
        super().__init__(size)
        self.scale, self.ratio, self.interpolation = scale, ratio, interpolation

    def __call__(self, img: Any) -> Image.Image:
        image = as_image(img)
        return resize(self._part(image), self.size, self.interpolation)

    def _part(self, image: Image.Image) -> Image.Image:
        narrowest, widest = self.ratio
        for _ in range(ATTEMPTS):
            area = random.uniform(*self.scale) * image.height * image.width
            aspect = narrowest * (widest / narrowest) ** random.random()
            height, width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
            if 0 < height <= image.height and 0 < width <= image.width:
                return RandomCrop((height, width))(image)
        height = min(image.height, max(round(image.width / narrowest), 1))
        return center_crop(image, (height, min(image.width, max(round(image.height * widest), 1))))


class RandomHorizontalFlip(Sometimes):
    """`hflip` with probability `p`."""

    def __call__(self, img: Any) -> Image.Image:
        return hflip(img) if self._acts() else as_image(img)


class RandomVerticalFlip(Sometimes):
    """`vflip` with probability `p`."""

    def __call__(self, img: Any) -> Image.Image:
        return vflip(img) if self._acts() else as_image(img)


class RandomRotation(Transform):
    """Turns anticlockwise by an angle in (least, greatest), or within `degrees` of zero."""

    def __init__(
        self,
        degrees: float | Sequence[float],
        resample: int = Image.Resampling.NEAREST,
        expand: bool = False,
        center: tuple[float, float] | None = None,
        fill: Any = None,
    ) -> None:
        self.degrees = number_range(self, "degrees", degrees)
        self.resample, self.expand = Image.Resampling(int(resample)), expand
        self.center, self.fill = center, fill

    def __call__(self, img: Any) -> Image.Image:
        image = as_image(img)
        angle, fill = random.uniform(*self.degrees), fill_for(image, self.fill)
        return image.rotate(angle, self.resample, self.expand, self.center, fillcolor=fill)
