"""The layers and losses as functions."""

# ruff: noqa: F403, F405
from jitloom.torch._compat.absent import absent as _absent
from jitloom.torch._ops.dispatch import overridable as _overridable
from jitloom.torch.nn.functional._activations import *
from jitloom.torch.nn.functional._attention import *
from jitloom.torch.nn.functional._convolution import *
from jitloom.torch.nn.functional._dropout import *
from jitloom.torch.nn.functional._embedding import *
from jitloom.torch.nn.functional._losses import *
from jitloom.torch.nn.functional._normalization import *
from jitloom.torch.nn.functional._pooling import *
from jitloom.torch.nn.functional._resampling import *

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "affine_grid",
    "alpha_dropout",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
    "bilinear",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "celu",
    "celu_",
    "channel_shuffle",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "cosine_embedding_loss",
    "cosine_similarity",
    "cross_entropy",
    "ctc_loss",
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "elu",
    "elu_",
    "embedding",
    "embedding_bag",
    "feature_alpha_dropout",
    "fold",
    "gaussian_nll_loss",
    "gelu",
    "glu",
    "grid_sample",
    "group_norm",
    "gumbel_softmax",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "hardtanh_",
    "hinge_embedding_loss",
    "huber_loss",
    "instance_norm",
    "interpolate",
    "kl_div",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "leaky_relu_",
    "linear",
    "local_response_norm",
    "log_softmax",
    "logsigmoid",
    "lp_pool1d",
    "lp_pool2d",
    "lp_pool3d",
    "margin_ranking_loss",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "max_unpool1d",
    "max_unpool2d",
    "max_unpool3d",
    "mish",
    "mse_loss",
    "multi_head_attention_forward",
    "multi_margin_loss",
    "multilabel_soft_margin_loss",
    "nll_loss",
    "normalize",
    "one_hot",
    "pad",
    "pairwise_distance",
    "pdist",
    "pixel_shuffle",
    "pixel_unshuffle",
    "poisson_nll_loss",
    "prelu",
    "relu",
    "relu6",
    "relu_",
    "rms_norm",
    "rrelu",
    "rrelu_",
    "scaled_dot_product_attention",
    "selu",
    "selu_",
    "sigmoid",
    "silu",
    "smooth_l1_loss",
    "soft_margin_loss",
    "softmax",
    "softmin",
    "softplus",
    "softshrink",
    "softsign",
    "tanh",
    "tanhshrink",
    "threshold",
    "threshold_",
    "triplet_margin_loss",
    "triplet_margin_with_distance_loss",
    "unfold",
    "upsample",
    "upsample_bilinear",
    "upsample_nearest",
]

_NATIVE = (
    "adaptive_avg_pool1d avg_pool bilinear channel_shuffle conv cosine_similarity gelu hardshrink "
    "linear logsigmoid one_hot pairwise_distance pdist pixel_ prelu scaled_dot_product_attention "
    "softplus softshrink"
)
"""How the names begin whose arguments PyTorch passes to `__torch_function__` as they came."""

for _name in __all__:
    _is_native = _name.startswith(tuple(_NATIVE.split())) or _name.endswith("_")
    globals()[_name] = _overridable(globals()[_name], __name__, optional_by_keyword=not _is_native)

__getattr__ = _absent(__name__)
