"""Runs a matrix routine at once on the host, and records how its gradient is found."""

from __future__ import annotations

from functools import partial, reduce
from typing import Any

import numpy as np

from jitloom._engine.errors import JitloomError, ShapeError
from jitloom._engine.handles.handle import H, apply, compute
from jitloom._engine.handles.rules import handle_for, with_backward
from jitloom._engine.ir.dtypes import FLOAT32, promote
from jitloom._engine.maths.linear_algebra import Routine


class MatrixError(JitloomError, np.linalg.LinAlgError):
    """A matrix is singular, or is not positive definite."""


def run_routine(kind: type[H], routine: Routine, *operands: H) -> H:
    shape = operands[0]._stored.type.shape
    if len(shape) < 2 or shape[-1] != shape[-2]:
        raise ShapeError(f"{routine.name} needs square matrices, but got shape {list(shape)}.")
    dtype = reduce(promote, [each._stored.type.dtype for each in operands])
    dtype = dtype if dtype.is_float else FLOAT32
    compute([each._stored for each in operands])
    try:
        with np.errstate(all="ignore"):
            result = routine.compute(*(each._read().astype(np.float64) for each in operands))
    except np.linalg.LinAlgError as error:
        raise MatrixError(f"{routine.name} of shape {list(shape)} failed: {error}.") from None
    inputs = [each._tracked() for each in operands]

    def backward(seeds: list[H | None]) -> Any:
        own = [handle_for(kind, each) for each in inputs]
        needed = routine.needs(partial(run_routine, kind), *own)
        grads = apply(kind, routine.gradient, [*seeds, *needed])
        return grads if isinstance(grads, tuple) else [grads]

    output = kind._from_numpy(np.array(result, ndmin=kind._has_no_0d), dtype)
    return with_backward(routine.name, kind, operands, [output], backward)[0]
