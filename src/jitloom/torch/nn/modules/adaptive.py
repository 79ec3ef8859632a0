"""The adaptive softmax of Grave et al. (2017), for very many classes of falling frequency."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from jitloom import torch
from jitloom._engine.errors import ShapeError
from jitloom.torch._compat.absent import publish_module
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.nn.modules.container import ModuleList, Sequential
from jitloom.torch.nn.modules.linear import Linear
from jitloom.torch.nn.modules.module import Module


class _ASMoutput(NamedTuple):
    output: Tensor
    loss: Tensor


def _log_prob_of(scores: Tensor, labels: Tensor) -> Tensor:
    return scores.log_softmax(1).gather(1, labels[:, None])[:, 0]


class AdaptiveLogSoftmaxWithLoss(Module):
    """The `head` scores the classes below the first cutoff, and a cluster for each later range.

    Each cluster scores its own classes from `div_value` times fewer features than the one before.
    """

    def __init__(
        self,
        in_features: int,
        n_classes: int,
        cutoffs: Sequence[int],
        div_value: float = 4.0,
        head_bias: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        if not cutoffs or any(a >= b for a, b in pairwise([0, *cutoffs, n_classes])):
            raise ValueError(f"The cutoffs must rise from 1 to {n_classes - 1}, but are {cutoffs}.")
        self.in_features, self.n_classes = in_features, n_classes
        self.cutoffs, self.div_value, self.head_bias = [*cutoffs, n_classes], div_value, head_bias
        self.shortlist_size, self.n_clusters = cutoffs[0], len(cutoffs)
        self.head_size = self.shortlist_size + self.n_clusters
        self.head = Linear(in_features, self.head_size, head_bias, device, dtype)
        self.tail = ModuleList()
        for depth, (start, stop) in enumerate(pairwise(self.cutoffs), 1):
            widths = in_features, int(in_features // div_value**depth), stop - start
            self.tail.append(
                Sequential(*[Linear(*pair, False, device, dtype) for pair in pairwise(widths)])
            )

    def reset_parameters(self) -> None:
        for layer in self.modules():
            if isinstance(layer, Linear):
                layer.reset_parameters()

    def forward(self, input_: Tensor, target_: Tensor) -> _ASMoutput:
        """The targets' log-probabilities, and the loss. Finding each cluster's rows flushes."""
        if target_.ndim > 1 or input_.shape != (*target_.shape, self.in_features):
            raise ShapeError(
                f"AdaptiveLogSoftmaxWithLoss needs {self.in_features} features for each target, "
                f"but got shapes {list(input_.shape)} and {list(target_.shape)}."
            )
        x, labels = input_.reshape(-1, self.in_features), target_.flatten()
        if ((labels < 0) | (labels >= self.n_classes)).any():
            raise ShapeError(f"The targets must be from 0 to {self.n_classes - 1}.")
        in_head, total = labels, x.new_zeros(len(x))
        for n, (start, stop) in enumerate(pairwise(self.cutoffs)):
            (rows,) = ((labels >= start) & (labels < stop)).nonzero(as_tuple=True)
            if len(rows):
                in_head = in_head.index_fill(0, rows, self.shortlist_size + n)
                within = _log_prob_of(self.tail[n](x[rows]), labels[rows] - start)
                total = total.index_copy(0, rows, within.to(total.dtype))
        total = total + _log_prob_of(self.head(x), in_head)
        return _ASMoutput(total.reshape(target_.shape), -total.mean())

    def log_prob(self, input: Tensor) -> Tensor:
        """Of all the classes."""
        shortlist, *clusters = (
            self.head(input).log_softmax(1).split([self.shortlist_size, *[1] * self.n_clusters], 1)
        )
        rest = [
            tail(input).log_softmax(1) + own for tail, own in zip(self.tail, clusters, strict=True)
        ]
        return torch.cat([shortlist, *rest], 1)

    def predict(self, input: Tensor) -> Tensor:
        """The most probable class."""
        return self.log_prob(input).argmax(1)


publish_module(globals())
