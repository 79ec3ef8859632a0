"""Gradients through float16, taken from a scaled loss so that small ones do not vanish."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jitloom._engine.ir.call import Call
from jitloom._engine.ir.dtypes import FLOAT16
from jitloom._engine.layers.optimization import adjust_loss_scale
from jitloom._engine.ops.optimizers import unscale
from jitloom._engine.purity import intrinsic
from jitloom._engine.tensor.backward import free
from jitloom._engine.tensor.flushing import LIVE_TENSORS
from jitloom._engine.tensor.tape import STOPPED, Tracked, ancestry
from jitloom._jittor.flags import enable_grad, has_mixed_float16
from jitloom._jittor.var import Var, record_all
from jitloom.distributed._data_parallel import mean_gradients


@intrinsic
def needs_scaling(loss: Var) -> bool:
    """Whether its gradient passes through float16, and no hook or `Function` sees it."""
    if not has_mixed_float16():
        return False
    nodes = [each for each in ancestry([loss._grad_fn]) if each.inputs is not None]
    if any(each.hook or callable(each.step) for each in nodes):
        return False
    calls = [each.step for each in nodes if isinstance(each.step, Call)]
    return any(type and type.dtype is FLOAT16 for call in calls for type in call.outputs)


def scaled_gradients(
    state: dict[str, Any], loss: Var, params: Sequence[Var], others: Sequence[Var], *, retain: bool
) -> list[Tracked | None]:
    """`mean_gradients`. If they overflow, they are taken again unscaled, so no step is skipped."""
    with enable_grad():
        scaled = (loss.float32() if loss.dtype == "float16" else loss) * state["scale"]
    found = mean_gradients(Var, scaled, params, others, retain=True)
    grads, reached = _present(found), [each is not None for each in found]
    del found
    if grads:
        are_finite, *grads = record_all(unscale, state["scale"], *grads)
        LIVE_TENSORS.flush_all()
        if are_finite:
            adjust_loss_scale(state, True)
        else:
            grads = _present(mean_gradients(Var, loss, params, others, retain=True))
            if state["scale"] > 1:
                adjust_loss_scale(state, False)
    if not retain:
        _free_graph(scaled, [*params, *others])
    remaining = iter(grads)
    return [next(remaining)._tracked() if each else None for each in reached]


def _present(found: Sequence[Tracked | None]) -> list[Var]:
    return [Var._of(each[0], STOPPED) for each in found if each is not None]


@intrinsic
def _free_graph(loss: Var, targets: Sequence[Var]) -> None:
    """What a backward pass from `loss` to `targets` frees."""
    active, path = {each._grad_fn for each in targets if not each._grad_fn.stopped}, []
    for node in ancestry([loss._grad_fn]):
        if not active.isdisjoint(node.parents):
            active.add(node)
            path.append(node)
    free(path)
