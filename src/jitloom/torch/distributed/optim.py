"""An optimiser whose state is sharded over the ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from typing import Any

from jitloom.distributed._zero import assign_owners
from jitloom.torch._compat.absent import publish_module, unsupported
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.distributed._groups import resolve_group
from jitloom.torch.distributed._messages import gather_object
from jitloom.torch.distributed.utils import _broadcast
from jitloom.torch.optim.lbfgs import LBFGS
from jitloom.torch.optim.optimizer import Optimizer, ParamsT, StateDict


class ZeroRedundancyOptimizer(Optimizer):
    """Each rank runs `optimizer_class` on its share of the parameters, and sends it to the others.

    The state dict is that of the plain optimiser, so it loads on any number of ranks.
    `parameters_as_bucket_view` changes no result, and small parameters always travel together.
    """

    optim: Optimizer
    """The optimiser of this rank's share."""

    def __init__(
        self,
        params: ParamsT,
        optimizer_class: Callable[..., Optimizer],
        process_group: Any = None,
        parameters_as_bucket_view: bool = False,
        overlap_with_ddp: bool = False,
        **defaults: Any,
    ) -> None:
        if overlap_with_ddp:
            raise unsupported("overlap_with_ddp in ZeroRedundancyOptimizer")
        if optimizer_class is LBFGS:
            raise ValueError("LBFGS cannot be sharded, since it treats all parameters as one.")
        self.process_group = resolve_group(process_group)
        self.rank, self.world_size = self.process_group.rank(), self.process_group.size()
        self._consolidated: dict[int, Any] | None = None
        super().__init__(params, defaults)
        self.optim = optimizer_class([*self._own_groups()], **defaults)
        self.defaults = self.optim.defaults
        _copy_settings(self.optim, self)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        groups = [group["params"] for group in self.param_groups]
        self._owners, self._consolidated = assign_owners(groups, self.world_size), None
        if hasattr(self, "optim"):
            self.optim.add_param_group([*self._own_groups()][-1])

    def _own_groups(self) -> Iterator[dict[str, Any]]:
        for group, owners in zip(self.param_groups, self._owners, strict=True):
            own = [x for x, n in zip(group["params"], owners, strict=True) if n == self.rank]
            yield _settings(group) | {"params": own}

    def _owned(self) -> Iterator[tuple[Tensor, int]]:
        for group, owners in zip(self.param_groups, self._owners, strict=True):
            yield from zip(group["params"], owners, strict=True)

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        _copy_settings(self, self.optim)
        self._consolidated = None
        loss = self.optim.step(**kwargs) if closure is None else self.optim.step(closure, **kwargs)
        _copy_settings(self.optim, self)
        trained = [(x, n) for x, n in self._owned() if x.requires_grad or x.grad is not None]
        for rank in range(self.world_size):
            share = [x for x, owner in trained if owner == rank]
            _broadcast(share, "updated parameters", self.process_group._ranks, rank)
        return loss

    def consolidate_state_dict(self, to: int = 0) -> None:
        """All ranks call it, after which rank `to` of the group may call `state_dict`."""
        state = self.optim.state
        own = {n: state[x] for n, (x, _) in enumerate(self._owned()) if x in state}
        shares: list[Any] = [None] * self.world_size * (self.rank == to)
        gather_object(deepcopy(own) if shares else own, shares, None, self.process_group, to)
        merged = {n: entry for share in shares for n, entry in share.items()}
        self._consolidated = dict(sorted(merged.items())) if shares else None

    def state_dict(self) -> StateDict:
        if self._consolidated is None:
            raise RuntimeError(
                f"The state has not been consolidated on rank {self.rank} since the last step. "
                f"Call consolidate_state_dict(to={self.rank}) on all ranks first."
            )
        params = [x for x, _ in self._owned()]
        self.state.update({params[n]: entry for n, entry in self._consolidated.items()})
        try:
            return super().state_dict()
        finally:
            self.state.clear()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Each rank is given the whole state, and keeps its share."""
        super().load_state_dict(state_dict)
        whole = dict(self.state)
        self.state.clear()
        own = {x: whole[x] for x, n in self._owned() if n == self.rank and x in whole}
        state = type(self.optim.state)(dict, own)
        self.optim.__setstate__({"state": state, "param_groups": [*self._own_groups()]})
        self._consolidated = None

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("A rank has only its share of this optimiser. Save its state_dict instead.")


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _copy_settings(source: Optimizer, target: Optimizer) -> None:
    for given, group in zip(source.param_groups, target.param_groups, strict=True):
        group.update(_settings(given))


publish_module(globals())
