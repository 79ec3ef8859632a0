"""The nodes of the tape, and where they keep what they save."""

from jitloom.torch._compat.absent import absent, placeholder_class
from jitloom.torch.autograd._nodes import Node

__all__ = ["Node", "save_on_cpu", "saved_tensors_hooks"]

save_on_cpu = placeholder_class("autograd.graph.save_on_cpu")
saved_tensors_hooks = placeholder_class("autograd.graph.saved_tensors_hooks")

__getattr__ = absent(__name__)
