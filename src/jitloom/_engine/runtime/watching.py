"""Where tools that look inside attach: to each op as it is recorded, and to each run of a plan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from jitloom._engine.backends.base import Commit, Device, Plan, Run
from jitloom._engine.ir.call import Call
from jitloom._engine.runtime.sites import Site

Origin: TypeAlias = "tuple[object, Site | None]"
"""What was recorded, which is a `Call` if it does any work, and where."""


class PlanRun(NamedTuple):
    device: Device
    plan: Plan
    sizes: Sequence[int]
    origins: Sequence[Origin]
    """By the numbers that the plan's kernels name. One plan serves many lines of a program."""


@dataclass(slots=True)
class Watchers:
    of_ops: Callable[[Call, Sequence[Any], Sequence[Any]], None] | None = None
    """Gets each call with the values that it reads and its outputs, and may compute them."""
    of_runs: list[Callable[[PlanRun], AbstractContextManager[None]]] = field(default_factory=list)
    """Each is entered before a plan runs, and left after its outputs are committed."""


WATCHERS = Watchers()


def watched(run: Run, described: PlanRun) -> Run:
    """Whoever runs a plan calls this in place of `run`, as long as `WATCHERS.of_runs` has any."""

    def run_watched(inputs: list[Any], commit: Commit) -> None:
        with ExitStack() as scopes:
            for watcher in WATCHERS.of_runs[:]:
                scopes.enter_context(watcher(described))
            run(inputs, commit)

    return run_watched
