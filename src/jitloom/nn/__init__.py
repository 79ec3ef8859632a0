"""Layers, activations and losses."""

from jitloom import init
from jitloom._var.arithmetic import matmul, sigmoid, sign, tanh
from jitloom._var.complex_number import ComplexNumber, polar, view_as_complex, view_as_real
from jitloom._var.matrices import baddbmm, bmm, bmm_transpose, kron, tensordot
from jitloom._var.recording import ntuple as _ntuple
from jitloom._var.shaping import flatten
from jitloom.nn._activations import (
    ELU,
    GELU,
    LeakyReLU,
    LogSoftmax,
    Mish,
    PReLU,
    ReLU,
    ReLU6,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    Tanh,
    elu,
    gelu,
    hardtanh,
    leaky_relu,
    log_sigmoid,
    log_softmax,
    logsumexp,
    mish,
    relu,
    relu6,
    silu,
    softmax,
    softplus,
)
from jitloom.nn._attention import (
    MultiheadAttention,
    multi_head_attention_forward,
    scaled_dot_product_attention,
)
from jitloom.nn._containers import Identity, Parameter, ParameterList, Sequential, identity
from jitloom.nn._convolution import (
    Conv,
    Conv1d,
    Conv3d,
    ConvTranspose,
    ConvTranspose1d,
    ConvTranspose3d,
    DepthwiseConv,
    conv,
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
    get_init_var_rand,
)
from jitloom.nn._ctc import CTCLoss, ctc_loss
from jitloom.nn._dropout import Dropout, Dropout2d, DropPath, dropout, dropout2d, droppath
from jitloom.nn._embedding import Embedding, embedding, one_hot
from jitloom.nn._linear import Bilinear, Flatten, Linear, bilinear, linear, matmul_transpose
from jitloom.nn._losses import (
    BCELoss,
    BCEWithLogitsLoss,
    CrossEntropyLoss,
    KLDivLoss,
    L1Loss,
    MSELoss,
    bce_loss,
    binary_cross_entropy_with_logits,
    cross_entropy_loss,
    l1_loss,
    mse_loss,
    nll_loss,
    smooth_l1_loss,
)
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
from jitloom.nn._padding import ConstantPad2d, ReflectionPad2d, ReplicationPad2d, ZeroPad2d, pad
from jitloom.nn._patches import PixelShuffle, fold, unfold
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
from jitloom.nn._recurrent import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNBase, RNNCell
from jitloom.nn._resampling import (
    Resize,
    Upsample,
    UpsamplingBilinear2d,
    UpsamplingNearest2d,
    affine_grid,
    grid_sample,
    interpolate,
    resize,
)
from jitloom.nn._skip_init import skip_init
from jitloom.optim import (
    SGD,
    Adam,
    AdamW,
    Adan,
    LambdaLR,
    LRScheduler,
    Optimizer,
    RMSprop,
    opt_grad,
)

BatchNorm1d = BatchNorm2d = BatchNorm3d = BatchNorm
Conv2d = Conv
InstanceNorm1d = InstanceNorm2d = InstanceNorm3d = InstanceNorm
LayerNorm1d = LayerNorm2d = LayerNorm3d = LayerNorm
Leaky_relu = LeakyReLU
ModuleList = Sequential
ParameterDict = ParameterList
Relu = ReLU
pool2d = pool
ConvTranspose2d = ConvTranspose
conv_transpose = conv_transpose2d
upsample = resize
grid_sampler = grid_sample
_pair = _ntuple(2)  # which Jittor programs import

__all__ = [
    "ELU", "GELU", "GRU", "LSTM", "RNN", "SGD", "Adam", "AdamW", "Adan", "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d", "AdaptiveAvgPool3d", "AdaptiveMaxPool2d", "AdaptiveMaxPool3d", "AvgPool1d",
    "AvgPool2d", "AvgPool3d", "BCELoss", "BCEWithLogitsLoss", "BatchNorm", "BatchNorm1d",
    "BatchNorm2d", "BatchNorm3d", "Bilinear", "CTCLoss", "ComplexNumber", "ConstantPad2d", "Conv",
    "Conv1d", "Conv2d", "Conv3d", "ConvTranspose", "ConvTranspose1d", "ConvTranspose2d",
    "ConvTranspose3d", "CrossEntropyLoss", "DepthwiseConv", "DropPath", "Dropout", "Dropout2d",
    "Embedding", "Flatten", "GRUCell", "GroupNorm", "Identity", "InstanceNorm", "InstanceNorm1d",
    "InstanceNorm2d", "InstanceNorm3d", "KLDivLoss", "L1Loss", "LRScheduler", "LSTMCell",
    "LambdaLR", "LayerNorm", "LayerNorm1d", "LayerNorm2d", "LayerNorm3d", "LeakyReLU", "Leaky_relu",
    "Linear", "LogSoftmax", "MSELoss", "MaxPool1d", "MaxPool2d", "MaxPool3d", "MaxUnpool2d",
    "MaxUnpool3d", "Mish", "Module", "ModuleList", "MultiheadAttention", "Optimizer", "PReLU",
    "Parameter", "ParameterDict", "ParameterList", "PixelShuffle", "Pool", "Pool3d", "RMSprop",
    "RNNBase", "RNNCell", "ReLU", "ReLU6", "ReflectionPad2d", "Relu", "ReplicationPad2d", "Resize",
    "Sequential", "SiLU", "Sigmoid", "Softmax", "Softplus", "Tanh", "Upsample",
    "UpsamplingBilinear2d", "UpsamplingNearest2d", "ZeroPad2d", "affine_grid", "avg_pool2d",
    "baddbmm", "batch_norm", "bce_loss", "bilinear", "binary_cross_entropy_with_logits", "bmm",
    "bmm_transpose", "conv", "conv1d", "conv2d", "conv3d", "conv_transpose", "conv_transpose1d",
    "conv_transpose2d", "conv_transpose3d", "cross_entropy_loss", "ctc_loss", "dropout",
    "dropout2d", "droppath", "elu", "embedding", "flatten", "fold", "gelu", "get_init_var_rand",
    "grid_sample", "grid_sampler", "group_norm", "hardtanh", "identity", "init", "instance_norm",
    "interpolate", "kron", "l1_loss", "layer_norm", "leaky_relu", "linear", "log_sigmoid",
    "log_softmax", "logsumexp", "matmul", "matmul_transpose", "max_pool2d", "max_pool3d", "mish",
    "mse_loss", "multi_head_attention_forward", "nll_loss", "one_hot", "opt_grad", "pad", "polar",
    "pool", "pool2d", "pool3d", "relu", "relu6", "resize", "scaled_dot_product_attention",
    "sigmoid", "sign", "silu", "skip_init", "smooth_l1_loss", "softmax", "softplus", "tanh",
    "tensordot", "unfold", "upsample", "view_as_complex", "view_as_real",
]  # fmt: skip
