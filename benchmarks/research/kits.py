"""What a program needs beyond the array methods that Jittor's API and PyTorch's share.

NumPy draws every weight, input and length, so all contenders do the same work.
"""

import itertools
from importlib import import_module

import numpy as np

LEARNING_RATE = 1e-3


class Kit:
    def __init__(self, library):
        self.lib, self.rng, self.weights = import_module(library), np.random.default_rng(1), []

    def count(self, least, most):
        return int(self.rng.integers(least, most + 1))

    def normal(self, *shape, scale=1.0):
        return self.array(self.rng.standard_normal(shape, dtype="float32") * np.float32(scale))

    def labels(self, classes, *shape):
        return self.array(self.rng.integers(classes, size=shape))

    def weight(self, *shape, scale=None):
        self.weights.append(self.trainable(self.normal(*shape, scale=scale or shape[0] ** -0.5)))
        return self.weights[-1]

    def mlp(self, *widths):
        layers = [self.weight(a, b) for a, b in itertools.pairwise(widths)]

        def apply(x):
            for layer in layers[:-1]:
                x = (x @ layer).tanh()
            return x @ layers[-1]

        return apply


class PyTorchKit(Kit):
    def __init__(self, library):
        super().__init__(library)
        torch = self.lib
        self.functional, self.array = torch.nn.functional, torch.tensor
        self.cross_entropy = self.functional.cross_entropy
        self.vmap, self.jacobian = torch.func.vmap, torch.func.jacrev

    def trainable(self, x):
        return x.requires_grad_()

    def argmax(self, x, axis):
        return x.argmax(axis)

    def training(self, loss_of):
        optimizer = self.lib.optim.SGD(self.weights, LEARNING_RATE)

        def step():
            optimizer.zero_grad()
            (loss := loss_of()).backward()
            optimizer.step()
            return loss.item()

        return step


class JittorKit(Kit):
    def __init__(self, library):
        super().__init__(library)
        self.functional, self.vmap, self.jacobian = self.lib.nn, self.lib.vmap, self.lib.jacobian
        self.cross_entropy = self.functional.cross_entropy_loss

    def array(self, elements):
        return self.lib.array(elements).stop_grad()

    def trainable(self, x):
        return x.start_grad()

    def argmax(self, x, axis):
        return x.argmax(axis)[0]

    def training(self, loss_of):
        optimizer = self.lib.nn.SGD(self.weights, LEARNING_RATE)

        def step():
            optimizer.step(loss := loss_of())
            return loss.item()

        return step


CONTENDERS = {
    "PyTorch eager": (PyTorchKit, "torch"),
    "`jitloom.torch`": (PyTorchKit, "jitloom.torch"),
    "Jittor's API": (JittorKit, "jitloom"),
}
