"""Data-parallel training for both front ends, which give it its public names."""

from jitloom._engine.errors import DistributedError

__all__ = ["DistributedError"]
