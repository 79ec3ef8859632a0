"""The part of `DistributedDataParallel` that acts in a backward pass."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from jitloom._engine.backends.world import WORLD
from jitloom._engine.errors import GradientError
from jitloom._engine.ir.collective import Ranks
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
    ranks: Ranks = ()
    has_own_gradients: bool = False
    """Whether `.grad` may hold what passes under `no_sync` have gathered."""

    # Lightning calls these on PyTorch's reducer, to make backward passes inside the forward pass.

    def prepare_for_backward(self, outputs: Sequence[Tensor]) -> None:
        DUE.mark(self, is_due=WORLD.is_active)
        self.has_own_gradients = True  # it may have made others that were not averaged

    def _rebuild_buckets(self) -> None:
        """They are made for each backward pass."""

    def _delay_all_reduce(self) -> None:
        """None is put off, even in the first step of a static graph."""


class Averaging:
    """Follows one backward pass, for the replicas that are due and that it reaches."""

    def __init__(self, roots: Sequence[GradNode], wanted: Collection[GradNode] | None) -> None:
        reached = {each for each in ancestry(roots) if wanted is None or each in wanted}
        by_group: dict[Ranks, list[Replica]] = {}
        for replica in DUE.replicas:
            if any(x._grad_fn in reached for x in replica.parameters.values()):
                by_group.setdefault(replica.ranks, []).append(replica)
        self._groups = [_GroupAveraging(each, reached) for each in by_group.values()]

    def begin(self, path: Sequence[GradNode]) -> None:
        for group in self._groups:
            group.reducer.begin(path)

    def crossed(self, node: GradNode, grads: Mapping[GradNode, Tracked]) -> None:
        if len(self._groups) == 1:  # those of several could leave in another order on each rank
            self._groups[0].reducer.crossed(node, grads)

    def finish(self, grads: dict[GradNode, Tracked]) -> None:
        for group in self._groups:
            group.finish(grads)


class _GroupAveraging:
    def __init__(self, replicas: Sequence[Replica], reached: Collection[GradNode]) -> None:
        self._replicas, self._ranks = replicas, replicas[0].ranks
        self._earlier: dict[GradNode, Tensor] = {}
        self._parameters: dict[GradNode, Tensor] = {}
        for replica in self._replicas:
            DUE.mark(replica, is_due=False)
            for name, x in replica.parameters.items():
                if x._grad_fn.stopped:  # frozen since
                    continue
                self._parameters[x._grad_fn] = x
                if replica.has_own_gradients and x._grad is not None:
                    self._earlier[x._grad_fn] = x._grad
                elif x._grad_fn not in reached and not replica.may_be_unused:
                    raise GradientError(
                        f"The loss does not depend on the parameter {name}.",
                        hint="Pass find_unused_parameters=True to DistributedDataParallel.",
                    )
        size = min([replica.bucket_bytes for replica in self._replicas])
        parameters = [*self._parameters.values()]
        self.reducer = GradientReducer(Tensor, parameters, self._earlier, size, self._ranks)

    def finish(self, grads: dict[GradNode, Tracked]) -> None:
        """Put the means in `grads`. What no rank has used keeps its `.grad`."""
        means = self.reducer.finish(grads)
        used = [each in grads or each in self._earlier for each in self._parameters]
        if any(replica.may_be_unused for replica in self._replicas):
            used = list(map(any, zip(*gather_objects(used, self._ranks), strict=True)))
        for (node, x), is_used in zip(self._parameters.items(), used, strict=True):
            if is_used:
                grads[node] = means[node]
            if node in self._earlier:
                x._grad = None  # the mean includes it
        for replica in self._replicas:
            replica.has_own_gradients = False
