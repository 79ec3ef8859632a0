"""Looking at batches of images."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jitloom._engine.errors import ShapeError
from jitloom._engine.ops import vision
from jitloom._engine.purity import impure
from jitloom._var.joining import stack
from jitloom._var.recording import VarLike, as_var, ints, record

if TYPE_CHECKING:
    from jitloom._var.tensor import Var


@impure
def make_grid(
    x: VarLike | Sequence[Var],
    nrow: int = 8,
    padding: int = 2,
    normalize: bool = False,
    range: tuple[float, float] | None = None,
    scale_each: bool = False,
    pad_value: float = 0,
) -> Var:
    """One `[c, h, w]` image that shows a batch, `nrow` to a row. A single image gets no border.

    `normalize` maps `range` to [0, 1]; without it, the extremes of the batch or of `scale_each`.
    """
    batch = stack(x) if isinstance(x, list | tuple) else as_var(x)
    nrow, padding = ints("make_grid", (nrow, padding))
    if not 2 <= batch.ndim <= 4 or batch.numel() == 0:
        raise ShapeError(f"make_grid expects images, [n, c, h, w], but got shape {batch.shape}.")
    if nrow < 1 or padding < 0:
        raise ValueError(f"make_grid got nrow={nrow} and padding={padding}; one is too small.")
    batch = batch.reshape((1,) * (4 - batch.ndim) + batch.shape)
    if normalize:
        low, high = range or (None, None)
        batch = record(vision.to_unit_range, batch, low, high, each=bool(scale_each))
    if len(batch) == 1:
        return batch.squeeze(0)
    return record(
        vision.make_grid, batch, pad_value, columns=min(nrow, len(batch)), padding=padding
    )


@impure
def save_image(
    x: VarLike | Sequence[Var],
    filepath: Any,
    nrow: int = 8,
    padding: int = 2,
    normalize: bool = False,
    range: tuple[float, float] | None = None,
    scale_each: bool = False,
    pad_value: float = 0,
    format: str | None = None,
) -> None:
    """Write `make_grid` of grey, RGB or RGBA images with values in [0, 1] to a path or a file."""
    from PIL import Image  # noqa: PLC0415 - slow to import

    grid = make_grid(x, nrow, padding, normalize, range, scale_each, pad_value)
    if len(grid) not in (1, 3, 4):
        raise ShapeError(f"save_image needs 1, 3 or 4 channels, but got {len(grid)}.")
    pixels = (grid.float32() * 255 + 0.5).clamp(0, 255).uint8().permute(1, 2, 0).numpy()
    Image.fromarray(pixels[..., 0] if len(grid) == 1 else pixels).save(filepath, format=format)
