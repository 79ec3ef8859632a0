"""Dropout of elements, channels and samples. It does nothing until `is_train` is set."""

from __future__ import annotations

import math

from jitloom._engine.errors import ShapeError
from jitloom._engine.ops import random as ops
from jitloom._engine.ops.checks import check_probability
from jitloom._engine.tensor.generator import GENERATOR
from jitloom._jittor.var import Var, record
from jitloom.nn._module import Module


def _dropout(who: str, x: Var, p: float, is_train: bool, independent: int) -> Var:
    check_probability(who, p)
    if not is_train or p == 0:
        return x.clone()
    key, offset = GENERATOR.take(math.prod(x.shape[:independent]))
    return record(ops.dropout, x, key, offset, float(p), independent=independent)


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
