"""The thread's context: grad mode, autocast and the default device, which recording reads."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

from jitloom._engine.backends import device_named
from jitloom._engine.backends.base import Device
from jitloom._engine.ir.capture import capturing
from jitloom._engine.ir.composite import Composite
from jitloom._engine.purity import intrinsic, opaque


@opaque
class Context(threading.local):
    """A thread's modes, all immutable values. One that it has not set is the class's."""

    grad_enabled = True
    inference = False
    autocast: Callable[[Composite[..., Any]], Composite[..., Any]] | None = None
    """While mixed precision is on, gives the op to record in place of each op."""
    autocast_regions: tuple[tuple[str, bool, Any], ...] = ()
    """Outermost first: the kind of device, whether it is on, and the dtype."""
    amp_flags: tuple[int, int, str] = 0, 0, "float16"
    """Mixed precision as a level, as a bit field, and its dtype."""
    narrows_64_bits = 1
    stops_new_leaves = 0
    """Whether arrays that are made from no other start without a gradient."""
    default_devices: tuple[Any, ...] = (None,)
    """Where factories put their results: the thread's setting, and then each enclosing block's."""
    saved_hooks: tuple[Any, ...] = ()
    """Outermost first: those that pack what the tape saves."""
    maps: tuple[Any, ...] = ()
    """Outermost first: the levels of `vmap` whose functions are running."""
    duals: tuple[Any, ...] = ()
    """Outermost first: the levels of forward mode, whose tangents pass without grad mode too."""
    scoped: frozenset[str] = frozenset()
    """The modes that `set_mode` sets for this thread alone."""


@opaque
@intrinsic
class Placement:
    """The device that the process computes on."""

    @cached_property
    def device(self) -> Device:
        return device_named("cpu")  # on first use, so that importing stays quick


CONTEXT = Context()
PLACEMENT = Placement()


@intrinsic
def carries_tangent(nodes: Iterable[Any]) -> bool:
    """Whether forward mode needs an op on tensors with these autograd nodes to be taped."""
    levels = () if CONTEXT.inference else CONTEXT.duals
    return any(level.carries(node) for node in nodes for level in levels)


@intrinsic
def set_mode(name: str, value: Any) -> None:
    """For every thread, unless this one has scoped the mode."""
    if name in CONTEXT.scoped or capturing():
        setattr(CONTEXT, name, value)
    else:
        setattr(Context, name, staticmethod(value))
        vars(CONTEXT).pop(name, None)


@intrinsic
def scope_modes(names: frozenset[str]) -> None:
    """Make just these modes the thread's own. Those that no longer are follow the process again."""
    for name in CONTEXT.scoped - names:
        vars(CONTEXT).pop(name, None)
    CONTEXT.scoped = names


def modes() -> dict[str, Any]:
    return {name: getattr(CONTEXT, name) for name in vars(Context) if name[0] != "_"}
