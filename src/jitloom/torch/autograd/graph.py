"""The nodes of the tape, and where they keep what they save."""

from jitloom.torch._compat.absent import absent, name_only
from jitloom.torch.autograd._nodes import Node

__all__ = ["Node", "save_on_cpu", "saved_tensors_hooks"]

save_on_cpu = name_only("autograd.graph.save_on_cpu")
saved_tensors_hooks = name_only("autograd.graph.saved_tensors_hooks")

__getattr__ = absent(__name__)
