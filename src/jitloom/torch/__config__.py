"""How this build was configured, in the words that libraries look for."""

from jitloom._version import __version__

__all__ = ["show"]


def show() -> str:
    return f"jitloom {__version__} built with:\n  - Build settings: USE_MKL=OFF, USE_MKLDNN=OFF\n"
