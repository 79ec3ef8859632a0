"""Data loading, activation checkpoints and hook handles."""

from jitloom.torch._absent import absent as _absent

__all__ = ["checkpoint", "data", "hooks", "model_zoo"]

__getattr__ = _absent(__name__)
