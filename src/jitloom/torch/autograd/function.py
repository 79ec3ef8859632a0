"""Ops whose gradient the user writes."""

from jitloom.torch.autograd._function import Function, FunctionCtx, once_differentiable

__all__ = ["Function", "FunctionCtx", "once_differentiable"]
