"""Sharded tensors, which libraries test for."""

from jitloom.torch._compat.absent import absent, name_only

__all__ = ["DTensor", "Partial", "Replicate", "Shard"]

DTensor, Partial, Replicate, Shard = (name_only(f"distributed.tensor.{name}") for name in __all__)

__getattr__ = absent(__name__)
