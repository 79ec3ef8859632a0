"""Image transforms. They take and give Pillow images or NumPy arrays, and make no new Vars."""

from jitloom._jittor.transform import function_pil
from jitloom._jittor.transform.base import (
    Compose,
    ImageNormalize,
    Lambda,
    RandomApply,
    RandomChoice,
    RandomOrder,
    ToPILImage,
    ToTensor,
    image_normalize,
    pil_to_tensor,
    to_pil_image,
    to_tensor,
)
from jitloom._jittor.transform.colour import (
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
from jitloom._jittor.transform.geometry import (
    CenterCrop,
    Crop,
    FiveCrop,
    RandomAffine,
    RandomCrop,
    RandomCropAndResize,
    RandomHorizontalFlip,
    RandomPerspective,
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

RandomResizedCrop = RandomSizedCrop = RandomCropAndResize
