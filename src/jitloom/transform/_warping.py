"""Random affine and perspective distortions."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from PIL import Image

from jitloom.transform._combining import Sometimes, Transform
from jitloom.transform._conversion import as_image
from jitloom.transform._geometry import fill_for, number_range

Corners: TypeAlias = list[tuple[int, int]]


class RandomAffine(Transform):
    """Shears, turns clockwise and scales about the centre, and then shifts.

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
        self.degrees = number_range(self, "degrees", degrees)
        self.translate = None if translate is None else tuple(translate)
        shares = (0, 0) if self.translate is None else self.translate
        if len(shares) != 2 or not 0 <= min(shares) <= max(shares) <= 1:
            raise ValueError(f"translate must be two shares from 0 to 1, but is {translate}.")
        self.scale = None if scale is None else number_range(self, "scale", scale)
        if self.scale is not None and self.scale[0] <= 0:
            raise ValueError(f"scale must be a positive (least, greatest), but is {scale}.")
        given = np.asarray(0 if shear is None else shear)
        across, down = given.reshape(2, 2).tolist() if given.size == 4 else (given.tolist(), 0)
        self.shear = (*number_range(self, "shear", across), *number_range(self, "shear", down))
        self.resample, self.fillcolor = Image.Resampling(int(resample)), fillcolor

    def __call__(self, img: Any) -> Image.Image:
        image = as_image(img)
        angle, across, down = (
            math.radians(random.uniform(*limits))
            for limits in (self.degrees, self.shear[:2], self.shear[2:])
        )
        turn = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
        linear = turn @ [[1, 0], [-math.tan(down), 1]] @ [[1, -math.tan(across)], [0, 1]]
        back = np.linalg.inv(linear * random.uniform(*self.scale or (1, 1)))
        size = np.array(image.size)
        shift = np.round([random.uniform(-most, most) for most in size * (self.translate or 0)])
        # Pillow wants to know where each pixel of the result comes from.
        source = np.column_stack([back, size / 2 - back @ (size / 2 + shift)]).ravel().tolist()
        fill = fill_for(image, self.fillcolor)
        return image.transform(
            image.size, Image.Transform.AFFINE, source, self.resample, fillcolor=fill
        )


class RandomPerspective(Sometimes):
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
        if not self._acts():
            return image
        corners, moved = self.get_params(*image.size, self.distortion_scale)
        equations = []
        for (u, v), (x, y) in zip(corners, moved, strict=True):
            equations += [[x, y, 1, 0, 0, 0, -u * x, -u * y], [0, 0, 0, x, y, 1, -v * x, -v * y]]
        source = np.linalg.lstsq(np.array(equations), np.ravel(corners))[0].tolist()
        return image.transform(image.size, Image.Transform.PERSPECTIVE, source, self.interpolation)
