"""Train a small convolutional net on handwritten digits, or on a folder of IDX files."""

from __future__ import annotations

import argparse
import math
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

import jitloom as jt
from jitloom import nn
from jitloom._data.mnist import read_split
from jitloom.cli._main import UsageError


@dataclass(frozen=True)
class Images:
    pixels: NDArray[Any]
    labels: NDArray[np.int32]
    brightest: float

    def batch(self, chosen: Any) -> jt.Var:
        return jt.array(self.pixels[chosen][:, None], "float32") / self.brightest


def digits() -> tuple[Images, Images]:
    """Every fifth image is held out for the test."""
    with resources.files(__package__).joinpath("digits.npz").open("rb") as file:
        archive = np.load(file)
        pixels, labels = archive["pixels"], archive["labels"].astype(np.int32)
    held_out = np.arange(len(labels)) % 5 == 0
    training, test = (Images(pixels[part], labels[part], 16) for part in (~held_out, held_out))
    return training, test


def idx_folder(folder: Path) -> tuple[Images, Images]:
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder.")
    try:
        pixels, labels = read_split(folder, "train")
        test_pixels, test_labels = read_split(folder, "t10k")
    except (OSError, ValueError) as error:
        raise UsageError(str(error)) from None
    if pixels.shape[1:] != test_pixels.shape[1:]:
        raise UsageError(
            f"Training images are {pixels.shape[1:]}, but test images {test_pixels.shape[1:]}."
        )
    brightest = max(abs(float(pixels.max())), abs(float(pixels.min()))) or 1.0
    return Images(pixels, labels, brightest), Images(test_pixels, test_labels, brightest)


BATCH = 64
EVALUATION_BATCH = 500
PEAK_RATE = 4e-3


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, metavar="DIR", help="a folder of MNIST-format files")
    parser.add_argument("--epochs", type=_positive, help="default: 15 on the digits, 2 with --data")
    parser.add_argument("--seed", type=int, default=0, help="for the weights and the shuffling")
    parser.add_argument("--device", default="cpu", help="default: cpu")
    parser.add_argument(
        "--plot",
        type=Path,
        metavar="FILE",
        help="draw the loss and some predictions, as a .png, say",
    )


def network(height: int, width: int, classes: int) -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        convolution = nn.Conv(inputs, outputs, 3, padding=1, bias=False)
        return [convolution, nn.BatchNorm(outputs), nn.ReLU(), nn.Pool(2, ceil_mode=True)]

    features = 32 * math.ceil(height / 4) * math.ceil(width / 4)
    head = nn.Flatten(), nn.Linear(features, 128), nn.ReLU(), nn.Linear(128, classes)
    return nn.Sequential(block(1, 16), block(16, 32), head)


def train(model: nn.Module, data: Images, epochs: int, rng: np.random.Generator) -> list[float]:
    """Returns the loss of each step."""
    optimizer = nn.Adam(model.parameters(), PEAK_RATE)
    size = min(BATCH, len(data.labels))
    batches = len(data.labels) // size
    steps = epochs * batches
    losses = []
    with tqdm(total=steps, desc="training", unit=" steps") as progress:
        for step in range(steps):
            if step % batches == 0:
                order = rng.permutation(len(data.labels))
            chosen = order[step % batches * size :][:size]
            optimizer.lr = PEAK_RATE * min(10 * (step + 1) / steps, 1 - step / steps)
            loss = nn.cross_entropy_loss(model(data.batch(chosen)), jt.array(data.labels[chosen]))
            optimizer.step(loss)
            losses.append(loss.item())
            progress.set_postfix_str(f"loss {losses[-1]:.3f}", refresh=False)
            progress.update()
    return losses


def predict(model: nn.Module, data: Images) -> NDArray[Any]:
    model.eval()
    starts = range(0, len(data.labels), EVALUATION_BATCH)
    batches = (data.batch(slice(start, start + EVALUATION_BATCH)) for start in starts)
    return np.concatenate([model(batch).argmax(1)[0].numpy() for batch in batches])


def run(arguments: argparse.Namespace) -> None:
    if arguments.plot:
        from jitloom.cli import _demo_plot  # noqa: PLC0415 - Pillow is slow to import

        _demo_plot.check_target(arguments.plot)
    training, test = idx_folder(arguments.data) if arguments.data else digits()
    count, height, width = training.pixels.shape
    print(
        f"{count:,} training and {len(test.labels):,} test images of {height}x{width}", flush=True
    )
    with jt.flag_scope(device=arguments.device):
        jt.seed(arguments.seed)
        model = network(height, width, int(max(training.labels.max(), test.labels.max())) + 1)
        epochs = arguments.epochs or (2 if arguments.data else 15)
        losses = train(model, training, epochs, np.random.default_rng(abs(arguments.seed)))
        guesses = predict(model, test)
    print(f"test accuracy: {np.mean(guesses == test.labels):.1%}")
    if arguments.plot:
        _demo_plot.plot(arguments.plot, losses, test, guesses)
