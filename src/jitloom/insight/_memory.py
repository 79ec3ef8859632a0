"""What is alive and how much memory it takes, counted on demand, and ways to give memory back."""

from __future__ import annotations

import gc as collector
from typing import Any

from jitloom._engine.backends import device_named
from jitloom._engine.backends.base import Device
from jitloom._engine.ir.call import Call
from jitloom._engine.runtime.lock import LOCK
from jitloom._engine.runtime.value import Value
from jitloom._engine.tensor.handle import TensorBase
from jitloom._engine.tensor.mode import PLACEMENT
from jitloom._engine.tensor.records import GradNode, prune
from jitloom.insight._log import LOG


def _with_subclasses(kind: type) -> list[type]:
    direct: list[type] = kind.__subclasses__()
    return [kind, *(each for sub in direct for each in _with_subclasses(sub))]


def living(*kinds: type) -> list[Any]:
    """Every instance, found through its reference to its class: recording keeps no count."""
    classes = [each for kind in kinds for each in _with_subclasses(kind)]
    return [each for each in collector.get_referrers(*classes) if type(each) in classes]


def liveness_info() -> dict[str, int]:
    """Counts of the Vars held, the arrays alive, and the ops pending or kept for a gradient."""
    found = living(TensorBase, Value, GradNode)
    values = [x for x in found if isinstance(x, Value) and (x.call or hasattr(x, "memory"))]
    taped = [each for each in found if isinstance(each, GradNode) and any(each.outputs)]
    # An op that is both pending and taped is counted once, by the site that the two share.
    ops: set[object] = {(id(x.site), x.call) for x in values if isinstance(x.call, Call)}
    ops |= {(id(next(filter(None, each.outputs)).site), each.step) for each in taped}
    return {
        "hold_vars": sum(isinstance(each, TensorBase) for each in found),
        "lived_vars": sum(not value.type.weak for value in values),
        "lived_ops": len(ops),
    }


def number_of_hold_vars() -> int:
    """How many Vars the program holds."""
    return liveness_info()["hold_vars"]


def number_of_lived_vars() -> int:
    """How many arrays are alive, computed or pending."""
    return liveness_info()["lived_vars"]


def number_of_lived_ops() -> int:
    """How many ops are pending, or kept for a gradient."""
    return liveness_info()["lived_ops"]


def _devices() -> list[Device]:
    return list(dict.fromkeys([device_named("cpu"), PLACEMENT.device]))


def display_memory_info() -> None:
    """Log the counts of `liveness_info`, and the bytes used and cached on each device."""
    lines = [", ".join(f"{name}: {count}" for name, count in liveness_info().items())]
    for pool in dict.fromkeys(device.pool for device in _devices()):
        lines.append(
            f"{pool.name}: {pool.used_bytes:,} bytes used, {pool.idle_bytes:,} cached, "
            f"{pool.peak_bytes:,} at the peak"
        )
    LOG.i("\n".join(["Memory", *lines]))


def gc() -> None:
    """Give the cached memory of the host and the current device back to the system."""
    with LOCK:
        for device in _devices():
            device.release_cache()


def clean_graph() -> None:
    """Drop the gradient history that leads to no living Var. Every gradient stays as it is."""
    with LOCK:
        prune(handle._grad_fn for handle in living(TensorBase) if hasattr(handle, "_grad_fn"))
