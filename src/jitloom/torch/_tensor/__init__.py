"""The `Tensor` class, with its views, strides, storage and copies."""

from jitloom.torch._tensor.tensor import Tensor as Tensor
