"""`torch.ops.torchvision`: the ops of torchvision's binary, under its signatures."""

from __future__ import annotations

from typing import Any

from jitloom import torch
from jitloom._engine.errors import DTypeError, ShapeError
from jitloom._engine.ops import detection
from jitloom._engine.ops.convolution import Sliding
from jitloom.torch._tensor.recording import ints, record, record_all
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.library import _define_builtin

_ABSENT = (
    "qnms qroi_align _deform_conv2d_backward _ps_roi_align_backward _ps_roi_pool_backward "
    "_roi_align_backward _roi_pool_backward"
)
"""torchvision registers rules for these as it is imported. The composites need no backward ops."""


def _check_dtypes(who: str, *tensors: Tensor) -> None:
    dtypes = [x.dtype for x in tensors]
    if len(set(dtypes)) > 1 or not dtypes[0].is_floating_point:
        raise DTypeError(f"{who} takes tensors of one floating dtype, but got {dtypes}.")


def nms(dets: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    if scores.ndim != 1 or dets.shape != (len(scores), 4):
        raise ShapeError(
            f"nms expects boxes [n, 4] and scores [n], but got {list(dets.shape)} and "
            f"{list(scores.shape)}."
        )
    if len(scores):
        _check_dtypes("nms", dets, scores)
    wide = torch.promote_types(dets.dtype, torch.float32)
    table = torch.cat([dets, scores[:, None]], 1).detach().to(wide).numpy()  # one flush
    kept = detection.nms(table[:, :4], table[:, 4], iou_threshold)
    return torch.tensor(kept, device=dets.device)


def box_iou_rotated(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    _check_dtypes("box_iou", boxes1, boxes2)
    return record(detection.rotated_iou, boxes1.detach(), boxes2.detach())


def _bounds(op: Any, rois: Tensor, scale: float, **attributes: Any) -> tuple[int, ...]:
    """Computed at once, since they are the extents of loops."""
    if not len(rois):
        return 1, 1
    return tuple(torch.stack(record_all(op, rois.detach(), scale, **attributes)).tolist())


def _roi_align(
    input: Tensor,
    rois: Tensor,
    scale: float,
    size: tuple[int, int],
    ratio: int,
    *,
    aligned: bool,
    position_sensitive: bool,
) -> Tensor:
    _check_dtypes("roi_align", input, rois)
    bins = {"shape": ints("roi_align", size), "aligned": aligned}
    samples = ints("roi_align", (ratio, ratio))
    if ratio <= 0:
        samples = _bounds(detection.roi_align_samples, rois, scale, **bins)
    return record(
        detection.roi_align,
        input,
        rois.detach(),
        scale,
        samples=samples,
        adaptive=ratio <= 0,
        position_sensitive=position_sensitive,
        **bins,
    )


def roi_align(
    input: Tensor,
    rois: Tensor,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    settings = float(spatial_scale), (pooled_height, pooled_width), sampling_ratio
    return _roi_align(input, rois, *settings, aligned=bool(aligned), position_sensitive=False)


def _with_channels(pooled: Tensor, input: Tensor) -> tuple[Tensor, Tensor]:
    """With the channel that each result was read from."""
    channels = torch.arange(input.shape[1], dtype=torch.int32, device=input.device)
    return pooled, channels.view(pooled.shape[1:]).expand(pooled.shape)


def ps_roi_align(
    input: Tensor,
    rois: Tensor,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    sampling_ratio: int,
) -> tuple[Tensor, Tensor]:
    settings = float(spatial_scale), (pooled_height, pooled_width), sampling_ratio
    pooled = _roi_align(input, rois, *settings, aligned=True, position_sensitive=True)
    return _with_channels(pooled, input)


def _pooling_bins(
    who: str, input: Tensor, rois: Tensor, scale: float, size: tuple[int, int], *, inclusive: bool
) -> dict[str, Any]:
    _check_dtypes(who, input, rois)
    if input.ndim != 4:
        raise ShapeError(f"{who} expects an input of 4 axes, but got {list(input.shape)}.")
    shape = ints(who, size)
    image = {"extents": tuple(input.shape[2:]), "inclusive": inclusive}
    window = _bounds(detection.roi_pool_window, rois, scale, shape=shape, **image)
    return {"shape": shape, "window": window}


def roi_pool(
    input: Tensor, rois: Tensor, spatial_scale: float, pooled_height: int, pooled_width: int
) -> tuple[Tensor, ...]:
    scale, size = float(spatial_scale), (pooled_height, pooled_width)
    bins = _pooling_bins("roi_pool", input, rois, scale, size, inclusive=True)
    return record_all(detection.roi_pool, input, rois.detach(), scale, **bins)


def ps_roi_pool(
    input: Tensor, rois: Tensor, spatial_scale: float, pooled_height: int, pooled_width: int
) -> tuple[Tensor, Tensor]:
    scale, size = float(spatial_scale), (pooled_height, pooled_width)
    bins = _pooling_bins("ps_roi_pool", input, rois, scale, size, inclusive=False)
    return _with_channels(record(detection.ps_roi_pool, input, rois.detach(), scale, **bins), input)


def deform_conv2d(
    input: Tensor,
    weight: Tensor,
    offset: Tensor,
    mask: Tensor,
    bias: Tensor,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    groups: int,
    offset_groups: int,
    use_mask: bool,
) -> Tensor:
    """The shapes imply both numbers of groups, and torchvision derives them in the same way."""
    _check_dtypes("deform_conv2d", input, weight, offset)
    sliding = Sliding((stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w))
    operands = input, weight, offset, mask if use_mask else None, bias
    return record(detection.deformable_convolution, *operands, sliding=sliding)


def _cuda_version() -> int:
    """-1 says that no binary was built against a release of CUDA."""
    return -1


_POOLS = roi_align, ps_roi_align, roi_pool, ps_roi_pool
for _kernel in nms, box_iou_rotated, *_POOLS, deform_conv2d, _cuda_version:
    _define_builtin(f"torchvision::{_kernel.__name__}", _kernel)
for _name in _ABSENT.split():
    _define_builtin(f"torchvision::{_name}", None)
