"""The default generator's state."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from jitloom._pickle_paths import set_public_module as _set_public_module
from jitloom.torch._compat.absent import absent
from jitloom.torch._ops.random import default_generator as default_generator
from jitloom.torch._ops.random import get_rng_state, initial_seed, manual_seed, seed, set_rng_state

__all__ = ["fork_rng", "get_rng_state", "initial_seed", "manual_seed", "seed", "set_rng_state"]


@contextlib.contextmanager
def fork_rng(
    devices: Any = None, enabled: bool = True, device_type: str = "cuda"
) -> Iterator[None]:
    """Put the state back afterwards. All devices share it."""
    state = get_rng_state()
    try:
        yield
    finally:
        if enabled:
            set_rng_state(state)


_set_public_module(globals())
__getattr__ = absent(__name__)
