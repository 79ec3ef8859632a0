"""Scaling the loss, so that small gradients survive in float16."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from jitloom import torch
from jitloom._engine.layers.optimization import adjust_loss_scale, loss_scale
from jitloom._engine.layers.trees import sequence_like
from jitloom._engine.ops.optimizers import unscale
from jitloom._engine.tensor.flushing import LIVE_TENSORS
from jitloom._engine.tensor.tape import STOPPED
from jitloom.torch._tensor.recording import record_all
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.amp.autocast_mode import _is_usable

__all__ = ["GradScaler"]


class GradScaler:
    """A step whose gradients overflow is skipped and shrinks the scale, which slowly grows."""

    def __init__(
        self,
        device: Any = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        self._enabled = bool(enabled) and _is_usable("GradScaler", torch.device(device).type)
        if self._enabled and not backoff_factor < 1 < growth_factor:
            raise AssertionError("GradScaler needs backoff_factor < 1 and growth_factor > 1.")
        self._state = loss_scale(init_scale, growth_factor, backoff_factor, growth_interval)
        self._finite: dict[Any, Any] = {}
        """For each optimiser that has been unscaled since `update`: whether all was finite."""
        self._stepped: set[Any] = set()

    def scale(self, outputs: Any) -> Any:
        if not self._enabled:
            return outputs
        if isinstance(outputs, Tensor):
            widens = outputs.ndim == 0 and outputs.itemsize == 2
            return (outputs.float() if widens else outputs) * self._state["scale"]
        scaled = map(self.scale, outputs)
        return sequence_like(outputs, scaled) if isinstance(outputs, list | tuple) else scaled

    def unscale_(self, optimizer: Any) -> None:
        """Bring the gradients back to their unscaled values, as clipping needs them."""
        if not self._enabled:
            return
        if optimizer in self._finite:
            raise RuntimeError("This optimiser has been unscaled or stepped since the last update.")
        params = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        grads = [grad for parameter in params if (grad := parameter.grad) is not None]
        if not grads:
            raise AssertionError("GradScaler found no gradients. Call backward first.")
        with torch.no_grad():
            self._finite[optimizer], *unscaled = record_all(unscale, self._state["scale"], *grads)
        for grad, new in zip(grads, unscaled, strict=True):
            grad._rebind(new._stored, STOPPED)

    def step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """`optimizer.step`, unless a gradient is infinite or NaN."""
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if "closure" in kwargs or optimizer in self._stepped:
            raise RuntimeError("GradScaler steps an optimiser once an update, with no closure.")
        if optimizer not in self._finite:
            self.unscale_(optimizer)
        self._stepped.add(optimizer)
        LIVE_TENSORS.flush_all()
        return optimizer.step(*args, **kwargs) if self._finite[optimizer] else None

    def update(self, new_scale: Any = None) -> None:
        state = self._state
        if not self._enabled:
            return
        if new_scale is not None:
            state["scale"] = float(new_scale)
        elif not self._finite:
            raise AssertionError("GradScaler.update comes after step.")
        else:
            adjust_loss_scale(state, all(self._finite.values()))
        self._finite, self._stepped = {}, set()

    def is_enabled(self) -> bool:
        return self._enabled

    def get_scale(self) -> Any:
        return self._state["scale"] if self._enabled else 1.0

    def get_growth_factor(self) -> Any:
        return self._state["growth_factor"]

    def get_backoff_factor(self) -> Any:
        return self._state["backoff_factor"]

    def get_growth_interval(self) -> Any:
        return self._state["growth_interval"]

    def state_dict(self) -> dict[str, Any]:
        return dict(self._state) if self._enabled else {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if self._enabled and not state_dict:
            raise RuntimeError("The state is empty: it comes from a GradScaler that was disabled.")
        if self._enabled:
            self._state = {name: state_dict[name] for name in self._state}
