"""The base class of modules that were written for TorchScript."""

from jitloom.torch.nn.modules.module import Module


class ScriptModule(Module):
    __module__ = "jitloom.torch.jit"
