"""Grids of devices, which libraries name in their annotations."""

from jitloom.torch._compat.absent import absent, name_only

__all__ = ["DeviceMesh"]

DeviceMesh = name_only("distributed.device_mesh.DeviceMesh")

__getattr__ = absent(__name__)
