"""Fully connected layers."""

from __future__ import annotations

import math

from jitloom import init
from jitloom._engine.maths import products
from jitloom._var.recording import record
from jitloom._var.shaping import flatten
from jitloom._var.tensor import Var
from jitloom.nn._module import Module


def linear(x: Var, weight: Var, bias: Var | None = None) -> Var:
    """x @ weight.T + bias."""
    return record(products.linear, x, weight, bias)


def initial_bias(count: int, fan_in: int) -> Var:
    bound = 1 / math.sqrt(max(fan_in, 1))
    return init.uniform((count,), "float32", -bound, bound)


class Linear(Module):
    """Maps [..., in_features] to [..., out_features]."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.in_features = in_features
        self.out_features = out_features
        self.weight = init.invariant_uniform((out_features, in_features))
        self.bias = initial_bias(out_features, in_features) if bias else None

    def execute(self, x: Var) -> Var:
        return linear(x, self.weight, self.bias)


class Flatten(Module):
    """Joins the axes from `start_dim` to `end_dim`."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim = start_dim
        self.end_dim = end_dim

    def execute(self, x: Var) -> Var:
        return flatten(x, self.start_dim, self.end_dim)
