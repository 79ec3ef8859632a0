"""`torch.ops.image`: the codecs behind `torchvision.io`, on Pillow."""

from __future__ import annotations

import io
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops, ImageSequence

from jitloom import torch
from jitloom._data.images import DECODING_ERRORS, turn_upright
from jitloom._engine.errors import DTypeError, JitloomError, ShapeError
from jitloom.torch._compat.absent import unsupported
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.library import _define_builtin

_MODES = {0: None, 1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
"""Pillow's name for each `ImageReadMode`. None keeps the file's channels."""
_PNG_DEPTH = 24
"""Where a PNG file has its bits for each channel."""


def _bytes_of(who: str, data: Tensor) -> bytes:
    if data.dtype is not torch.uint8 or data.ndim != 1:
        raise DTypeError(f"{who} takes a row of uint8, but got {data.dtype} {list(data.shape)}.")
    return data.numpy().tobytes()


def _tensor_of(data: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(bytearray(data), np.uint8))


def read_file(filename: str) -> Tensor:
    try:
        data = Path(filename).read_bytes()
    except OSError as error:  # programs catch torchvision's RuntimeError
        raise JitloomError(str(error)) from error
    if not data:
        raise JitloomError(f"{filename} is empty.")
    return _tensor_of(data)


def write_file(filename: str, data: Tensor) -> None:
    Path(filename).write_bytes(_bytes_of("write_file", data))


def _wide_png(image: Image.Image, mode: str | None) -> NDArray[Any]:
    if image.mode[0] != "I" or mode not in (None, "L", "RGB"):  # Pillow would drop the low bytes
        raise unsupported("a decoder of 16-bit PNGs with colour or alpha")
    return np.dstack([np.asarray(image).astype(np.uint16)] * len(mode or "L"))


def _pixels(image: Image.Image, mode: str | None, upright: bool, data: bytes) -> NDArray[Any]:
    """With the channels last."""
    kind = image.format
    if kind == "GIF":  # torchvision gives RGB in every mode
        frames = [np.asarray(frame.convert("RGB")) for frame in ImageSequence.Iterator(image)]
        return np.stack(frames) if len(frames) > 1 else frames[0]
    if kind == "WEBP" and getattr(image, "is_animated", False):
        raise ValueError("it is an animated WebP")
    if kind == "WEBP":  # for which torchvision has neither greys nor EXIF
        return np.asarray(image.convert(mode) if mode in ("RGB", "RGBA") else image)
    if kind != "PNG" and mode in ("LA", "RGBA"):
        raise ValueError("a JPEG has no alpha channel")
    if mode == "L":
        image.draft("L", None)  # a JPEG's own luma
    image.load()
    if upright:
        turn_upright(image)
    if kind == "PNG" and data[_PNG_DEPTH] == 16:
        return _wide_png(image, mode)
    if mode is None and image.mode == "CMYK":
        return np.asarray(ImageChops.invert(image))  # as the file has them, which Pillow inverts
    if mode is not None and "transparency" in image.info:
        image = image.convert("RGBA")
    return np.atleast_3d(
        np.asarray(image.convert(mode or ("L" if image.mode == "1" else image.mode)))
    )


def _decode(formats: tuple[str, ...], encoded: Tensor, mode: int, upright: bool = False) -> Tensor:
    data = _bytes_of("An image decoder", encoded)
    try:
        with Image.open(io.BytesIO(data), formats=formats) as image:
            pixels = _pixels(image, _MODES[mode], upright, data)
    except DECODING_ERRORS as error:
        is_unknown = type(error) is Image.UnidentifiedImageError
        cause = f"it is no {' or '.join(formats)} file" if is_unknown else error
        raise JitloomError(f"The image cannot be decoded: {cause}.") from None
    return torch.from_numpy(pixels.copy()).movedim(-1, -3)


def decode_image(data: Tensor, mode: int, apply_exif_orientation: bool = False) -> Tensor:
    return _decode(("JPEG", "PNG", "GIF", "WEBP"), data, mode, apply_exif_orientation)


def decode_jpeg(data: Tensor, mode: int, apply_exif_orientation: bool = False) -> Tensor:
    return _decode(("JPEG",), data, mode, apply_exif_orientation)


def decode_png(data: Tensor, mode: int, apply_exif_orientation: bool = False) -> Tensor:
    return _decode(("PNG",), data, mode, apply_exif_orientation)


def decode_gif(encoded_data: Tensor) -> Tensor:
    return _decode(("GIF",), encoded_data, 0)


def decode_webp(encoded_data: Tensor, mode: int) -> Tensor:
    return _decode(("WEBP",), encoded_data, mode)


def _encode(format: str, image: Tensor, **options: int) -> Tensor:
    if image.dtype is not torch.uint8:
        raise DTypeError(f"A {format} is encoded from uint8, but got {image.dtype}.")
    if image.ndim != 3 or len(image) not in (1, 3):
        raise ShapeError(f"A {format} has shape [1 or 3, height, width], not {list(image.shape)}.")
    file, pixels = io.BytesIO(), image[0] if len(image) == 1 else image.movedim(0, -1)
    Image.fromarray(pixels.numpy()).save(file, format, **options)
    return _tensor_of(file.getvalue())


def encode_jpeg(data: Tensor, quality: int) -> Tensor:
    return _encode("JPEG", data, quality=quality)


def encode_png(data: Tensor, compression_level: int) -> Tensor:
    if not 0 <= compression_level <= 9:
        raise JitloomError(f"A PNG's compression level is 0 to 9, but got {compression_level}.")
    return _encode("PNG", data, compress_level=compression_level)


_DECODERS = decode_image, decode_jpeg, decode_png, decode_gif, decode_webp
for _kernel in read_file, write_file, encode_jpeg, encode_png, *_DECODERS:
    _define_builtin(f"image::{_kernel.__name__}", _kernel)
