"""Every model and function that a workload can name."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.in_torch.convnets import mobilenet_v2, resnet18, resnet50  # noqa: F401
from benchmarks.in_torch.transformers import GPT, GPT2, ViT  # noqa: F401


class LoopLSTM(nn.Module):
    def __init__(self, vocabulary, width):
        super().__init__()
        self.tokens, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary)
        self.from_input, self.from_state = nn.Linear(width, 4 * width), nn.Linear(width, 4 * width)

    def forward(self, tokens):
        inputs = self.tokens(tokens)
        h = c = inputs.new_zeros(inputs.shape[1:])
        outputs = []
        for x in inputs.unbind(0):
            i, f, g, o = (self.from_input(x) + self.from_state(h)).chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
            outputs.append(h)
        return self.head(torch.cat(outputs))


def mlp(width, classes):
    return nn.Sequential(
        nn.Linear(width, width),
        nn.ReLU(),
        nn.Linear(width, width),
        nn.ReLU(),
        nn.Linear(width, classes),
    )


def gated_norm_softmax(x, gate):
    y = x * functional.silu(gate)
    return (y / ((y * y).mean(-1, keepdim=True) + 1e-6).sqrt()).softmax(-1)


def chamfer(a, b):
    distances = ((a[:, :, None] - b[:, None]) ** 2).sum(-1)
    return distances.amin(2).mean(1) + distances.amin(1).mean(1)


def chamfer_by_cdist(a, b):
    distances = torch.cdist(a, b)
    return distances.amin(2).square().mean(1) + distances.amin(1).square().mean(1)


def convolution(x, weight):
    return functional.conv2d(x, weight, padding=1)


convolution_by_hand = convolution
"""Nobody would write it out in PyTorch."""


def distance_convolution(x, weight):
    windows = functional.unfold(x, 3, padding=1)
    distances = (windows[:, None] - weight.flatten(1)[:, :, None]).abs_().sum(2)
    return distances.unflatten(2, x.shape[2:])


def distance_convolution_by_cdist(x, weight):
    windows = functional.unfold(x, 3, padding=1).mT
    return torch.cdist(weight.flatten(1), windows, p=1).unflatten(2, x.shape[2:])


def matmul(a, b):
    return a @ b


def ten_ops(x, y):
    return (((x * y + x) * 0.5 - y).abs().sqrt() + x * 2).tanh() * y


def softmax_rows(x):
    return x.softmax(1)


def layer_norm_gelu(x):
    return functional.gelu(functional.layer_norm(x, x.shape[1:]))


def squares_of_rows(x):
    return (x * x).sum(1)


def squares_of_columns(x):
    return (x * x).sum(0)
