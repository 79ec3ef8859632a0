"""Every model and function that a workload can name."""

import jitloom as jt
from benchmarks.in_jitloom.transformers import GPT, GPT2, ViT  # noqa: F401
from jitloom import nn
from jitloom.models import mobilenet_v2, resnet18, resnet50  # noqa: F401


class LoopLSTM(nn.Module):
    def __init__(self, vocabulary, width):
        self.tokens, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary)
        self.from_input, self.from_state = nn.Linear(width, 4 * width), nn.Linear(width, 4 * width)

    def execute(self, tokens):
        inputs = self.tokens(tokens)
        h = c = jt.zeros(inputs.shape[1:])
        outputs = []
        for x in inputs.unbind(0):
            i, f, g, o = (self.from_input(x) + self.from_state(h)).chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
            outputs.append(h)
        return self.head(jt.concat(outputs))


def mlp(width, classes):
    return nn.Sequential(
        nn.Linear(width, width),
        nn.ReLU(),
        nn.Linear(width, width),
        nn.ReLU(),
        nn.Linear(width, classes),
    )


def gated_norm_softmax(x, gate):
    y = x * nn.silu(gate)
    return nn.softmax(y / ((y * y).mean(-1, keepdims=True) + 1e-6).sqrt(), -1)


def chamfer(a, b):
    distances = ((a[:, :, None] - b[:, None]) ** 2).sum(-1)
    return distances.min(2).mean(1) + distances.min(1).mean(1)


def convolution(x, weight):
    return nn.conv2d(x, weight, padding=1)


def _windows_and_weights(x, weight):
    (batch, channels, height, width), filters = x.shape, weight.shape[0]
    space = [batch, filters, channels, height, width, 3, 3]
    return x.reindex(space, ["i0", "i2", "i3-1+i5", "i4-1+i6"]), weight.broadcast(space, [0, 3, 4])


def convolution_by_hand(x, weight):
    windows, weights = _windows_and_weights(x, weight)
    return (windows * weights).sum([2, 5, 6])


def distance_convolution(x, weight):
    windows, weights = _windows_and_weights(x, weight)
    return (windows - weights).abs().sum([2, 5, 6])


def matmul(a, b):
    return a @ b


def ten_ops(x, y):
    return (((x * y + x) * 0.5 - y).abs().sqrt() + x * 2).tanh() * y


def softmax_rows(x):
    return nn.softmax(x, 1)


def layer_norm_gelu(x):
    return nn.gelu(nn.layer_norm(x, x.shape[1:]))


def squares_of_rows(x):
    return (x * x).sum(1)


def squares_of_columns(x):
    return (x * x).sum(0)
