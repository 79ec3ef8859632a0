"""Activations and dropout, as functions and as layers. Dropout needs `is_train` to be set."""

from __future__ import annotations

import math

from jitloom._engine.errors import ShapeError
from jitloom._engine.ops import activations, random
from jitloom._engine.ops.checks import check_choice, check_probability
from jitloom._jittor.arguments import Dims
from jitloom._jittor.array_ops import log_sigmoid, log_softmax, logsumexp, softmax  # noqa: F401
from jitloom._jittor.creation import full
from jitloom._jittor.functions import sigmoid, tanh
from jitloom._jittor.methods.base import stream
from jitloom._jittor.nn.module import Module
from jitloom._jittor.var import Var, record


def relu(x: Var) -> Var:
    """max(x, 0)."""
    return record(activations.relu, x)


def relu6(x: Var) -> Var:
    """min(max(x, 0), 6)."""
    return record(activations.relu6, x)


def leaky_relu(x: Var, scale: float = 0.01) -> Var:
    """x where it is positive, else x * scale."""
    return record(activations.leaky_relu, x, scale)


def hardtanh(x: Var, min_val: float = -1, max_val: float = 1) -> Var:
    """x, held between the two bounds."""
    if min_val > max_val:
        raise ValueError(f"hardtanh got min_val={min_val}, which is above max_val={max_val}.")
    return record(activations.hardtanh, x, min_val, max_val)


def elu(x: Var, alpha: float = 1.0) -> Var:
    """x where it is positive, else alpha * (exp(x) - 1)."""
    return record(activations.elu, x, alpha)


def gelu(x: Var, approximate: str = "none") -> Var:
    """x times the normal distribution function of x, exact or by its "tanh" approximation."""
    check_choice("gelu", "approximate", approximate, ("none", "tanh"))
    return record(activations.gelu, x, approximate=approximate == "tanh")


def silu(x: Var) -> Var:
    """x * sigmoid(x)."""
    return record(activations.silu, x)


def softplus(x: Var, beta: float = 1.0, threshold: float = 20.0) -> Var:
    """log(1 + exp(beta * x)) / beta, and x itself where beta * x passes `threshold`."""
    return record(activations.softplus, x, beta, threshold)


def mish(x: Var, inplace: bool = False) -> Var:
    """x * tanh(softplus(x)). The compiler decides what is written in place, not `inplace`."""
    return record(activations.mish, x)


class ReLU(Module):
    """`relu` as a layer."""

    def execute(self, x: Var) -> Var:
        return relu(x)


class ReLU6(Module):
    """`relu6` as a layer."""

    def execute(self, x: Var) -> Var:
        return relu6(x)


class Sigmoid(Module):
    """`sigmoid` as a layer."""

    def execute(self, x: Var) -> Var:
        return sigmoid(x)


class Tanh(Module):
    """`tanh` as a layer."""

    def execute(self, x: Var) -> Var:
        return tanh(x)


class SiLU(Module):
    """`silu` as a layer."""

    def execute(self, x: Var) -> Var:
        return silu(x)


class Mish(Module):
    """`mish` as a layer."""

    def __init__(self, inplace: bool = False) -> None:
        pass

    def execute(self, x: Var) -> Var:
        return mish(x)


class LeakyReLU(Module):
    """`leaky_relu` as a layer."""

    def __init__(self, scale: float = 0.01) -> None:
        self.scale = scale

    def execute(self, x: Var) -> Var:
        return leaky_relu(x, self.scale)


class PReLU(Module):
    """`leaky_relu` with a learnt slope: one in all, or one for each channel on axis 1."""

    def __init__(self, num_parameters: int = 1, init_: float = 0.25) -> None:
        self.num_parameters = num_parameters
        self.weight = full((num_parameters,), init_)

    def execute(self, x: Var) -> Var:
        return record(activations.prelu, x, self.weight)


class ELU(Module):
    """`elu` as a layer."""

    def __init__(self, alpha: float = 1.0) -> None:
        self.alpha = alpha

    def execute(self, x: Var) -> Var:
        return elu(x, self.alpha)


class GELU(Module):
    """`gelu` as a layer."""

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def execute(self, x: Var) -> Var:
        return gelu(x, self.approximate)


class Softplus(Module):
    """`softplus` as a layer."""

    def __init__(self, beta: float = 1, threshold: float = 20) -> None:
        self.beta = beta
        self.threshold = threshold

    def execute(self, x: Var) -> Var:
        return softplus(x, self.beta, self.threshold)


class Softmax(Module):
    """`softmax` as a layer."""

    def __init__(self, dim: Dims = None, log: bool = False) -> None:
        self.dim = dim
        self.log = log

    def execute(self, x: Var) -> Var:
        return softmax(x, self.dim, self.log)


class LogSoftmax(Module):
    """`log_softmax` as a layer."""

    def __init__(self, dim: Dims = None) -> None:
        self.dim = dim

    def execute(self, x: Var) -> Var:
        return log_softmax(x, self.dim)


def _dropout(who: str, x: Var, p: float, is_train: bool, independent: int) -> Var:
    check_probability(who, p)
    if not is_train or p == 0:
        return x.clone()
    key, offset = stream(math.prod(x.shape[:independent]))
    return record(random.dropout, x, key, offset, float(p), independent=independent)


def dropout(x: Var, p: float = 0.5, is_train: bool = False) -> Var:
    """Zero each element with probability `p`, and divide the others by 1 - p."""
    return _dropout("dropout", x, p, is_train, x.ndim)


def dropout2d(x: Var, p: float = 0.5, is_train: bool = False) -> Var:
    """`dropout` of whole channels of [batch, channels, height, width]; the batch is optional."""
    if x.ndim not in (3, 4):
        raise ShapeError(f"dropout2d expects 3 or 4 axes, but the input has shape {x.shape}.")
    return _dropout("dropout2d", x, p, is_train, x.ndim - 2)


def droppath(x: Var, p: float = 0.5, is_train: bool = False) -> Var:
    """`dropout` of whole samples: stochastic depth."""
    return _dropout("droppath", x, p, is_train, 1)


class _DropoutBase(Module):
    def __init__(self, p: float = 0.5, is_train: bool = False) -> None:
        check_probability(type(self).__name__, p)
        self.p = p
        self.is_train = is_train


class Dropout(_DropoutBase):
    """`dropout` as a layer. It starts outside training mode."""

    def execute(self, input: Var) -> Var:
        return dropout(input, self.p, self.is_train)


class Dropout2d(_DropoutBase):
    """`dropout2d` as a layer. It starts outside training mode."""

    def execute(self, input: Var) -> Var:
        return dropout2d(input, self.p, self.is_train)


class DropPath(_DropoutBase):
    """`droppath` as a layer. It starts outside training mode."""

    def execute(self, x: Var) -> Var:
        return droppath(x, self.p, self.is_train)
