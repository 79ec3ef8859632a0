"""Top-level names: files."""

from jitloom._var.files import load, safepickle, safeunpickle, save  # noqa: F401
from jitloom._var.random_state import get_rng_state, set_rng_state  # noqa: F401
from jitloom.checkpoint import CheckpointError  # noqa: F401
