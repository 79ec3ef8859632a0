"""Running the engine's host routines on tensors, real or complex."""

from __future__ import annotations

from typing import Any

from jitloom._engine.errors import DTypeError
from jitloom._engine.handles.routines import run_routine
from jitloom._engine.maths.routine import Routine
from jitloom.torch._recording import tensors_in
from jitloom.torch._tensor import Tensor


def on_host(routine: Routine, *operands: Tensor, **settings: Any) -> list[Any]:
    for x in tensors_in(routine.name, operands):
        if not x._stored.type.dtype.is_float:
            raise DTypeError(f"{routine.name} takes floats or complex numbers, not {x.dtype}.")
    results = run_routine(Tensor, routine, *[x._parts or x for x in operands], **settings)
    return [Tensor._from_parts(*x) if isinstance(x, tuple) else x for x in results]
