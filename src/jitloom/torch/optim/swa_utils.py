"""Averaging a model's weights over training."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import Any

from jitloom import torch
from jitloom._engine.layers.optimization import remaining
from jitloom._engine.ops.checks import check_choice
from jitloom.torch._compat.absent import publish_module
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.nn.modules.batchnorm import _BatchNorm
from jitloom.torch.nn.modules.module import Module
from jitloom.torch.optim.lr_scheduler import LRScheduler, _store
from jitloom.torch.optim.optimizer import Optimizer


def get_swa_avg_fn() -> Callable[..., Any]:
    return lambda average, new, count: average + (new - average) / (count + 1)


def get_ema_avg_fn(decay: float = 0.999) -> Callable[..., Any]:
    if not 0 <= decay <= 1:
        raise ValueError(f"A decay is from 0 to 1, but got {decay}.")
    return lambda average, new, count: average * decay + new * (1 - decay)


def _copy(targets: Iterable[Tensor], sources: Iterable[Tensor]) -> None:
    with torch.no_grad():
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


def _for_lists(combine: Callable[..., Any]) -> Callable[..., None]:
    def update(averages: list[Tensor], news: list[Tensor], count: Any) -> None:
        with torch.no_grad():
            _copy(averages, [combine(a, new, count) for a, new in zip(averages, news, strict=True)])

    return update


def get_swa_multi_avg_fn() -> Callable[..., None]:
    return _for_lists(get_swa_avg_fn())


def get_ema_multi_avg_fn(decay: float = 0.999) -> Callable[..., None]:
    return _for_lists(get_ema_avg_fn(decay))


class AveragedModel(Module):
    """A copy of `model`, as `module`, that averages the weights given to `update_parameters`."""

    def __init__(
        self,
        model: Module,
        device: Any = None,
        avg_fn: Any = None,
        multi_avg_fn: Any = None,
        use_buffers: bool = False,
    ) -> None:
        super().__init__()
        if avg_fn is not None and multi_avg_fn is not None:
            raise AssertionError("AveragedModel takes avg_fn or multi_avg_fn, but not both.")
        self.module = copy.deepcopy(model).to(device=device)
        self.register_buffer("n_averaged", torch.tensor(0, device=device))
        self.avg_fn, self.multi_avg_fn, self.use_buffers = avg_fn, multi_avg_fn, use_buffers

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def update_parameters(self, model: Module) -> None:
        """Buffers are copied, unless `use_buffers` has them averaged too."""
        ours, theirs = self._averaged_in(self.module), self._averaged_in(model)
        if self.n_averaged:
            average = self.multi_avg_fn or _for_lists(self.avg_fn or get_swa_avg_fn())
            average(ours, theirs, self.n_averaged)
        else:
            _copy(ours, theirs)
        if not self.use_buffers:
            _copy(self.module.buffers(), model.buffers())
        self.n_averaged += 1

    def _averaged_in(self, model: Module) -> list[Tensor]:
        weights = [parameter.detach() for parameter in model.parameters()]
        return [*weights, *model.buffers()] if self.use_buffers else weights


def update_bn(loader: Iterable[Any], model: Module, device: Any = None) -> None:
    """Make each batch norm's running statistics those of one pass over `loader`."""
    momenta = {norm: norm.momentum for norm in model.modules() if isinstance(norm, _BatchNorm)}
    if not momenta:
        return
    for norm in momenta:
        norm.reset_running_stats()
        norm.momentum = None
    was_training = model.training
    model.train()
    try:
        with torch.no_grad():
            for batch in loader:
                input = batch[0] if isinstance(batch, list | tuple) else batch
                model(input if device is None else input.to(device))
    finally:
        for norm, momentum in momenta.items():
            norm.momentum = momentum
        model.train(was_training)


class SWALR(LRScheduler):
    """Moves the rate to `swa_lr` over `anneal_epochs`, and keeps it there."""

    def __init__(
        self,
        optimizer: Optimizer,
        swa_lr: Any,
        anneal_epochs: int = 10,
        anneal_strategy: str = "cos",
        last_epoch: int = -1,
    ) -> None:
        check_choice("SWALR", "anneal_strategy", anneal_strategy, ("cos", "linear"))
        if anneal_epochs < 0:
            raise ValueError(f"SWALR got anneal_epochs={anneal_epochs}, which cannot be negative.")
        _store(optimizer, swa_lr=swa_lr)
        self._anneal_strategy, self.anneal_epochs = anneal_strategy, anneal_epochs
        super().__init__(optimizer, last_epoch)

    def _remaining(self, steps: int) -> float:
        done = min(max(steps, 0) / self.anneal_epochs, 1) if self.anneal_epochs else 1
        return remaining(done, self._anneal_strategy)

    def get_lr(self) -> list[Any]:
        before, now = self._remaining(self._step_count - 2), self._remaining(self._step_count - 1)
        share = now / before if before else 0
        groups = self.optimizer.param_groups
        return [each["swa_lr"] + (each["lr"] - each["swa_lr"]) * share for each in groups]


publish_module(globals())
