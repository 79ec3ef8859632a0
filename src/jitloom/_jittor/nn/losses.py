"""Losses, as functions and as layers."""

from __future__ import annotations

import operator

from jitloom._engine.ops import loss
from jitloom._engine.tensor import host_ops
from jitloom._jittor.nn.module import Module
from jitloom._jittor.var import Var, VarLike, as_var, record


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
    return record(loss.cross_entropy, output, target, weight, ignore_index, reduction=reduction)


def mse_loss(output: Var, target: Var, reduction: str = "mean") -> Var:
    """The squared difference."""
    return record(loss.mse_loss, output, target, reduction=reduction)


def nll_loss(
    output: Var,
    target: Var,
    weight: Var | None = None,
    ignore_index: int | None = -100,
    reduction: str = "mean",
) -> Var:
    """`cross_entropy_loss` of log-probabilities."""
    return record(loss.nll_loss, output, target, weight, ignore_index, reduction=reduction)


def l1_loss(output: Var, target: Var, reduction: str = "mean") -> Var:
    """The absolute difference."""
    return record(loss.l1_loss, output, target, reduction=reduction)


def smooth_l1_loss(y_true: Var, y_pred: Var, reduction: str = "mean") -> Var:
    """Half the squared difference up to a difference of 1, and linear beyond."""
    return record(loss.smooth_l1_loss, y_true, y_pred, 1.0, reduction=reduction)


def _reduction(size_average: bool) -> str:
    if isinstance(size_average, str):
        raise TypeError(
            f"size_average is True for a mean or False for a sum, not {size_average!r}."
        )
    return "mean" if size_average else "sum"


def bce_loss(output: Var, target: Var, weight: Var | None = None, size_average: bool = True) -> Var:
    """The binary cross-entropy of probabilities, which count as no less than 1e-20."""
    op = loss.binary_cross_entropy
    return record(op, output, target, weight, 1e-20, reduction=_reduction(size_average))


def binary_cross_entropy_with_logits(
    output: Var,
    target: Var,
    weight: Var | None = None,
    pos_weight: Var | None = None,
    size_average: bool = True,
) -> Var:
    """`bce_loss` of `sigmoid(output)`, computed stably. `pos_weight` scales the positive term."""
    op = loss.binary_cross_entropy_with_logits
    return record(op, output, target, weight, pos_weight, reduction=_reduction(size_average))


class CrossEntropyLoss(Module):
    """`cross_entropy_loss` as a layer."""

    def __init__(
        self, weight: Var | None = None, ignore_index: int | None = None, reduction: str = "mean"
    ) -> None:
        self.weight = weight
        self.ignore_index = ignore_index
        self.reduction = reduction

    def execute(self, output: Var, target: Var) -> Var:
        return cross_entropy_loss(output, target, self.weight, self.ignore_index, self.reduction)


class MSELoss(Module):
    """`mse_loss` as a layer."""

    def __init__(self, reduction: str = "mean") -> None:
        self.reduction = reduction

    def execute(self, output: Var, target: Var) -> Var:
        return mse_loss(output, target, self.reduction)


class L1Loss(Module):
    """`l1_loss` as a layer."""

    def __init__(self, reduction: str = "mean") -> None:
        self.reduction = reduction

    def execute(self, output: Var, target: Var) -> Var:
        return l1_loss(output, target, self.reduction)


class BCELoss(Module):
    """`bce_loss` as a layer."""

    def __init__(self, weight: Var | None = None, size_average: bool = True) -> None:
        self.weight = weight
        self.size_average = size_average

    def execute(self, output: Var, target: Var) -> Var:
        return bce_loss(output, target, self.weight, self.size_average)


class BCEWithLogitsLoss(Module):
    """`binary_cross_entropy_with_logits` as a layer."""

    def __init__(
        self, weight: Var | None = None, pos_weight: Var | None = None, size_average: bool = True
    ) -> None:
        self.weight = weight
        self.pos_weight = pos_weight
        self.size_average = size_average

    def execute(self, output: Var, target: Var) -> Var:
        return binary_cross_entropy_with_logits(
            output, target, self.weight, self.pos_weight, self.size_average
        )


class KLDivLoss(Module):
    """target * (log(target) - input), for log-probabilities `input`. It also takes "batchmean"."""

    def __init__(self, reduction: str = "mean", log_target: bool = False) -> None:
        self.reduction = reduction
        self.log_target = log_target

    def execute(self, input: Var, target: Var) -> Var:
        op = loss.kl_div
        return record(op, input, target, log_target=bool(self.log_target), reduction=self.reduction)


def ctc_loss(
    log_probs: VarLike,
    targets: VarLike,
    input_lengths: VarLike,
    target_lengths: VarLike,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Var:
    """Connectionist temporal classification of `log_probs`, [time, batch, classes].

    `targets` has a padded row for each sample, or is all labels end to end. Unlike PyTorch's,
    the "mean" does not divide by the targets' lengths. A target that cannot be aligned has no
    gradient, and a loss of infinity or, with `zero_infinity`, of zero. It is computed at once.
    """
    return host_ops.ctc_loss(
        Var,
        as_var(log_probs),
        targets,
        input_lengths,
        target_lengths,
        per_label=False,
        blank=operator.index(blank),
        reduction=reduction,
        zero_infinity=zero_infinity,
    )


class CTCLoss(Module):
    """`ctc_loss` as a layer."""

    def __init__(
        self, blank: int = 0, reduction: str = "mean", zero_infinity: bool = False
    ) -> None:
        self.blank, self.reduction, self.zero_infinity = blank, reduction, zero_infinity

    def execute(
        self, log_probs: VarLike, targets: VarLike, input_lengths: VarLike, target_lengths: VarLike
    ) -> Var:
        settings = self.blank, self.reduction, self.zero_infinity
        return ctc_loss(log_probs, targets, input_lengths, target_lengths, *settings)
