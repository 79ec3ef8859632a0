"""Cropping, resizing, flipping and warping. A size is one number, or (height, width)."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
from PIL import Image

from jitloom._engine.errors import ShapeError
from jitloom._jittor.transform.base import RandomTransform, Transform, as_image

Size: TypeAlias = int | Sequence[int]
Corners: TypeAlias = list[tuple[int, int]]
BILINEAR = Image.Resampling.BILINEAR
ATTEMPTS = 10


def _pair(size: Any) -> tuple[int, int]:
    given: list[Any] = [size] if isinstance(size, Real) else list(size)
    if len(given) not in (1, 2) or not all(hasattr(n, "__int__") and n >= 1 for n in given):
        raise ValueError(f"A size is a positive number or (height, width), but got {size!r}.")
    return int(given[0]), int(given[-1])


def _number_range(who: object, name: str, given: Any) -> tuple[float, float]:
    """(least, greatest), given as such or as a distance from zero."""
    limits = tuple(given) if np.ndim(given) else (-given, given)
    if len(limits) != 2 or limits[0] > limits[1]:
        raise ValueError(f"{type(who).__name__} got {name}={given}, which is no range.")
    return limits[0], limits[1]


def _fill_colour(image: Image.Image, fill: Any) -> Any:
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


def _max_offsets(who: object, image: Image.Image, size: tuple[int, int]) -> tuple[int, int]:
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
        down, across = _max_offsets(self, image, self.size)
        return crop(image, random.randint(0, down), random.randint(0, across), *self.size)


class FiveCrop(_Sized):
    """The four corners in reading order, then the centre."""

    def __call__(self, img: Any) -> tuple[Image.Image, ...]:
        image = as_image(img)
        down, across = _max_offsets(self, image, self.size)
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
        part = self.get_params(image, self.scale, self.ratio)
        return crop_and_resize(image, *part, self.size, self.interpolation)

    @staticmethod
    def get_params(
        img: Image.Image, scale: Sequence[float], ratio: Sequence[float]
    ) -> tuple[int, int, int, int]:
        """Draws the part's top, left, height and width."""
        narrowest, widest = ratio
        for _ in range(ATTEMPTS):
            area = random.uniform(*scale) * img.height * img.width
            aspect = narrowest * (widest / narrowest) ** random.random()
            height, width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
            if 0 < height <= img.height and 0 < width <= img.width:
                top, left = (random.randint(0, n) for n in (img.height - height, img.width - width))
                return top, left, height, width
        height = min(img.height, max(round(img.width / narrowest), 1))
        width = min(img.width, max(round(img.height * widest), 1))
        return (img.height - height) // 2, (img.width - width) // 2, height, width


class RandomHorizontalFlip(RandomTransform):
    """`hflip` with probability `p`."""

    def __call__(self, img: Any) -> Image.Image:
        return hflip(img) if self._is_applied() else as_image(img)


class RandomVerticalFlip(RandomTransform):
    """`vflip` with probability `p`."""

    def __call__(self, img: Any) -> Image.Image:
        return vflip(img) if self._is_applied() else as_image(img)


def rotate(
    img: Any,
    angle: float,
    resample: int = Image.Resampling.NEAREST,
    expand: bool = False,
    center: tuple[float, float] | None = None,
    fill: Any = None,
) -> Image.Image:
    """Anticlockwise, in degrees."""
    image, method = as_image(img), Image.Resampling(int(resample))
    return image.rotate(angle, method, expand, center, fillcolor=_fill_colour(image, fill))


def affine(
    img: Any,
    angle: float,
    translate: Sequence[float],
    scale: float,
    shear: float | Sequence[float],
    resample: int = Image.Resampling.NEAREST,
    fillcolor: Any = None,
) -> Image.Image:
    """Shear, rotate clockwise and scale about the centre, and then shift by (x, y) pixels."""
    image = as_image(img)
    turn, across, down = np.radians([angle, *np.ravel(shear), 0][:3])
    rotation = np.array([[math.cos(turn), -math.sin(turn)], [math.sin(turn), math.cos(turn)]])
    linear = rotation @ [[1, 0], [-math.tan(down), 1]] @ [[1, -math.tan(across)], [0, 1]]
    back, centre = np.linalg.inv(linear * scale), np.array(image.size) / 2
    # Pillow wants to know where each pixel of the result comes from.
    source = np.column_stack([back, centre - back @ (centre + translate)]).ravel().tolist()
    method, fill = Image.Resampling(int(resample)), _fill_colour(image, fillcolor)
    return image.transform(image.size, Image.Transform.AFFINE, source, method, fillcolor=fill)


