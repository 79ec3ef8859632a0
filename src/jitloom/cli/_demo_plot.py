"""Draw the demo's loss curve and some of its predictions, with Pillow alone."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from jitloom.cli._demo import Images
from jitloom.cli._main import UsageError

WIDTH, HEIGHT = 2000, 860
LEFT, RIGHT, TOP, BOTTOM = 130, 980, 120, 740
"""The edges of the curve's axes. The predictions lie to the right, between the same heights."""
COLUMNS, ROWS, CELL, PITCH = 6, 4, 112, 150
LEAST_LOSS = 1e-8
OVERSAMPLING = 2
"""Pillow draws lines with no antialiasing, so the picture is drawn large and then reduced."""
INK, FAINT, GRID, CURVE, PALE, WRONG = (
    *("#1c222b", "#5b6573", "#e3e7ec"),
    *("#0b62d6", "#b5d0f5", "#c92a2a"),
)


def check_target(path: Path) -> None:
    """Before the training, so that it is not wasted."""
    if Image.registered_extensions().get(path.suffix.lower()) not in Image.SAVE:
        raise UsageError(f"{path} does not end as a picture's name does; try .png.")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise UsageError(f"{path} cannot be written; name a file in a writable folder.")


def plot(path: Path, losses: Sequence[float], test: Images, guesses: NDArray[Any]) -> None:
    picture = Image.new("RGB", (WIDTH, HEIGHT), "white")
    _draw_curve(ImageDraw.Draw(picture), np.array(losses))
    _draw_predictions(picture, test, guesses)
    try:
        picture.reduce(OVERSAMPLING).save(path)
    except (OSError, ValueError) as error:
        raise UsageError(f"{path} cannot be written: {error}") from None


def _write(
    pen: ImageDraw.ImageDraw, x: float, y: float, text: str, anchor: str, colour: str = FAINT
) -> None:
    pen.text((x, y), text, colour, ImageFont.load_default(32 if colour == INK else 24), anchor)


def _draw_curve(pen: ImageDraw.ImageDraw, losses: NDArray[Any]) -> None:
    """On a logarithmic scale, each step pale and their running mean dark."""
    _write(pen, LEFT, TOP - 50, "Training loss", "ls", INK)
    _write(pen, (LEFT + RIGHT) / 2, BOTTOM + 60, "step", "mt")
    steps = np.flatnonzero(np.isfinite(losses))
    if not len(steps):
        return
    values = np.maximum(losses[steps], LEAST_LOSS)
    low = math.floor(np.log10(values.min()))
    high = max(math.ceil(np.log10(values.max())), low + 1)

    def x(step: Any) -> Any:
        return LEFT + (RIGHT - LEFT) * step / len(losses)

    def y(loss: Any) -> Any:
        return BOTTOM - (BOTTOM - TOP) * (np.log10(loss) - low) / (high - low)

    for level in 10.0 ** np.arange(low, high + 1):
        pen.line([(LEFT, y(level)), (RIGHT, y(level))], GRID, 2)
        _write(pen, LEFT - 14, y(level), f"{level:g}", "rm")
    for step in range(0, len(losses) + 1, _round_interval(len(losses))):
        pen.line([(x(step), BOTTOM), (x(step), BOTTOM + 10)], FAINT, 2)
        _write(pen, x(step), BOTTOM + 22, f"{step:,}", "mt")
    window = np.ones(max(len(values) // 25, 1))
    means = np.convolve(values, window, "same") / np.convolve(np.ones_like(values), window, "same")
    for curve, colour, width in ((values, PALE, 3), (means, CURVE, 5)):
        pen.line(list(zip(x(steps + 1), y(curve), strict=True)), colour, width, "curve")


def _round_interval(count: int) -> int:
    """The least of 1, 2, 5, 10, 20, ... that cuts `count` into at most eight parts."""
    rounds = (int(lead * 10**power) for power in range(12) for lead in (1, 2, 5))
    return next(interval for interval in rounds if count <= 8 * interval)


def _draw_predictions(picture: Image.Image, test: Images, guesses: NDArray[Any]) -> None:
    """The first right guesses, and then up to a row of wrong ones."""
    pen, left, is_right = ImageDraw.Draw(picture), RIGHT + 100, guesses == test.labels
    _write(pen, left, TOP - 50, f"Test images and guesses: {is_right.mean():.1%} right", "ls", INK)
    right, wrong = np.flatnonzero(is_right), np.flatnonzero(~is_right)
    wrong = wrong[: max(COLUMNS, COLUMNS * ROWS - len(right))]
    for place, number in enumerate([*right[: COLUMNS * ROWS - len(wrong)], *wrong]):
        x, y = left + place % COLUMNS * PITCH, TOP + place // COLUMNS * (PITCH + 20)
        shades = np.clip(test.pixels[number] / test.brightest, 0, 1) * 255
        tile = Image.fromarray(shades.astype(np.uint8))
        scale = CELL / max(tile.size)
        size = max(round(tile.width * scale), 1), max(round(tile.height * scale), 1)
        picture.paste(tile.resize(size, Image.Resampling.NEAREST), (x, y))
        text, colour = str(guesses[number]), FAINT
        if not is_right[number]:
            text, colour = f"{text}, not {test.labels[number]}", WRONG
        _write(pen, x + size[0] / 2, y + size[1] + 12, text, "mt", colour)
