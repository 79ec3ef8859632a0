"""PyTorch's profiler on jitloom's: its rows are labelled blocks and fused kernels."""

from jitloom.torch._compat.absent import publish_module as _publish_module
from jitloom.torch.profiler.profiler import (
    ProfilerAction,
    ProfilerActivity,
    kineto_available,
    profile,
    record_function,
    schedule,
    supported_activities,
    tensorboard_trace_handler,
)

_publish_module(
    globals(),
    *("ProfilerAction", "ProfilerActivity", "kineto_available", "profile", "record_function"),
    *("schedule", "supported_activities", "tensorboard_trace_handler"),
)
