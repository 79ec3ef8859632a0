"""Losses as layers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from jitloom.torch._tensor import Tensor
from jitloom.torch.nn import functional
from jitloom.torch.nn.functional._losses import Old, Weight, chosen_reduction
from jitloom.torch.nn.modules.module import Module

__all__ = [
    "BCELoss",
    "BCEWithLogitsLoss",
    "CTCLoss",
    "CosineEmbeddingLoss",
    "CrossEntropyLoss",
    "GaussianNLLLoss",
    "HingeEmbeddingLoss",
    "HuberLoss",
    "KLDivLoss",
    "L1Loss",
    "MSELoss",
    "MarginRankingLoss",
    "MultiLabelSoftMarginLoss",
    "MultiMarginLoss",
    "NLLLoss",
    "PoissonNLLLoss",
    "SmoothL1Loss",
    "SoftMarginLoss",
    "TripletMarginLoss",
    "TripletMarginWithDistanceLoss",
]


class _Loss(Module):
    def __init__(
        self, size_average: Old = None, reduce: Old = None, reduction: str = "mean"
    ) -> None:
        super().__init__()
        self.reduction = chosen_reduction(size_average, reduce, reduction)

    def _with(self, function: Callable[..., Any], *names: str) -> Callable[..., Any]:
        """`function`, given the reduction and the named attributes."""
        return partial(function, **{name: getattr(self, name) for name in (*names, "reduction")})


class _WeightedLoss(_Loss):
    def __init__(
        self, weight: Weight = None, size_average: Old = None, reduce: Old = None,
        reduction: str = "mean",
    ) -> None:  # fmt: skip
        super().__init__(size_average, reduce, reduction)
        self.register_buffer("weight", weight)


class L1Loss(_Loss):
    def forward(self, input: Tensor, target: Tensor) -> Any:
        return self._with(functional.l1_loss)(input, target)


class MSELoss(_Loss):
    def forward(self, input: Tensor, target: Tensor) -> Any:
        return self._with(functional.mse_loss)(input, target)


class SmoothL1Loss(_Loss):
    def __init__(
        self, size_average: Old = None, reduce: Old = None, reduction: str = "mean",
        beta: float = 1.0,
    ) -> None:  # fmt: skip
        super().__init__(size_average, reduce, reduction)
        self.beta = beta

    def forward(self, input: Tensor, target: Tensor) -> Any:
        return self._with(functional.smooth_l1_loss, "beta")(input, target)


class HuberLoss(_Loss):
    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.delta = delta

    def forward(self, input: Tensor, target: Tensor) -> Any:
        return self._with(functional.huber_loss, "delta")(input, target)


class NLLLoss(_WeightedLoss):
    def __init__(
        self, weight: Weight = None, size_average: Old = None, ignore_index: int = -100,
        reduce: Old = None, reduction: str = "mean",
    ) -> None:  # fmt: skip
        super().__init__(weight, size_average, reduce, reduction)
        self.ignore_index = ignore_index

    def forward(self, input: Tensor, target: Tensor) -> Any:
        return self._with(functional.nll_loss, "weight", "ignore_index")(input, target)


class CrossEntropyLoss(_WeightedLoss):
    def __init__(
        self, weight: Weight = None, size_average: Old = None, ignore_index: int = -100,
        reduce: Old = None, reduction: str = "mean", label_smoothing: float = 0.0,
    ) -> None:  # fmt: skip
        super().__init__(weight, size_average, reduce, reduction)
        self.ignore_index, self.label_smoothing = ignore_index, label_smoothing

    def forward(self, input: Tensor, target: Tensor) -> Any:
        return self._with(functional.cross_entropy, "weight", "ignore_index", "label_smoothing")(
            input, target
        )


class BCELoss(_WeightedLoss):
    def forward(self, input: Tensor, target: Tensor) -> Any:
        return self._with(functional.binary_cross_entropy, "weight")(input, target)


class BCEWithLogitsLoss(_WeightedLoss):
    def __init__(
        self, weight: Weight = None, size_average: Old = None, reduce: Old = None,
        reduction: str = "mean", pos_weight: Weight = None,
    ) -> None:  # fmt: skip
        super().__init__(weight, size_average, reduce, reduction)
        self.register_buffer("pos_weight", pos_weight)

    def forward(self, input: Tensor, target: Tensor) -> Any:
        return self._with(functional.binary_cross_entropy_with_logits, "weight", "pos_weight")(
            input, target
        )


class KLDivLoss(_Loss):
    def __init__(
        self, size_average: Old = None, reduce: Old = None, reduction: str = "mean",
        log_target: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(size_average, reduce, reduction)
        self.log_target = log_target

    def forward(self, input: Tensor, target: Tensor) -> Any:
        return self._with(functional.kl_div, "log_target")(input, target)


class PoissonNLLLoss(_Loss):
    def __init__(
        self, log_input: bool = True, full: bool = False, size_average: Old = None,
        eps: float = 1e-8, reduce: Old = None, reduction: str = "mean",
    ) -> None:  # fmt: skip
        super().__init__(size_average, reduce, reduction)
        self.log_input, self.full, self.eps = log_input, full, eps

    def forward(self, log_input: Tensor, target: Tensor) -> Any:
        return self._with(functional.poisson_nll_loss, "log_input", "full", "eps")(
            log_input, target
        )


class GaussianNLLLoss(_Loss):
    def __init__(self, *, full: bool = False, eps: float = 1e-6, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.full, self.eps = full, eps

    def forward(self, input: Tensor, target: Tensor, var: Any) -> Any:
        return self._with(functional.gaussian_nll_loss, "full", "eps")(input, target, var)


class HingeEmbeddingLoss(_Loss):
    def __init__(
        self, margin: float = 1.0, size_average: Old = None, reduce: Old = None,
        reduction: str = "mean",
    ) -> None:  # fmt: skip
        super().__init__(size_average, reduce, reduction)
        self.margin = margin

    def forward(self, input: Tensor, target: Tensor) -> Any:
        return self._with(functional.hinge_embedding_loss, "margin")(input, target)


class MarginRankingLoss(_Loss):
    def __init__(
        self, margin: float = 0.0, size_average: Old = None, reduce: Old = None,
        reduction: str = "mean",
    ) -> None:  # fmt: skip
        super().__init__(size_average, reduce, reduction)
        self.margin = margin

    def forward(self, input1: Tensor, input2: Tensor, target: Tensor) -> Any:
        return self._with(functional.margin_ranking_loss, "margin")(input1, input2, target)


class CosineEmbeddingLoss(_Loss):
    def __init__(
        self, margin: float = 0.0, size_average: Old = None, reduce: Old = None,
        reduction: str = "mean",
    ) -> None:  # fmt: skip
        super().__init__(size_average, reduce, reduction)
        self.margin = margin

    def forward(self, input1: Tensor, input2: Tensor, target: Tensor) -> Any:
        return self._with(functional.cosine_embedding_loss, "margin")(input1, input2, target)


class SoftMarginLoss(_Loss):
    def forward(self, input: Tensor, target: Tensor) -> Any:
        return self._with(functional.soft_margin_loss)(input, target)


class MultiLabelSoftMarginLoss(_WeightedLoss):
    def forward(self, input: Tensor, target: Tensor) -> Any:
        return self._with(functional.multilabel_soft_margin_loss, "weight")(input, target)


class MultiMarginLoss(_WeightedLoss):
    def __init__(
        self, p: int = 1, margin: float = 1.0, weight: Weight = None, size_average: Old = None,
        reduce: Old = None, reduction: str = "mean",
    ) -> None:  # fmt: skip
        super().__init__(weight, size_average, reduce, reduction)
        self.p, self.margin = p, margin

    def forward(self, input: Tensor, target: Tensor) -> Any:
        return self._with(functional.multi_margin_loss, "weight", "p", "margin")(input, target)


class TripletMarginLoss(_Loss):
    def __init__(
        self, margin: float = 1.0, p: float = 2.0, eps: float = 1e-6, swap: bool = False,
        size_average: Old = None, reduce: Old = None, reduction: str = "mean",
    ) -> None:  # fmt: skip
        super().__init__(size_average, reduce, reduction)
        self.margin, self.p, self.eps = margin, p, eps
        self.swap = swap

    def forward(self, anchor: Tensor, positive: Tensor, negative: Tensor) -> Any:
        return self._with(functional.triplet_margin_loss, "margin", "p", "eps", "swap")(
            anchor, positive, negative
        )


class TripletMarginWithDistanceLoss(_Loss):
    def __init__(
        self, *, distance_function: Any = None, margin: float = 1.0, swap: bool = False,
        reduction: str = "mean",
    ) -> None:  # fmt: skip
        super().__init__(reduction=reduction)
        self.distance_function, self.margin, self.swap = distance_function, margin, swap

    def forward(self, anchor: Tensor, positive: Tensor, negative: Tensor) -> Any:
        return self._with(
            functional.triplet_margin_with_distance_loss, "distance_function", "margin", "swap"
        )(anchor, positive, negative)


class CTCLoss(_Loss):
    def __init__(
        self, blank: int = 0, reduction: str = "mean", zero_infinity: bool = False
    ) -> None:
        super().__init__(reduction=reduction)
        self.blank, self.zero_infinity = blank, zero_infinity

    def forward(
        self, log_probs: Tensor, targets: Tensor, input_lengths: Any, target_lengths: Any
    ) -> Any:
        return self._with(functional.ctc_loss, "blank", "zero_infinity")(
            log_probs, targets, input_lengths, target_lengths
        )
