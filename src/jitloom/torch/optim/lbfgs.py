"""Limited-memory BFGS."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from jitloom import torch
from jitloom._engine.ops.optimizers import Point, Vector, lbfgs_direction, strong_wolfe
from jitloom._engine.tensor.updates import Updates
from jitloom.torch._compat.absent import unsupported
from jitloom.torch.optim.optimizer import Optimizer, ParamsT, cannot_intercept, settings_in
from jitloom.torch.overrides import _is_intercepted

__all__ = ["LBFGS"]

_MIN_CURVATURE = 1e-10
_VECTORS = "d", "prev_flat_grad", "old_dirs", "old_stps"


def _converted(convert: Callable[[Any], Any], entry: Any) -> Any:
    return [*map(convert, entry)] if isinstance(entry, list) else convert(entry)


class LBFGS(Optimizer):
    """Each `step` iterates, calling its closure for the loss and the gradients.

    Every decision waits for a number, so the vectors are kept in NumPy meanwhile.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:
        if not lr >= 0:
            raise ValueError(f"LBFGS got lr={lr}, which cannot be negative.")
        max_eval = max_eval or max_iter * 5 // 4
        super().__init__(params, settings_in(locals()))
        if len(self.param_groups) != 1:
            raise ValueError("LBFGS takes one group of parameters.")
        if any(each.is_complex() for each in self.param_groups[0]["params"]):
            raise unsupported("complex parameters in LBFGS")

    def step(self, closure: Callable[[], Any]) -> Any:  # type: ignore[override]
        """Returns the loss from before the step."""
        group = self.param_groups[0]
        if group["line_search_fn"] not in (None, "strong_wolfe"):
            raise RuntimeError(f"LBFGS has no line search {group['line_search_fn']!r}.")
        if _is_intercepted(group["params"]):
            raise cannot_intercept(self)
        saved = self.state[group["params"][0]]
        state = {"func_evals": 0, "n_iter": 0, **saved}
        state |= {k: _converted(lambda x: x._read(), state[k]) for k in _VECTORS if k in state}
        state |= {k: _converted(float, state[k]) for k in ("t", "ro", "H_diag") if k in state}
        loss = _Descent(group, state, closure).run()
        state |= {k: _converted(torch.tensor, state[k]) for k in _VECTORS if k in state}
        saved.update(state)
        return loss


class _Descent:
    """One `step`. The state has PyTorch's keys: "d" is the direction, and "t" the length."""

    def __init__(self, group: dict[str, Any], state: dict[str, Any], closure: Any) -> None:
        self.group, self.state, self.closure = group, state, closure
        self.params = group["params"]
        self.position = _flat(self.params)
        self.evaluations = 0

    def evaluate(self) -> tuple[Any, float, Vector]:
        with torch.enable_grad():
            loss = self.closure()
        self.evaluations += 1
        self.state["func_evals"] += 1
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.params]
        Updates().commit()  # the loss and all the gradients, in one flush
        return loss, float(loss.detach() if torch.is_tensor(loss) else loss), _flat(grads)

    def move(self, position: Vector) -> None:
        ends = np.cumsum([parameter.numel() for parameter in self.params])
        with torch.no_grad():
            for parameter, part in zip(self.params, np.split(position, ends), strict=False):
                parameter.copy_(torch.tensor(part.reshape(parameter.shape)))

    def probe(self, length: float) -> Point:
        self.move(self.position + length * self.state["d"])
        _, loss, grad = self.evaluate()
        return Point(length, loss, float(grad @ self.state["d"]), grad)

    def run(self) -> Any:
        group, state, tolerance = self.group, self.state, self.group["tolerance_change"]
        first, loss, grad = self.evaluate()
        for remaining in reversed(range(group["max_iter"])):
            if abs(grad).max() <= group["tolerance_grad"]:
                break
            state["n_iter"] += 1
            direction = self.direction(grad)
            scale = min(1.0, 1 / float(abs(grad).sum())) if state["n_iter"] == 1 else 1
            length = float(group["lr"]) * scale
            state.update(d=direction, t=length, prev_flat_grad=grad, prev_loss=loss)
            start = Point(0.0, loss, float(grad @ direction), grad)
            if start.slope > -tolerance:
                break
            reach = float(abs(direction).max())
            if group["line_search_fn"]:
                budget = group["max_eval"] - self.evaluations
                state["t"], loss, _, grad = strong_wolfe(self.probe, start, length, reach, budget)
            self.position = self.position + state["t"] * direction
            self.move(self.position)
            if remaining and not group["line_search_fn"]:
                _, loss, grad = self.evaluate()
            has_converged = (
                reach * abs(state["t"]) <= tolerance or abs(loss - start.loss) < tolerance
            )
            if has_converged or self.evaluations >= group["max_eval"]:
                break
        return first

    def direction(self, grad: Vector) -> Vector:
        """Add the last step to the history, and give the descent direction."""
        state = self.state
        if state["n_iter"] == 1:
            state.update(old_dirs=[], old_stps=[], ro=[], H_diag=1.0)
        else:
            change, step = grad - state["prev_flat_grad"], state["d"] * state["t"]
            if (curvature := float(change @ step)) > _MIN_CURVATURE:
                for key, entry in ("old_dirs", change), ("old_stps", step), ("ro", 1 / curvature):
                    state[key] = [*state[key], entry][-self.group["history_size"] :]
                state["H_diag"] = curvature / float(change @ change)
        history = list(zip(state["old_dirs"], state["old_stps"], state["ro"], strict=True))
        return lbfgs_direction(grad, history, state["H_diag"])


def _flat(tensors: list[Any]) -> Vector:
    return np.concatenate([tensor._read().ravel() for tensor in tensors])
