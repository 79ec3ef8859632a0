"""What registering a hook returns."""

from jitloom.torch._hook_tables import RemovableHandle

__all__ = ["RemovableHandle"]
