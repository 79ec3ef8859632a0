"""Host ops: functions that NumPy computes at once on the host, since their loops depend on data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jitloom._engine.ir.composite import Composite
from jitloom._engine.ir.elementwise import full_like
from jitloom._engine.ir.node import Node
from jitloom._engine.ops.planar import Planar
from jitloom._engine.purity import opaque


@opaque
@dataclass(frozen=True)
class HostOp:
    name: str
    compute: Callable[..., Any]
    """From read-only arrays of 64-bit precision, and settings as keywords, to one or a tuple."""
    gradient_rule: Callable[..., Any] | None = None
    """The gradient of the operand, or a tuple with one for each, in meta-operators.

    It takes `Planar`s: a gradient or None for each result, the operands, the results, and what
    `residuals` returned. Without a rule, differentiating raises.
    """
    residuals: Callable[..., tuple[Any, ...]] = lambda run, *arrays, **settings: ()
    """Takes a function that runs another host op, the operands, the results and the settings."""
    kernel: str | None = None
    """Its name for `Device.host_kernel`, whose settings are the call's and `fixed`."""
    fixed: tuple[tuple[str, Any], ...] = ()
    takes_float32: bool = False
    """Whether `compute` gets operands of less than 64 bits as float32 or complex64."""
    takes_stacks: bool = False
    """Whether its operands are matrices whose leading axes broadcast, so `vmap` calls it once."""
    solves_for_gradient: bool = False
    """Whether `residuals` takes the first result's gradient in place of that result."""

    @cached_property
    def gradient(self) -> Composite[..., Any]:
        """`gradient_rule`, on the real and the imaginary part of each array in turn."""

        def body(*parts: Node | None) -> tuple[Node | None, ...]:
            assert self.gradient_rule is not None
            grads = self.gradient_rule(*map(_joined, parts[::2], parts[1::2]))
            listed = grads if isinstance(grads, tuple) else (grads,)
            return tuple(part for grad in listed for part in (grad.real, grad.imag))

        return Composite(body, name=f"{self.name}.grad")


def _joined(real: Node | None, imag: Node | None) -> Planar | None:
    if real is not None:
        return Planar(real, imag)
    return None if imag is None else Planar(full_like(imag, 0), imag)
