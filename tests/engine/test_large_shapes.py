"""Sizes that cross the edges of tiles, blocks and parts, which the random programs never reach."""

import pytest
import torch
from op_table import OpCase, check_case, normal
from torch.nn import functional

import jitloom as jt
from jitloom import nn


def convolution(name, x, w, **settings):
    return OpCase(
        name,
        lambda x, w: nn.conv2d(x, w, **settings),
        lambda x, w: functional.conv2d(x, w, **settings),
        [normal(*x), normal(*w)],
    )


def same(name, op, *shapes):
    return OpCase(name, op, op, [normal(*shape) for shape in shapes])


CASES = [
    same("matmul", lambda a, b: a @ b, (397, 531), (531, 277)),
    same("matmul of transposes", lambda a, b: a.t() @ b.t(), (300, 200), (131, 300)),
    same("batched matmul", lambda a, b: a @ b, (3, 1, 50, 270), (2, 270, 140)),
    same("vector times matrix", lambda a, b: a @ b, (1, 700), (700, 1100)),
    same("matrix times vector", lambda a, b: a @ b.t(), (1, 700), (1104, 700)),
    same("tiled transpose", lambda x: x.t().reshape(-1), (96, 160)),
    same("sums down columns", lambda x: (x * x).sum(0), (3001, 40)),
    same("sums over all but one axis", lambda x: x.tanh().sum((0, 2, 3)), (9, 24, 31, 17)),
    same("one long sum", lambda x: (x * x).sum(), (100_003,)),
    same("distances", lambda a, b: (a[:, None] - b[None]).abs().sum(2), (48, 19), (64, 19)),
    OpCase(
        "distances of many points",
        lambda a, b: (a[:, None] - b[:, :, None]).abs().sum(0),
        lambda a, b: (a[:, None] - b[:, :, None]).abs().sum(0),
        [normal(5, 1024), normal(5, 1024)],
        order=0,
    ),
    OpCase("float64 matmul", jt.matmul, torch.matmul, [normal(300, 300, dtype="float64")] * 2),
    OpCase("wide softmax", lambda x: nn.softmax(x, 1), lambda x: x.softmax(1), [normal(9, 5003)]),
    convolution("3x3", (3, 70, 19, 21), (150, 70, 3, 3), padding=1),
    convolution("7x7, stride 2", (2, 3, 45, 45), (64, 3, 7, 7), stride=2, padding=3),
    convolution("1x1, stride 2", (2, 40, 15, 15), (80, 40, 1, 1), stride=2),
    convolution("grouped", (2, 48, 14, 14), (72, 16, 3, 3), padding=2, dilation=2, groups=3),
    convolution("depthwise", (2, 32, 24, 24), (32, 1, 3, 3), padding=1, groups=32),
    convolution("on a 2x2 image", (8, 40, 2, 2), (40, 40, 3, 3), padding=1),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_gradients(case, device, rng):
    check_case(case, rng)
