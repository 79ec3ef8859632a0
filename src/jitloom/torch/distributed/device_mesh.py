"""Grids of devices, which libraries name in their annotations."""

from jitloom.torch._compat.absent import absent, placeholder_class

__all__ = ["DeviceMesh"]

DeviceMesh = placeholder_class("distributed.device_mesh.DeviceMesh")

__getattr__ = absent(__name__)
