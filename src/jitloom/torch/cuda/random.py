"""The GPU's generator, which is the default one."""

from jitloom.torch._compat.absent import absent
from jitloom.torch.cuda import (
    get_rng_state,
    get_rng_state_all,
    manual_seed,
    manual_seed_all,
    set_rng_state,
    set_rng_state_all,
)

__all__ = [
    "get_rng_state",
    "get_rng_state_all",
    "manual_seed",
    "manual_seed_all",
    "set_rng_state",
    "set_rng_state_all",
]

__getattr__ = absent(__name__)
