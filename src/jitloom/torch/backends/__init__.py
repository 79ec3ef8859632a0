"""Settings of the libraries behind the devices."""

from jitloom._engine.backends.settings import SETTINGS as _SETTINGS
from jitloom.torch._compat.absent import absent as _absent

__all__ = ["cuda", "cudnn", "mps"]


def _setting(name: str) -> property:
    """A module's attribute that is a setting of the engine."""
    return property(
        lambda _: getattr(_SETTINGS, name), lambda _, value: setattr(_SETTINGS, name, bool(value))
    )


__getattr__ = _absent(__name__)
