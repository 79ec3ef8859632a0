"""Normalisation layers."""

from __future__ import annotations

from jitloom._engine.maths import normalization
from jitloom._var.creation import ones, zeros
from jitloom._var.recording import record, record_all
from jitloom._var.tensor import Var
from jitloom.nn._module import Module


class BatchNorm(Module):
    """Standardises each channel of [batch, channels, ...].

    In training it uses the batch's mean and biased variance, and tracks them; otherwise it uses
    what it has tracked. `sync` says whether the statistics span all processes of a parallel job.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool | None = True,
        is_train: bool = True,
        sync: bool = True,
    ) -> None:
        self.num_features = num_features
        self.eps = eps
        self.momentum = momentum
        self.affine = bool(affine)
        self.is_train = is_train
        self.sync = sync
        self.weight = ones(num_features) if affine else None
        self.bias = zeros(num_features) if affine else None
        self.running_mean = zeros(num_features).stop_grad()
        self.running_var = ones(num_features).stop_grad()

    def execute(self, x: Var) -> Var:
        operands = x, self.weight, self.bias, self.running_mean, self.running_var, self.eps
        if not self.is_train:
            return record(normalization.batch_norm_inference, *operands)
        y, mean, variance = record_all(
            normalization.batch_norm_training, *operands, self.momentum, unbiased=False
        )
        self.running_mean._assign(mean, keep_history=False)
        self.running_var._assign(variance, keep_history=False)
        return y
