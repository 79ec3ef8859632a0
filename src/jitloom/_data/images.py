"""Image files, and folders of them with a subfolder for each class."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

_EXTENSIONS = ".avif .bmp .gif .jfif .jpe .jpeg .jpg .pbm .pgm .png .ppm .tif .tiff .webp"
EXTENSIONS = frozenset(_EXTENSIONS.split())
_NEED_PLUGINS = frozenset((".heic", ".heif", ".jxl"))
"""Photos too, which count unless a converted copy lies beside them."""
DECODING_ERRORS = OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError


def turn_upright(image: Image.Image) -> None:
    # Viewers too show a photo whose EXIF is damaged.
    with suppress(SyntaxError, TypeError, ValueError, struct.error):
        ImageOps.exif_transpose(image, in_place=True)


@contextmanager
def opened(path: str | os.PathLike[str], *, upright: bool = True) -> Iterator[Image.Image]:
    """Turned as its EXIF says. A file that cannot be decoded is an `OSError` that names it."""
    try:
        with Path(path).open("rb") as file, Image.open(file) as image:
            image.load()
            if upright:
                turn_upright(image)
            yield image
    except FileNotFoundError:
        raise
    except DECODING_ERRORS as error:
        cause = "its format is unknown" if type(error) is Image.UnidentifiedImageError else error
        raise OSError(f"{path} cannot be read as an image: {cause}") from None


def read_rgb(path: str | os.PathLike[str], *, upright: bool = True) -> Image.Image:
    """Any transparency is dropped."""
    with opened(path, upright=upright) as image:
        is_masked = "transparency" in image.info and image.mode == "P"
        return (image.convert("RGBA") if is_masked else in_bytes(image)).convert("RGB")


def in_bytes(image: Image.Image) -> Image.Image:
    """With 8 bits to a channel. Pillow would clip wider greys, which leaves them white or black."""
    if image.mode[0] not in "IF":
        return image
    levels, tags = np.asarray(image), getattr(image, "tag_v2", {})
    if image.mode.startswith("I;16") or (image.format in ("PNG", "PPM") and image.mode == "I"):
        levels = levels >> tags.get(ExifTags.Base.BitsPerSample, (16,))[0] - 8
    elif image.mode == "F" and 0 <= levels.min() <= levels.max() <= 1:
        levels = np.rint(levels * 255)
    elif not 0 <= levels.min() <= levels.max() <= 255 or (levels % 1).any():
        raise ValueError(
            f"Its signed or 32-bit pixels span {levels.min()} to {levels.max()}, and nothing says "
            "which level is white. Scale them to floats in [0, 1], or to 8 or 16 unsigned bits."
        )
    is_negative = tags.get(ExifTags.Base.PhotometricInterpretation) == 0
    return Image.fromarray((255 - levels if is_negative else levels).astype(np.uint8))


def classified_images(root: Path, allow_empty: bool) -> tuple[list[str], list[tuple[str, int]]]:
    """The classes in sorted order, and each image's path with the number of its class."""
    classes = sorted(
        each.name for each in root.iterdir() if each.is_dir() and _is_visible(each.name)
    )
    found = {name: _images_below(root / name) for name in classes}
    if not any(found.values()):
        raise FileNotFoundError(
            f"{root} has no images in subfolders. Each class needs one, as in {root}/cat/1.jpg."
        )
    if not allow_empty and (empty := [name for name in classes if not found[name]]):
        raise FileNotFoundError(
            f"{root} has no image for the classes {', '.join(empty)}. Images end in "
            f"{', '.join(sorted(EXTENSIONS))}. Pass allow_empty=True if a class may have none."
        )
    return classes, [(path, n) for n, name in enumerate(classes) for path in found[name]]


def _is_visible(name: str) -> bool:
    """Not what macOS, Jupyter and Synology leave beside the pictures."""
    return not name.startswith(".") and name not in ("__MACOSX", "@eaDir")


def _images_below(top: Path) -> list[str]:
    found: list[str] = []
    waiting: list[tuple[Path, frozenset[Path]]] = [(top, frozenset([top.parent.resolve()]))]
    while waiting:
        folder, above = waiting.pop()
        real = folder.resolve()
        if real in above:  # a link back up
            continue
        with os.scandir(folder) as listing:
            entries = sorted(
                (each for each in listing if _is_visible(each.name)), key=lambda e: e.name
            )
        waiting += [(Path(each), above | {real}) for each in reversed(entries) if each.is_dir()]
        found += _images_among([each.path for each in entries if not each.is_dir()])
    return found


def _images_among(paths: list[str]) -> list[str]:
    parts = [(path, *os.path.splitext(path.lower())) for path in paths]  # noqa: PTH122 - quicker
    converted = {stem for _, stem, extension in parts if extension in EXTENSIONS}
    images = []
    for path, stem, extension in parts:
        needs_plugin = extension in _NEED_PLUGINS and stem not in converted
        if needs_plugin and extension not in Image.registered_extensions():
            raise OSError(
                f"{path} is a photo that Pillow reads only with a plugin, such as pillow-heif. "
                "Register one, or convert the photo to JPEG."
            )
        if needs_plugin or extension in EXTENSIONS:
            images.append(path)
    return images
