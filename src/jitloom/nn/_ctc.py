"""The loss for sequences whose alignment with their labels is unknown."""

from __future__ import annotations

import operator

from jitloom._engine.tensor import host_ops
from jitloom._jittor.var import Var, VarLike, as_var
from jitloom.nn._module import Module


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
