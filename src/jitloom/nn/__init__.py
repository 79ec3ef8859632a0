"""Layers, activations and losses."""

from jitloom import init
from jitloom._var.arithmetic import matmul, sigmoid, sign, tanh
from jitloom._var.shaping import flatten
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
from jitloom.nn._arguments import pair as _pair
from jitloom.nn._containers import Identity, Parameter, ParameterList, Sequential
from jitloom.nn._convolution import Conv, conv2d
from jitloom.nn._dropout import Dropout, Dropout2d, DropPath, dropout, dropout2d, droppath
from jitloom.nn._embedding import Embedding, embedding, one_hot
from jitloom.nn._linear import Flatten, Linear, linear
from jitloom.nn._losses import CrossEntropyLoss, MSELoss, cross_entropy_loss, mse_loss
from jitloom.nn._module import Module
from jitloom.nn._normalization import (
    BatchNorm,
    GroupNorm,
    InstanceNorm,
    LayerNorm,
    batch_norm,
    group_norm,
    instance_norm,
    layer_norm,
)
from jitloom.nn._pooling import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AdaptiveAvgPool3d,
    AdaptiveMaxPool2d,
    AdaptiveMaxPool3d,
    AvgPool1d,
    AvgPool2d,
    AvgPool3d,
    MaxPool1d,
    MaxPool2d,
    MaxPool3d,
    MaxUnpool2d,
    MaxUnpool3d,
    Pool,
    Pool3d,
    avg_pool2d,
    max_pool2d,
    max_pool3d,
    pool,
    pool3d,
)
from jitloom.optim import SGD, Adam, AdamW, Optimizer

BatchNorm1d = BatchNorm2d = BatchNorm3d = BatchNorm
Conv2d = Conv
InstanceNorm1d = InstanceNorm2d = InstanceNorm3d = InstanceNorm
LayerNorm1d = LayerNorm2d = LayerNorm3d = LayerNorm
Leaky_relu = LeakyReLU
ModuleList = Sequential
ParameterDict = ParameterList
Relu = ReLU
pool2d = pool
