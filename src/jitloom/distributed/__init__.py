"""Data-parallel training for both front ends, which give it its public names."""

from jitloom._engine.backends.job.errors import DistributedError

__all__ = ["DistributedError"]
