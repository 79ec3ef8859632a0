"""A folder in the layout of PASCAL VOC: lists of names, photos, and a mask for each."""

from __future__ import annotations

import unicodedata
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from jitloom._data.images import EXTENSIONS, opened, read_rgb

_CLASSES, _VOID = 21, 255


def _colour(number: int) -> int:
    """As 0xRRGGBB. VOC deals a class's bits to red, green and blue in turn, from the top down."""
    return sum((number >> bit & 1) << (23 - 8 * (bit % 3) - bit // 3) for bit in range(8))


_NUMBERS = {_colour(number): number for number in range(256)}


def listed_files(root: Path, split: str) -> tuple[list[str], list[str]]:
    """The paths of the photos and of the masks. The list has a name on each line."""
    listing = root / "ImageSets" / "Segmentation" / f"{split}.txt"
    try:
        lines = listing.read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise ValueError(f"{listing} must be saved as UTF-8, but is not: {error}.") from None
    names = [name for line in lines if (name := line.strip())]
    if not names:
        raise ValueError(f"{listing} lists no image.")
    images_in = cache(_images_by_stem)

    def find(usual: Path) -> str:
        if usual.is_file():
            return str(usual)
        if found := images_in(usual.parent).get(_composed(usual.stem)):
            return str(found)
        raise FileNotFoundError(
            f"VOC's split {split!r} needs {str(usual)!r}, which is missing. {listing} must be "
            "UTF-8, with one name on each line and no extension."
        )

    return (
        [find(root / "JPEGImages" / f"{name}.jpg") for name in names],
        [find(root / "SegmentationClass" / f"{name}.png") for name in names],
    )


def _composed(name: str) -> str:
    """macOS spells an accent in a file's name as a character of its own."""
    return unicodedata.normalize("NFC", name)


def _images_by_stem(folder: Path) -> dict[str, Path]:
    paths = sorted(folder.glob("*"), reverse=True)
    return {_composed(x.stem): x for x in paths if x.suffix.lower() in EXTENSIONS}


def read_sample(photo: str, mask: str) -> tuple[Image.Image, Image.Image]:
    """The photo in RGB, and an image of its classes."""
    image, classes = read_rgb(photo), _read_classes(mask)
    if image.size == classes.size[::-1] != classes.size:
        # The mask was drawn in a program that ignores the photo's EXIF orientation.
        image = read_rgb(photo, upright=False)
        if image.size != classes.size:
            raise ValueError(f"{mask} is turned by a quarter against {photo}.")
    return image, classes


def _read_classes(path: str) -> Image.Image:
    with opened(path) as image:
        if image.format in ("JPEG", "MPO"):
            raise ValueError("it is a JPEG, whose compression changes the classes of a mask")
        if image.mode in ("RGB", "RGBA"):
            return _from_colours(image)
        classes = np.asarray(image.getchannel(0) if image.mode in ("LA", "PA") else image)
        as_bytes = (classes != 0 if image.mode == "1" else classes).astype(np.uint8)
        return Image.fromarray(as_bytes if (as_bytes == classes).all() else classes.astype("i4"))


def _from_colours(image: Image.Image) -> Image.Image:
    """They are those of VOC's palette, or else greys whose level is the class."""
    packed = np.asarray(image)[..., :3] @ np.array([1 << 16, 1 << 8, 1])
    colours, places = np.unique(packed, return_inverse=True)
    numbers = np.array([_NUMBERS.get(colour, -1) for colour in colours.tolist()])
    is_voc = ((numbers >= 0) & (numbers < _CLASSES) | (numbers == _VOID)).all()
    if not is_voc and not (colours % 0x010101).any():
        numbers = colours & 0xFF
    if numbers.min() < 0:
        raise ValueError(
            f"its colour #{colours[numbers.argmin()]:06x} is no class of VOC's palette. Save the "
            "mask with a palette or in greys, with the class as each pixel's value"
        )
    return Image.fromarray(numbers.astype(np.uint8)[places].reshape(packed.shape))
