"""Losses, as functions and as layers."""

from __future__ import annotations

from jitloom._engine.maths import losses
from jitloom._var.recording import record
from jitloom._var.tensor import Var
from jitloom.nn._module import Module


def cross_entropy_loss(
    output: Var,
    target: Var,
    weight: Var | int | None = None,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Var:
    """`output` holds logits, [batch, classes, ...], and `target` one class for each sample.

    A label that is neither a class nor `ignore_index` raises `IndexError` once it is computed.
    """
    if isinstance(weight, int) and ignore_index is None:  # Jittor 1.1 took ignore_index third
        weight, ignore_index = None, weight
    return record(losses.cross_entropy, output, target, weight, ignore_index, reduction=reduction)


def mse_loss(output: Var, target: Var, reduction: str = "mean") -> Var:
    """The squared difference."""
    return record(losses.squared_error, output, target, reduction=reduction)


class CrossEntropyLoss(Module):
    """`cross_entropy_loss` as a layer."""

    def __init__(self, weight: Var | None = None, ignore_index: int | None = None) -> None:
        self.weight = weight
        self.ignore_index = ignore_index

    def execute(self, output: Var, target: Var) -> Var:
        return cross_entropy_loss(output, target, self.weight, self.ignore_index)


class MSELoss(Module):
    """`mse_loss` as a layer."""

    def __init__(self, reduction: str = "mean") -> None:
        self.reduction = reduction

    def execute(self, output: Var, target: Var) -> Var:
        return mse_loss(output, target, self.reduction)
