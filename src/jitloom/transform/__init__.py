"""Image transforms. They take and give Pillow images or NumPy arrays, and make no new Vars."""

from jitloom.transform._colour import (
    ColorJitter,
    Gray,
    RandomGray,
    adjust_brightness,
    adjust_contrast,
    adjust_gamma,
    adjust_hue,
    adjust_saturation,
    gray,
)
from jitloom.transform._combining import Compose, Lambda, RandomApply, RandomChoice, RandomOrder
from jitloom.transform._conversion import (
    ImageNormalize,
    ToPILImage,
    ToTensor,
    image_normalize,
    pil_to_tensor,
    to_pil_image,
    to_tensor,
)
from jitloom.transform._geometry import (
    CenterCrop,
    Crop,
    FiveCrop,
    RandomCrop,
    RandomCropAndResize,
    RandomHorizontalFlip,
    RandomRotation,
    RandomVerticalFlip,
    Resize,
    TenCrop,
    center_crop,
    crop,
    crop_and_resize,
    hflip,
    resize,
    vflip,
)
from jitloom.transform._warping import RandomAffine, RandomPerspective

RandomResizedCrop = RandomSizedCrop = RandomCropAndResize

__all__ = [
    "CenterCrop", "ColorJitter", "Compose", "Crop", "FiveCrop", "Gray", "ImageNormalize", "Lambda",
    "RandomAffine", "RandomApply", "RandomChoice", "RandomCrop", "RandomCropAndResize",
    "RandomGray", "RandomHorizontalFlip", "RandomOrder", "RandomPerspective", "RandomResizedCrop",
    "RandomRotation", "RandomSizedCrop", "RandomVerticalFlip", "Resize", "TenCrop", "ToPILImage",
    "ToTensor", "adjust_brightness", "adjust_contrast", "adjust_gamma", "adjust_hue",
    "adjust_saturation", "center_crop", "crop", "crop_and_resize", "gray", "hflip",
    "image_normalize", "pil_to_tensor", "resize", "to_pil_image", "to_tensor", "vflip",
]  # fmt: skip
