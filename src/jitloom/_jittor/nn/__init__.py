"""Layers, activations and losses."""

from jitloom._jittor import init
from jitloom._jittor.arguments import ntuple as _ntuple
from jitloom._jittor.array_ops import baddbmm, bmm, bmm_transpose, kron, tensordot
from jitloom._jittor.complex_number import ComplexNumber, polar, view_as_complex, view_as_real
from jitloom._jittor.complex_number import fft2_of_parts as _fft2
from jitloom._jittor.functions import flatten, matmul, sigmoid, sign, tanh
from jitloom._jittor.nn.activations import (
    ELU,
    GELU,
    Dropout,
    Dropout2d,
    DropPath,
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
    dropout,
    dropout2d,
    droppath,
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
from jitloom._jittor.nn.attention import (
    MultiheadAttention,
    multi_head_attention_forward,
    scaled_dot_product_attention,
)
from jitloom._jittor.nn.containers import Identity, Parameter, ParameterList, Sequential, identity
from jitloom._jittor.nn.convolution import (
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
from jitloom._jittor.nn.dense import (
    Bilinear,
    Embedding,
    Flatten,
    Linear,
    bilinear,
    embedding,
    linear,
    matmul_transpose,
    one_hot,
)
from jitloom._jittor.nn.losses import (
    BCELoss,
    BCEWithLogitsLoss,
    CrossEntropyLoss,
    CTCLoss,
    KLDivLoss,
    L1Loss,
    MSELoss,
    bce_loss,
    binary_cross_entropy_with_logits,
    cross_entropy_loss,
    ctc_loss,
    l1_loss,
    mse_loss,
    nll_loss,
    smooth_l1_loss,
)
from jitloom._jittor.nn.module import Module, skip_init
from jitloom._jittor.nn.normalization import (
    BatchNorm,
    GroupNorm,
    InstanceNorm,
    LayerNorm,
    batch_norm,
    group_norm,
    instance_norm,
    layer_norm,
)
from jitloom._jittor.nn.pooling import (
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
from jitloom._jittor.nn.recurrent import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNBase, RNNCell
from jitloom._jittor.nn.spatial import (
    ConstantPad2d,
    PixelShuffle,
    ReflectionPad2d,
    ReplicationPad2d,
    Resize,
    Upsample,
    UpsamplingBilinear2d,
    UpsamplingNearest2d,
    ZeroPad2d,
    affine_grid,
    fold,
    grid_sample,
    interpolate,
    pad,
    resize,
    unfold,
)
from jitloom._jittor.optim import (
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
