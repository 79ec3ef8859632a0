"""Train a small convolutional net on handwritten digits, or on a folder of IDX files."""

from __future__ import annotations

import argparse
import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

import jitloom as jt
from jitloom import nn
from jitloom.cli._demo_data import Images, digits, idx_folder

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
