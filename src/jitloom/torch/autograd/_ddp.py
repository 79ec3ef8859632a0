"""The part of `DistributedDataParallel` that acts in a backward pass."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from jitloom._engine.errors import GradientError
from jitloom._engine.tensor.tape import GradNode, Tracked, ancestry
from jitloom.distributed._blocking import gather_objects
from jitloom.distributed._data_parallel import GradientReducer
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.autograd._backward import DUE


@dataclass(eq=False)
class Replica:
    """A module's parameters, of which each rank has a copy."""

    parameters: Mapping[str, Tensor]
    may_be_unused: bool
    bucket_bytes: int
    has_own_gradients: bool = False
    """Whether `.grad` may hold what passes under `no_sync` have gathered."""


class Averaging:
    """Of one backward pass, for the replicas that are due and that it reaches."""

    def __init__(self, roots: Sequence[GradNode], wanted: Collection[GradNode] | None) -> None:
        reached = {each for each in ancestry(roots) if wanted is None or each in wanted}
        self._replicas = [
            replica
            for replica in DUE.replicas
            if any(x._grad_fn in reached for x in replica.parameters.values())
        ]
        self._earlier: dict[GradNode, Tensor] = {}
        self._parameters: dict[GradNode, Tensor] = {}
        for replica in self._replicas:
            DUE.mark(replica, is_due=False)
            for name, x in replica.parameters.items():
                self._parameters[x._grad_fn] = x
                if replica.has_own_gradients and x._grad is not None:
                    self._earlier[x._grad_fn] = x._grad
                elif x._grad_fn not in reached and not replica.may_be_unused:
                    raise GradientError(
                        f"The loss does not depend on the parameter {name}.",
                        hint="Pass find_unused_parameters=True to DistributedDataParallel.",
                    )
        size = min([replica.bucket_bytes for replica in self._replicas], default=0)
        self.reducer = GradientReducer(Tensor, [*self._parameters.values()], self._earlier, size)

    def finish(self, grads: dict[GradNode, Tracked]) -> None:
        """Put the means in `grads`. What no rank has used keeps its `.grad`."""
        means = self.reducer.finish(grads)
        used = [each in grads or each in self._earlier for each in self._parameters]
        if any(replica.may_be_unused for replica in self._replicas):
            used = list(map(any, zip(*gather_objects(used), strict=True)))
        for (node, x), is_used in zip(self._parameters.items(), used, strict=True):
            if is_used:
                grads[node] = means[node]
            if node in self._earlier:
                x._grad = None  # the mean includes it
        for replica in self._replicas:
            replica.has_own_gradients = False
