"""Loading a state dict into a module's Vars: all of them or, on an error, none."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jitloom._engine.errors import JitloomError, ShapeError
from jitloom._engine.layers.state_dicts import KeyReport, Slot, compare_keys
from jitloom._jittor.creation import array
from jitloom._jittor.var import Var

_BATCH_COUNTER = "num_batches_tracked"
"""PyTorch's norms save this, and Jittor's have no use for it."""


class StateDictError(JitloomError, ValueError):
    """The keys of a state dict do not fit the module."""


def load_into(
    who: str, targets: Sequence[tuple[Slot, Var]], state: Any, strict: bool | None
) -> KeyReport:
    if callable(getattr(type(state), "state_dict", None)):  # a whole module, live or from a file
        state = state.state_dict()
    if not isinstance(state, Mapping):
        raise TypeError(f"{who} loads a dict of names and arrays, but got {type(state).__name__}.")
    known = {name for slot, _ in targets for name in slot.names}
    given = {
        str(key): _as_numeric(value)
        for key, value in state.items()
        if key in known or str(key).rpartition(".")[2] != _BATCH_COUNTER
    }
    shapes = {key: None if v is None else tuple(v.shape) or (1,) for key, v in given.items()}
    report = compare_keys([slot for slot, _ in targets], shapes)
    nested = [key for key, value in state.items() if isinstance(value, Mapping)]
    _report_mismatches(who, report, len(given), nested, strict)

    updates = []
    for slot, target in targets:
        keys = [name for name in slot.names if given.get(name) is not None]
        if keys:
            _check_ties_agree(who, {key: given[key] for key in keys})
            updates.append((target, _converted(given[keys[0]], target)))
    for target, source in updates:
        target._assign(source, keep_history=False)
    return report


def _report_mismatches(
    who: str, report: KeyReport, count: int, nested: list[Any], strict: bool | None
) -> None:
    if not any(report):
        return
    details = report.describe()
    if nested:
        details += f"\n  The weights may be one level down, under {' or '.join(map(repr, nested))}."
    message = f"{who} cannot load this state dict, and is unchanged:\n{details}"
    if report.misshapen_keys:
        raise ShapeError(message)
    nothing_fits = 0 < count == len(report.unexpected_keys)
    if strict or (strict is None and nothing_fits):
        raise StateDictError(message)
    if strict is None or nothing_fits:
        warnings.warn(f"{who} loads only the keys that match:\n{details}", stacklevel=4)


def _as_numeric(value: Any) -> Any:
    """`value` as a Var or an array of numbers, or None if it is neither."""
    if isinstance(value, Var):
        return value
    if hasattr(value, "detach") and hasattr(value, "element_size"):  # a torch tensor
        value = value.detach().cpu()
        needs_widening = value.is_floating_point() and value.element_size() <= 2  # for NumPy
        return (value.float() if needs_widening else value).numpy()
    try:
        values = np.asarray(value)
    except ValueError:  # a ragged list
        return None
    return values if np.can_cast(values.dtype, np.float64, "same_kind") else None


def _converted(source: Any, target: Var) -> Var:
    if isinstance(source, Var):
        if target.dtype.is_int() and source.dtype.is_int() and source.dtype != target.dtype:
            source = source.numpy()  # so that a value which does not fit is noticed
    elif source.dtype.kind not in "biuf":
        source = source.astype(np.float32)
    return array(source, target.dtype)


def _check_ties_agree(who: str, sources: Mapping[str, Any]) -> None:
    (first_key, first), *others = sources.items()
    for key, other in others:
        if other is not first and not np.array_equal(first, other, equal_nan=True):
            raise StateDictError(
                f"{who} cannot load this state dict, and is unchanged: {first_key} and {key} "
                "are one tied Var, but their values differ."
            )
