"""`check=True`: compare a replay's dry run with what the function itself does."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jitloom._capture.program.program import Rebind
from jitloom._capture.replay.codegen import DryRun
from jitloom._capture.tracer.side_effects import slots_of
from jitloom._capture.tracer.values import is_constant
from jitloom._engine.tensor.base import TensorBase

TOLERANCES = {2: 2e-2, 4: 1e-4, 8: 1e-9}
"""By item size. Fusion changes rounding, so they are relative to a tensor's largest element."""


def differences(dry_run: DryRun, result: Any) -> Iterator[str]:
    """The mismatches. Call this after the function itself has run and made its side effects."""
    yield from _between("the result", result, dry_run.result)
    for effect, owner, key, value in dry_run.effects:
        if isinstance(effect, Rebind):
            yield from _between(effect.tensor.description, owner, value)
        elif effect.value is not None:
            found = getattr(owner, key) if effect.is_slot else owner[key]
            yield from _between(f"{effect.owner.description}[{key!r}]", found, value)


def _between(what: str, wanted: Any, got: Any) -> Iterator[str]:
    if wanted is got:
        return
    if isinstance(wanted, TensorBase) and isinstance(got, TensorBase):
        if wanted._stored.type is not got._stored.type:
            yield f"{what} is {wanted._stored.type}, but {got._stored.type} in the replay"
        elif not _are_close(wanted._read(), got._read()):
            yield f"{what} is {wanted._read()}, but {got._read()} in the replay"
    elif isinstance(wanted, float) and isinstance(got, float):
        if not _are_close(np.float32(wanted), np.float32(got)):
            yield f"{what} is {wanted}, but {got} in the replay"
    elif type(wanted) is not type(got):
        yield f"{what} is {wanted!r}, but {got!r} in the replay"
    elif is_constant(wanted) or isinstance(wanted, set | frozenset):
        if wanted != got:
            yield f"{what} is {wanted!r}, but {got!r} in the replay"
    elif (parts := _parts(wanted)).keys() != (others := _parts(got)).keys():
        yield f"{what} has the parts {list(parts)}, but {list(others)} in the replay"
    else:
        for key, part in parts.items():
            yield from _between(f"{what}[{key!r}]", part, others[key])


def _parts(value: Any) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return {**getattr(value, "__dict__", {}), **slots_of(value)}


def _are_close(wanted: Any, got: Any) -> bool:
    if wanted.dtype.kind in "biu":
        return bool(np.array_equal(wanted, got))
    tolerance = TOLERANCES[wanted.dtype.itemsize]
    wanted, got = wanted.astype(np.float64), got.astype(np.float64)
    scale = np.abs(np.where(np.isfinite(wanted), wanted, 0)).max(initial=1e-2)
    return bool(np.allclose(got, wanted, rtol=tolerance, atol=tolerance * scale, equal_nan=True))
