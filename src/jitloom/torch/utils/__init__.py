"""Data loading, activation checkpoints and hook handles."""

from jitloom.torch._absent import absent as _absent

__getattr__ = _absent(__name__)
