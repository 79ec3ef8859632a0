"""What autocast does to each function: PyTorch's lists for the CPU and for CUDA.

A listed function has its operands cast, and runs with autocast off. Any other is affected only
through the listed ones that it calls, and through the contractions that it records.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Any, TypeAlias

from jitloom._engine.tensor.mode import CONTEXT
from jitloom.torch import _device
from jitloom.torch._dtypes import NAMED
from jitloom.torch._tensor import Tensor

Regions: TypeAlias = tuple[tuple[str, bool, Any], ...]

_FLOAT32 = NAMED["float32"]
_ELIGIBLE = NAMED["float16"], NAMED["bfloat16"], _FLOAT32
DEFAULT_DTYPES = {"cpu": NAMED["bfloat16"], "cuda": NAMED["float16"]}

_CONTRACTIONS = (
    "matmul mm bmm linear einsum conv1d conv2d conv3d conv_transpose1d conv_transpose2d "
    "conv_transpose3d scaled_dot_product_attention"
)
_NARROW = "addmm addbmm baddbmm prelu vecdot matrix_power"
_LOSSES = (
    "binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss cross_entropy "
    "ctc_loss hinge_embedding_loss huber_loss kl_div l1_loss margin_ranking_loss mse_loss "
    "multi_margin_loss nll_loss poisson_nll_loss smooth_l1_loss soft_margin_loss "
    "triplet_margin_loss cdist prod"
)
_LISTS = {
    "cpu": {
        "fused": f"{_CONTRACTIONS} inner tensordot",
        "narrow": _NARROW,
        "float32": (
            f"{_LOSSES} adaptive_avg_pool3d adaptive_max_pool3d avg_pool3d max_pool3d max_unpool1d "
            "max_unpool2d max_unpool3d grid_sample pad polar quantile nanquantile stft trace "
            "view_as_complex cholesky cholesky_ex cholesky_inverse cholesky_solve cond eig eigh "
            "eigvals eigvalsh inv lstsq matrix_rank pinverse qr solve svd svdvals fft fft2 fftn "
            "hfft ifft ifft2 ifftn ihfft irfft irfft2 irfftn rfft rfft2 rfftn lp_pool3d "
            "local_response_norm"
        ),
        "widest": "index_copy",
        "unchanged": "mv dot vdot addmv",
    },
    "cuda": {
        "fused": f"{_CONTRACTIONS} mv",
        "narrow": f"{_NARROW} addmv addr multi_dot",
        "float32": (
            f"{_LOSSES} acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh "
            "tan pow softplus layer_norm rms_norm group_norm cosine_similarity dist pdist renorm "
            "logsumexp interpolate softmax log_softmax cumprod cumsum sum norm vector_norm "
            "matrix_norm square trapezoid gaussian_nll_loss multilabel_soft_margin_loss softmin "
            "gumbel_softmax normalize local_response_norm lp_pool1d lp_pool2d lp_pool3d upsample "
            "upsample_bilinear upsample_nearest"
        ),
        "widest": "bilinear cross dot vdot grid_sample index_put tensordot inner scatter_add",
        "unchanged": "trace vander cond",
    },
}
"""With the functions that PyTorch composes of listed ones. Those that are "fused" narrow too, but
inside the op that they record, which spares recording the casts."""
_POLICIES = {
    kind: {name: policy for policy, names in lists.items() for name in names.split()}
    for kind, lists in _LISTS.items()
}
LISTED = frozenset().union(*_POLICIES.values())


def _pads_in_float32(input: Any, pad: Any, mode: str = "constant", value: Any = None) -> bool:
    return mode == "replicate" or (mode == "reflect" and len(pad) < 6)


def _resamples(
    input: Any, size: Any = None, scale_factor: Any = None, mode: str = "", *args: Any, **more: Any
) -> bool:
    return mode != "area"


def _multiplies_matrices(equation: Any, *operands: Any) -> bool:
    """Whether `einsum` sums over an axis that two operands have."""
    if not isinstance(equation, str):
        return True
    given, _, result = equation.partition("->")
    shared = [label for label in given if sum([label in each for each in given.split(",")]) > 1]
    return any(label.isalpha() and label not in result for label in shared)


def _leaves_axes(a: Any, b: Any, dims: Any = 2) -> bool:
    dims = dims.tolist() if isinstance(dims, Tensor) else dims
    summed = dims if isinstance(dims, int) else len(dims[0]) if isinstance(dims[0], Sized) else 1
    return bool(a.ndim + b.ndim > 2 * summed)


_CONDITIONS: dict[tuple[str, str], Callable[..., bool]] = {
    ("cpu", "pad"): _pads_in_float32,
    ("cpu", "einsum"): _multiplies_matrices,
    ("cpu", "tensordot"): _leaves_axes,
    ("cpu", "inner"): lambda input, other: _leaves_axes(input, other, 1),
    ("cpu", "local_response_norm"): lambda input, *args, **more: input.ndim > 3,
    ("cuda", "interpolate"): _resamples,
    **{(kind, "matrix_power"): lambda A, n: n > 1 for kind in _LISTS},  # noqa: N803
}
"""With other arguments these functions are left unchanged."""


def setting(device_type: str) -> tuple[bool, Any]:
    """Whether it is on in this thread for a kind of device, and the dtype."""
    for kind, enabled, dtype in reversed(CONTEXT.autocast_regions):
        if kind == device_type:
            return enabled, dtype
    return False, DEFAULT_DTYPES[device_type]


def _substitute(enabled: bool, dtype: Any) -> Any:
    from jitloom._engine.tensor.autocast import contractions_in  # noqa: PLC0415 - rarely needed

    return contractions_in(dtype._engine) if enabled else None


def set_regions(regions: Regions) -> None:
    CONTEXT.autocast_regions = regions
    CONTEXT.autocast = _substitute(*setting(_device.current().type))


def _called(
    substitute: Any, function: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]
) -> Any:
    outer = CONTEXT.autocast, CONTEXT.autocast_regions
    try:
        CONTEXT.autocast, CONTEXT.autocast_regions = substitute, ()
        return function(*args, **keywords)
    finally:
        CONTEXT.autocast, CONTEXT.autocast_regions = outer


def without_casts(
    function: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]
) -> Any:
    """For a call whose result has its dtype given, as in place or with `out=`."""
    if not CONTEXT.autocast_regions:
        return function(*args, **keywords)
    return _called(None, function, args, keywords)


def tensors_among(values: Sequence[Any]) -> list[Tensor]:
    found = []
    for each in values:
        if isinstance(each, Tensor):
            found.append(each)
        elif type(each) is list or type(each) is tuple:
            found += tensors_among(each)
    return found


def _cast(value: Any, dtype: Any) -> Any:
    if type(value) is list or type(value) is tuple:
        return type(value)([_cast(each, dtype) for each in value])
    is_eligible = isinstance(value, Tensor) and value.dtype in _ELIGIBLE
    return value.to(dtype) if is_eligible and value.dtype is not dtype else value


def with_casts(
    name: str, function: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]
) -> Any:
    """Call the listed function `name` inside a region."""
    tensors = tensors_among((*args, *keywords.values()))
    kinds = [x.device.type for x in tensors]
    kind = "cuda" if "cuda" in kinds else "cpu"
    enabled, narrow = setting(kind)
    policy = _POLICIES[kind].get(name) if enabled and "meta" not in kinds else "unchanged"
    if policy is None:
        return function(*args, **keywords)
    if (kind, name) in _CONDITIONS and not _CONDITIONS[kind, name](*args, **keywords):
        policy = "unchanged"
    if policy == "fused":
        return _called(_substitute(True, narrow), function, args, keywords)
    if policy != "unchanged":
        is_wide = policy == "float32" or (
            policy == "widest" and _FLOAT32 in [x.dtype for x in tensors]
        )
        dtype = _FLOAT32 if is_wide else narrow
        args = [_cast(each, dtype) for each in args]
        keywords = {key: _cast(each, dtype) for key, each in keywords.items()}
    return _called(None, function, args, keywords)
