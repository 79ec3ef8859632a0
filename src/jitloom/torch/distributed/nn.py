"""Collectives with gradients, which libraries import whether or not they run in a job."""

from jitloom.torch._compat.absent import absent

__all__: list[str] = []

__getattr__ = absent(__name__)