class RandomRotation(Transform):
    """Rotates anticlockwise by an angle in (least, greatest), or within `degrees` of zero."""

    def __init__(
        self,
        degrees: float | Sequence[float],
        resample: int = Image.Resampling.NEAREST,
        expand: bool = False,
        center: tuple[float, float] | None = None,
        fill: Any = None,
    ) -> None:
        self.degrees = _number_range(self, "degrees", degrees)
        self.resample, self.expand = Image.Resampling(int(resample)), expand
        self.center, self.fill = center, fill

    def __call__(self, img: Any) -> Image.Image:
        image = as_image(img)
        angle = self.get_params(self.degrees)
        return rotate(image, angle, self.resample, self.expand, self.center, self.fill)

    @staticmethod
    def get_params(degrees: Sequence[float]) -> float:
        """Draws the angle."""
        return random.uniform(*degrees)


class RandomAffine(Transform):
    """Shears, rotates clockwise and scales about the centre, and then shifts.

    `degrees` and `shear` are a (least, greatest) pair, or a distance from zero; a `shear` of four
    numbers also shears vertically. `translate` is the greatest shift, as shares of (width, height).
    """

    def __init__(
        self,
        degrees: float | Sequence[float],
        translate: Sequence[float] | None = None,
        scale: Sequence[float] | None = None,
        shear: float | Sequence[float] | None = None,
        resample: int = Image.Resampling.NEAREST,
        fillcolor: Any = 0,
    ) -> None:
        self.degrees = _number_range(self, "degrees", degrees)
        self.translate = None if translate is None else tuple(translate)
        shares = (0, 0) if self.translate is None else self.translate
        if len(shares) != 2 or not 0 <= min(shares) <= max(shares) <= 1:
            raise ValueError(f"translate must be two shares from 0 to 1, but is {translate}.")
        self.scale = None if scale is None else _number_range(self, "scale", scale)
        if self.scale is not None and self.scale[0] <= 0:
            raise ValueError(f"scale must be a positive (least, greatest), but is {scale}.")
        given = np.asarray(0 if shear is None else shear)
        across, down = given.reshape(2, 2).tolist() if given.size == 4 else (given.tolist(), 0)
        self.shear = (*_number_range(self, "shear", across), *_number_range(self, "shear", down))
        self.resample, self.fillcolor = Image.Resampling(int(resample)), fillcolor

    def __call__(self, img: Any) -> Image.Image:
        image = as_image(img)
        drawn = self.get_params(self.degrees, self.translate, self.scale, self.shear, image.size)
        return affine(image, *drawn, self.resample, self.fillcolor)

    @staticmethod
    def get_params(
        degrees: Sequence[float],
        translate: Sequence[float] | None,
        scale_ranges: Sequence[float] | None,
        shears: Sequence[float] | None,
        img_size: Sequence[int],
    ) -> tuple[float, tuple[float, ...], float, list[float]]:
        """Draws the angle, the shift, the scale and the two shears."""
        angle, limits = random.uniform(*degrees), [*(shears or ()), 0, 0, 0, 0]
        shear = [random.uniform(*limits[:2]), random.uniform(*limits[2:4])]
        scale = random.uniform(*scale_ranges or (1, 1))
        most = np.multiply(img_size, translate or 0)
        return angle, tuple([round(random.uniform(-n, n)) for n in most]), scale, shear


class RandomPerspective(RandomTransform):
    """Moves each corner inward, by up to `distortion_scale` of the way to the centre."""

    def __init__(
        self,
        distortion_scale: float = 0.5,
        p: float = 0.5,
        interpolation: int = Image.Resampling.BICUBIC,
    ) -> None:
        if not 0 <= distortion_scale <= 1:
            raise ValueError(f"distortion_scale must be from 0 to 1, but is {distortion_scale}.")
        super().__init__(p)
        self.distortion_scale = distortion_scale
        self.interpolation = Image.Resampling(int(interpolation))

    @staticmethod
    def get_params(width: int, height: int, distortion_scale: float) -> tuple[Corners, Corners]:
        """The (x, y) of the corners, clockwise from the top left, and where they are moved."""

        def inward(position: int, extent: int) -> int:
            step = random.randint(0, int(distortion_scale * (extent // 2)))
            return position - step if position else step

        corners = [(0, 0), (width - 1, 0), (width - 1, height - 1), (0, height - 1)]
        return corners, [(inward(x, width), inward(y, height)) for x, y in corners]

    def __call__(self, img: Any) -> Image.Image:
        image = as_image(img)
        if not self._is_applied():
            return image
        corners, moved = self.get_params(*image.size, self.distortion_scale)
        equations = []
        for (u, v), (x, y) in zip(corners, moved, strict=True):
            equations += [[x, y, 1, 0, 0, 0, -u * x, -u * y], [0, 0, 0, x, y, 1, -v * x, -v * y]]
        source = np.linalg.lstsq(np.array(equations), np.ravel(corners))[0].tolist()
        return image.transform(image.size, Image.Transform.PERSPECTIVE, source, self.interpolation)
