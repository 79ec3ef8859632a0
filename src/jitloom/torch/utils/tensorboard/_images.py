"""Arrays as pictures: grids, boxes, PNG and GIF."""

from __future__ import annotations

import importlib
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from jitloom.torch.utils.tensorboard._library import as_array

COLUMNS = 8


def as_batch(images: Any, axes: str) -> NDArray[np.uint8]:
    """[N, H, W, C] bytes in colour. Any other dtype than uint8 runs from 0 to 1."""
    array, axes = as_array(images), axes.upper()
    if array.ndim != len(axes) or sorted(axes) not in map(sorted, ("HW", "HWC", "NHWC")):
        raise ValueError(f"The images have shape {array.shape}, but dataformats is {axes!r}.")
    missing = "".join(axis for axis in "NC" if axis not in axes)
    array = np.einsum(f"{axes}{missing}->NHWC", array.reshape(array.shape + (1,) * len(missing)))
    if array.dtype != np.uint8:
        array = np.clip(array.astype(np.float32) * 255, 0, 255).astype(np.uint8)
    if array.shape[-1] > 4:
        raise ValueError(f"As {axes!r}, the images have {array.shape[-1]} channels.")
    colour: NDArray[np.uint8] = array.repeat(3, -1) if array.shape[-1] == 1 else array
    return colour


def grid(batch: NDArray[np.uint8], columns: int = COLUMNS, rows: int | None = None) -> Image.Image:
    """The images in reading order, and black where there are no more."""
    count, height, width, channels = batch.shape
    columns = min(columns, count)
    rows = rows or -(-count // columns)
    cells = np.pad(batch, [(0, rows * columns - count), (0, 0), (0, 0), (0, 0)])
    cells = cells.reshape(rows, columns, height, width, channels).swapaxes(1, 2)
    return Image.fromarray(cells.reshape(rows * height, columns * width, channels))


def draw_boxes(picture: Image.Image, boxes: Any, labels: Sequence[str] | str | None) -> None:
    corners = as_array(boxes).tolist()
    labels = [labels] if isinstance(labels, str) else labels or [""] * len(corners)
    if len(labels) != len(corners):
        raise ValueError(f"There are {len(corners)} boxes, but {len(labels)} labels.")
    pen = ImageDraw.Draw(picture)
    for (x0, y0, x1, y1), label in zip(corners, labels, strict=True):
        pen.rectangle(
            [*map(min, (x0, y0), (x1, y1)), *map(max, (x0, y0), (x1, y1))], None, "red", 2
        )
        if label:
            pen.rectangle(pen.textbbox((x0, y1), label, anchor="ld"), "red")
            pen.text((x0, y1), label, "black", anchor="ld")


def encoded(picture: Image.Image, format: str = "PNG", **options: Any) -> bytes:
    picture.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def rendered(figure: Any, close: bool) -> NDArray[np.uint8]:
    """A figure of matplotlib as [H, W, 3]."""
    figure.savefig(file := io.BytesIO(), format="png", dpi="figure")
    if close:
        importlib.import_module("matplotlib.pyplot").close(figure)
    return np.asarray(Image.open(file).convert("RGB"))
