"""Top-level names: data."""

from jitloom._alias import alias

__all__ = ["alias"]
