"""Layers, activations and losses."""

from jitloom import init
from jitloom._var.arithmetic import matmul, sigmoid, tanh
from jitloom.nn._activations import (
    ELU,
    GELU,
    LeakyReLU,
    Mish,
    ReLU,
    ReLU6,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    Tanh,
    elu,
    gelu,
    leaky_relu,
    log_softmax,
    mish,
    relu,
    relu6,
    silu,
    softmax,
    softplus,
)
from jitloom.nn._containers import Sequential
from jitloom.nn._convolution import Conv, conv2d
from jitloom.nn._linear import Flatten, Linear, linear
from jitloom.nn._losses import CrossEntropyLoss, MSELoss, cross_entropy_loss, mse_loss
from jitloom.nn._module import Module
from jitloom.nn._normalization import BatchNorm
from jitloom.nn._pooling import AdaptiveAvgPool2d, Pool, pool
from jitloom.optim import SGD, Adam, AdamW, Optimizer

Conv2d = Conv
BatchNorm1d = BatchNorm2d = BatchNorm3d = BatchNorm
ModuleList = Sequential
Relu = ReLU
