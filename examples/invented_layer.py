"""A layer that no library has, written with meta-operators: a convolution that measures distance.

Only its formula is written. The gradient is derived, and the windows are never stored.
"""

import numpy as np

import jitloom as jt
from jitloom import nn

SIDE = 10
SHAPES = np.array([[[0, 1, 0], [1, 1, 1], [0, 1, 0]], [[1, 0, 1], [0, 1, 0], [1, 0, 1]]])


class DistanceConv(nn.Module):
    """out[n, f, y, x] = -sum over c, i, j of |image[n, c, y + i, x + j] - template[f, c, i, j]|"""

    def __init__(self, channels: int, filters: int, size: int) -> None:
        self.templates = jt.rand(filters, channels, size, size)

    def execute(self, images: jt.Var) -> jt.Var:
        batch, channels, height, width = images.shape
        filters, _, size, _ = self.templates.shape
        space = [batch, filters, height - size + 1, width - size + 1, channels, size, size]
        windows = images.reindex(space, ["i0", "i4", "i2 + i5", "i3 + i6"])
        templates = self.templates.broadcast(space, dims=[0, 2, 3])
        return -(windows - templates).abs().sum([4, 5, 6])


def pictures(count: int, rng: np.random.Generator) -> tuple[jt.Var, jt.Var]:
    """Noise, with a plus or a cross somewhere in it."""
    images, labels = rng.normal(0, 0.1, (count, 1, SIDE, SIDE)), rng.integers(2, size=count)
    for image, label in zip(images, labels, strict=True):
        top, left = rng.integers(SIDE - 2, size=2)
        image[0, top : top + 3, left : left + 3] += SHAPES[label]
    return jt.array(images), jt.array(labels)


def main() -> None:
    jt.set_global_seed(0)
    rng = np.random.default_rng(0)
    model = nn.Sequential(DistanceConv(1, 8, 3), lambda x: x.max([2, 3]), nn.Linear(8, 2))
    optimizer = nn.Adam(model.parameters(), lr=0.02)
    for _ in range(150):
        images, labels = pictures(32, rng)
        optimizer.step(nn.cross_entropy_loss(model(images), labels))

    images, labels = pictures(500, rng)
    guesses, _ = model(images).argmax(1)
    print(f"accuracy: {(guesses == labels).mean().item():.3f}")


if __name__ == "__main__":
    main()
