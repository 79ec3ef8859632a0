"""Taking and restoring the state of the generators that `set_global_seed` seeds."""

from __future__ import annotations

import random
from collections.abc import Mapping
from operator import index
from typing import Any

import numpy as np

from jitloom._engine.tensor.generator import GENERATOR


def get_rng_state() -> dict[str, Any]:
    """The state of jitloom's, NumPy's and Python's global generators, as data that can be saved."""
    numpy_state: Any = np.random.get_state(legacy=False)  # noqa: NPY002 - transforms use this one
    numpy_state["state"] = {
        name: part.tolist() if isinstance(part, np.ndarray) else part
        for name, part in numpy_state["state"].items()
    }
    own = {"seed": GENERATOR.seed, "key": GENERATOR.key, "offset": GENERATOR.offset}
    return {"jitloom": own, "numpy": numpy_state, "python": random.getstate()}


def set_rng_state(state: Mapping[str, Any]) -> None:
    """Go on from where `get_rng_state` was called. If `state` is unusable, nothing changes."""
    before = get_rng_state()
    try:
        _restore(state)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        _restore(before)
        raise ValueError(
            f"set_rng_state expects what get_rng_state returned, but met {error!r}."
        ) from error


def _restore(state: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"a {type(state).__name__} is not a dict")
    seed, key, offset = (index(state["jitloom"][name]) for name in ("seed", "key", "offset"))
    if not (-(1 << 63) <= key < 1 << 63 and 0 <= offset < 1 << 63):
        raise ValueError("the key or the offset is out of range")
    version, words, gaussian = state["python"]
    random.setstate((version, tuple(words), gaussian))
    np.random.set_state(state["numpy"])  # noqa: NPY002
    GENERATOR.seed, GENERATOR.key, GENERATOR.offset = seed, key, offset
