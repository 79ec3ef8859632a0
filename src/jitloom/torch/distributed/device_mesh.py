"""Grids of devices, which libraries name in their annotations."""

from jitloom.torch._compat.absent import placeholder_class, publish_module

DeviceMesh = placeholder_class("distributed.device_mesh.DeviceMesh")

publish_module(globals())
