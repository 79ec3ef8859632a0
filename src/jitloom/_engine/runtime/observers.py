"""Callbacks for profilers and debuggers: on each recorded op, and on each run of a plan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from jitloom._engine.backends.base import Device, Plan
from jitloom._engine.ir.call import Call
from jitloom._engine.runtime.call_sites import Site

Origin: TypeAlias = "tuple[object, Site | None]"
"""What was recorded, which is a `Call` if it does any work, and where."""


class PlanRun(NamedTuple):
    device: Device
    plan: Plan
    sizes: Sequence[int]
    origins: Sequence[Origin]
    """Indexed by the origins of the plan's kernels. One plan serves many call sites."""


@dataclass(slots=True)
class Observers:
    of_ops: Callable[[Call, Sequence[Any], Sequence[Any]], None] | None = None
    """Gets each call with the values that it reads and its outputs, and may compute them."""
    of_runs: list[Callable[[PlanRun], AbstractContextManager[None]]] = field(default_factory=list)
    """Each is entered before a plan runs, and left after its outputs are committed."""


OBSERVERS = Observers()
