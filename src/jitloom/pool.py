"""Jittor's older path to the pooling layers of `nn`."""

from jitloom.nn import (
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
    pool2d,
    pool3d,
)

__all__ = [
    "AdaptiveAvgPool1d", "AdaptiveAvgPool2d", "AdaptiveAvgPool3d", "AdaptiveMaxPool2d",
    "AdaptiveMaxPool3d", "AvgPool1d", "AvgPool2d", "AvgPool3d", "MaxPool1d", "MaxPool2d",
    "MaxPool3d", "MaxUnpool2d", "MaxUnpool3d", "Pool", "Pool3d", "avg_pool2d", "max_pool2d",
    "max_pool3d", "pool", "pool2d", "pool3d",
]  # fmt: skip
