"""Image files, and folders of them with a subfolder for each class."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np
from PIL import Image

EXTENSIONS = frozenset(
    (".avif", ".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".ppm",
     ".tif", ".tiff", ".webp")
)  # fmt: skip


def read_rgb(path: str | os.PathLike[str]) -> Image.Image:
    """Any transparency is dropped. A file that cannot be decoded is an `OSError` that names it."""
    try:
        with Path(path).open("rb") as file, Image.open(file) as image:
            return _as_rgb(image)
    except FileNotFoundError:
        raise
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        cause = "its format is unknown" if type(error) is Image.UnidentifiedImageError else error
        raise OSError(f"{path} cannot be read as an image: {cause}") from None


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        # Pillow would clip 16-bit grey at 255, which leaves it nearly all white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif "transparency" in image.info and image.mode == "P":
        image = image.convert("RGBA")
    return image.convert("RGB")


def classified_images(root: Path) -> tuple[list[str], list[tuple[str, int]]]:
    """The classes in sorted order, and each image's path with the number of its class."""
    classes = sorted(each.name for each in root.iterdir() if each.is_dir() and _counts(each.name))
    images = [(path, n) for n, name in enumerate(classes) for path in _images_below(root / name)]
    if not images:
        raise FileNotFoundError(
            f"{root} has no images in subfolders. Each class needs one, as in {root}/cat/1.jpg."
        )
    return classes, images


def _counts(name: str) -> bool:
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
            entries = sorted((each for each in listing if _counts(each.name)), key=lambda e: e.name)
        waiting += [(Path(each), above | {real}) for each in reversed(entries) if each.is_dir()]
        found += [
            each.path
            for each in entries
            if each.name[each.name.rfind(".") :].lower() in EXTENSIONS and not each.is_dir()
        ]
    return found
