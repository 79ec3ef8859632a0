"""Inputs and weights. They follow from names alone, so every process draws the same ones."""

import math
import zlib

import numpy as np


def generator(name):
    return np.random.default_rng(zlib.crc32(name.encode()))


def normal(*shape):
    return lambda rng: rng.standard_normal(shape, np.float32)


def labels(classes, *shape):
    return lambda rng: rng.integers(0, classes, shape)


def inputs(workload):
    rng = generator("inputs")
    return [draw(rng) for draw in workload.inputs]


def weight(name, shape):
    """Scaled so that a signal neither dies nor explodes on its way through a deep network."""
    values = generator(name).random(tuple(shape), np.float32)
    values -= 0.5
    if len(shape) == 1:
        is_scale = name.endswith(("weight", "running_var"))
        return values / 5 + (1 if is_scale else 0)
    gain = 2 if len(shape) == 4 else 1  # a ReLU follows a convolution
    values *= math.sqrt(12 * gain / math.prod(shape[1:]))
    return values
