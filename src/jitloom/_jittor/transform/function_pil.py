"""Jittor's module of the functions behind the transforms."""

from jitloom._jittor.transform.colour import (
    adjust_brightness,
    adjust_contrast,
    adjust_gamma,
    adjust_hue,
    adjust_saturation,
    gray,
)
from jitloom._jittor.transform.geometry import (
    affine,
    center_crop,
    crop,
    hflip,
    resize,
    rotate,
    vflip,
)
from jitloom._jittor.transform.geometry import crop_and_resize as resized_crop

__all__ = ["adjust_brightness", "adjust_contrast", "adjust_gamma", "adjust_hue"]
__all__ += ["adjust_saturation", "affine", "center_crop", "crop", "gray", "hflip", "resize"]
__all__ += ["resized_crop", "rotate", "vflip"]
