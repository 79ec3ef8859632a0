"""Changes of colour."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance

from jitloom._data.images import in_bytes
from jitloom._jittor.transform.base import RandomTransform, Transform, as_image, to_tensor


def gray(img: Any, num_output_channels: int = 1) -> Image.Image:
    """The image in greys, with one channel or three."""
    if num_output_channels not in (1, 3):
        raise ValueError(f"num_output_channels must be 1 or 3, but is {num_output_channels}.")
    image = in_bytes(as_image(img)).convert("L")
    return image if num_output_channels == 1 else image.convert("RGB")


def _in_colours(img: Any) -> Image.Image:
    """Arithmetic on a palette's indices would mean nothing."""
    image = as_image(img)
    return image.convert() if image.mode == "P" else in_bytes(image)


def adjust_brightness(img: Any, brightness_factor: float) -> Image.Image:
    """A factor of 0 gives black, and 1 the image itself."""
    return ImageEnhance.Brightness(_in_colours(img)).enhance(brightness_factor)


def adjust_contrast(img: Any, contrast_factor: float) -> Image.Image:
    """A factor of 0 gives one even grey, and 1 the image itself."""
    return ImageEnhance.Contrast(_in_colours(img)).enhance(contrast_factor)


def adjust_saturation(img: Any, saturation_factor: float) -> Image.Image:
    """A factor of 0 gives greys, and 1 the image itself."""
    return ImageEnhance.Color(_in_colours(img)).enhance(saturation_factor)


def adjust_hue(img: Any, hue_factor: float) -> Image.Image:
    """Turn the hue by a fraction of the colour wheel, from -0.5 to 0.5."""
    if not -0.5 <= hue_factor <= 0.5:
        raise ValueError(f"hue_factor must lie from -0.5 to 0.5, but is {hue_factor}.")
    if Image.getmodebase((image := as_image(img)).mode) == "L":
        return image
    image = _in_colours(image)
    turned = [(level + int(hue_factor * 255)) % 256 for level in range(256)]
    return _through_table(image, "HSV", [*turned, *range(256), *range(256)])


def adjust_gamma(img: Any, gamma: float, gain: float = 1) -> Image.Image:
    """`gain * x ** gamma`, for x from 0 to 1."""
    if gamma < 0:
        raise ValueError(f"gamma cannot be negative, but is {gamma}.")
    table = [min(int(255.999 * gain * (level / 255) ** gamma), 255) for level in range(256)]
    return _through_table(_in_colours(img), "RGB", 3 * table)


def _through_table(image: Image.Image, space: str, table: list[int]) -> Image.Image:
    result = image.convert("RGB").convert(space).point(table).convert("RGB").convert(image.mode)
    if image.mode in ("RGBA", "LA"):
        result.putalpha(image.getchannel("A"))
    return result


class Gray(Transform):
    """Gives an array in [0, 1]: of shape [1, h, w] or, as in Jittor, [h, w, 3]."""

    def __init__(self, num_output_channels: int = 1) -> None:
        self.num_output_channels = num_output_channels

    def __call__(self, img: Any) -> Any:
        pixels = to_tensor(gray(img, self.num_output_channels))
        return pixels if self.num_output_channels == 1 else pixels.transpose(1, 2, 0).copy()


class RandomGray(RandomTransform):
    """Keeps the number of channels."""

    def __init__(self, p: float = 0.1) -> None:
        super().__init__(p)

    def __call__(self, img: Any) -> Image.Image:
        return adjust_saturation(img, 0) if self._is_applied() else _in_colours(img)


class ColorJitter(Transform):
    """Each setting is a (least, greatest) factor, or how far the factor strays from no change."""

    def __init__(
        self,
        brightness: float | Sequence[float] = 0,
        contrast: float | Sequence[float] = 0,
        saturation: float | Sequence[float] = 0,
        hue: float | Sequence[float] = 0,
    ) -> None:
        self.brightness = _factors("brightness", brightness, 1, 0, math.inf)
        self.contrast = _factors("contrast", contrast, 1, 0, math.inf)
        self.saturation = _factors("saturation", saturation, 1, 0, math.inf)
        self.hue = _factors("hue", hue, 0, -0.5, 0.5)

    def __call__(self, img: Any) -> Image.Image:
        changes = [
            (adjust_brightness, self.brightness),
            (adjust_contrast, self.contrast),
            (adjust_saturation, self.saturation),
            (adjust_hue, self.hue),
        ]
        image = as_image(img)
        for adjust, factors in random.sample(changes, len(changes)):
            if factors is not None:
                image = adjust(image, random.uniform(*factors))
        return image


def _factors(
    name: str, given: Any, neutral: float, low: float, high: float
) -> tuple[float, ...] | None:
    pair = given if np.ndim(given) else (max(neutral - given, low), neutral + given)
    if len(pair) != 2 or not low <= pair[0] <= pair[1] <= high:
        raise ValueError(f"ColorJitter got {name}={given}, which is no range in [{low}, {high}].")
    return None if pair[0] == pair[1] == neutral else tuple(pair)
