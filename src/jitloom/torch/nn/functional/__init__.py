"""The layers and losses as functions."""

# ruff: noqa: F403
from jitloom.torch._compat.absent import absent as _absent
from jitloom.torch._compat.packages import export_all as _export_all
from jitloom.torch._ops.dispatch import overridable as _overridable
from jitloom.torch.nn.functional._activations import *
from jitloom.torch.nn.functional._attention import *
from jitloom.torch.nn.functional._convolution import *
from jitloom.torch.nn.functional._embedding import *
from jitloom.torch.nn.functional._losses import *
from jitloom.torch.nn.functional._normalization import *
from jitloom.torch.nn.functional._pooling import *
from jitloom.torch.nn.functional._resampling import *

_NATIVE = (
    "adaptive_avg_pool1d avg_pool bilinear channel_shuffle conv cosine_similarity gelu hardshrink "
    "linear logsigmoid one_hot pairwise_distance pdist pixel_ prelu scaled_dot_product_attention "
    "softplus softshrink"
)
"""How the names begin whose arguments PyTorch passes to `__torch_function__` as they came."""

for _name in _export_all(globals()):
    _is_native = _name.startswith(tuple(_NATIVE.split())) or _name.endswith("_")
    globals()[_name] = _overridable(globals()[_name], __name__, optional_by_keyword=not _is_native)

__getattr__ = _absent(__name__)
