"""Mixed precision: autocast's regions and policies, and 16-bit ops that compute in float32.

A function declares its `Policy`, which follows PyTorch's lists for the CPU and for CUDA. It then
has its operands cast, and runs with autocast off. A function without one is affected only through
the functions that it calls, and through the contractions that it records.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import reduce, wraps
from typing import Any, Literal, TypeAlias, TypeVar

from jitloom._engine.ir.dtypes import promote
from jitloom._engine.ops.traits import contractions_in
from jitloom._engine.tensor.context import CONTEXT
from jitloom.torch._tensor import devices
from jitloom.torch._tensor.dtypes import NAMED, REAL
from jitloom.torch._tensor.tensor import Tensor

F = TypeVar("F", bound=Callable[..., Any])
Function: TypeAlias = Callable[..., Any]
Keywords: TypeAlias = Mapping[str, Any]
Regions: TypeAlias = tuple[tuple[str, bool, Any], ...]
Cast: TypeAlias = Literal["lower", "fused", "float32", "promote", "off"]
"""To the region's 16-bit dtype; the same inside the recorded op, which spares recording the casts;
to float32; to the widest operand's dtype; or no cast, in the function's own calls too."""
Choice: TypeAlias = Cast | Callable[..., Cast] | None

_FLOAT32 = NAMED["float32"]
_ELIGIBLE = NAMED["float16"], NAMED["bfloat16"], _FLOAT32
DEFAULT_DTYPES = {
    **dict.fromkeys(("cpu", "hpu", "xla"), NAMED["bfloat16"]),
    **dict.fromkeys(("cuda", "mps", "mtia", "xpu"), NAMED["float16"]),
}
"""A region for a kind of device that holds no tensor changes nothing, as in PyTorch."""


class Policy:
    """For each device a cast, or a function of the call's arguments that chooses one.

    Pass it as `autocast=` to the registry's decorators, or use it as a decorator itself.
    """

    def __init__(self, cpu: Choice = None, cuda: Choice = None) -> None:
        self.cpu, self.cuda = cpu, cuda

    def __call__(self, function: F) -> F:
        vars(function)["autocast"] = self
        return function


FUSED, LOWER = Policy("fused", "fused"), Policy("lower", "lower")
FP32, CPU_FP32, CUDA_FP32 = Policy("float32", "float32"), Policy("float32"), Policy(cuda="float32")
CUDA_PROMOTE = Policy(cuda="promote")


def policy_of(function: Function) -> Policy | None:
    return getattr(function, "autocast", None)


def setting(device_type: str) -> tuple[bool, Any]:
    """Whether autocast is on in this thread for a type of device, and its dtype."""
    for kind, enabled, dtype in reversed(CONTEXT.autocast_regions):
        if kind == device_type:
            return enabled, dtype
    if device_type not in DEFAULT_DTYPES:
        raise RuntimeError(f"There is no autocast for the device type {device_type!r}.")
    return False, DEFAULT_DTYPES[device_type]


def _engine_hook(enabled: bool, dtype: Any) -> Any:
    return contractions_in(dtype._engine) if enabled else None


def set_regions(regions: Regions) -> None:
    CONTEXT.autocast_regions = regions
    CONTEXT.autocast = _engine_hook(*setting(devices.current().type))


def _call_outside_regions(
    hook: Any, function: Function, args: Sequence[Any], keywords: Keywords
) -> Any:
    outer = CONTEXT.autocast, CONTEXT.autocast_regions
    try:
        CONTEXT.autocast, CONTEXT.autocast_regions = hook, ()
        return function(*args, **keywords)
    finally:
        CONTEXT.autocast, CONTEXT.autocast_regions = outer


def without_casts(function: Function, args: Sequence[Any], keywords: Keywords) -> Any:
    """For a call whose result has its dtype given, as in place or with `out=`."""
    if not CONTEXT.autocast_regions:
        return function(*args, **keywords)
    return _call_outside_regions(None, function, args, keywords)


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


def with_casts(policy: Policy, function: Function, args: Sequence[Any], keywords: Keywords) -> Any:
    """Call `function` inside a region."""
    tensors = tensors_among((*args, *keywords.values()))
    kinds = [x.device.type for x in tensors]
    kind = "cuda" if "cuda" in kinds else "cpu"
    enabled, lower = setting(kind)
    cast = getattr(policy, kind) if enabled and "meta" not in kinds else "off"
    if cast is None:
        return function(*args, **keywords)
    if callable(cast):
        cast = cast(*args, **keywords)
    if cast == "fused":
        return _call_outside_regions(_engine_hook(True, lower), function, args, keywords)
    if cast != "off":
        is_promoted = cast == "promote" and _FLOAT32 in [x.dtype for x in tensors]
        dtype = _FLOAT32 if cast == "float32" or is_promoted else lower
        args = [_cast(each, dtype) for each in args]
        keywords = {key: _cast(each, dtype) for key, each in keywords.items()}
    return _call_outside_regions(None, function, args, keywords)


def _is_16_bit(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype.is_floating_point and x.itemsize == 2


def rounded_once(function: F) -> F:
    """Widens the 16-bit tensors among the arguments. Under autocast, its policy decides instead."""

    @wraps(function)
    def widening(*args: Any, **keywords: Any) -> Any:
        given = [x for x in (*args, *keywords.values()) if isinstance(x, Tensor)]
        if not any(map(_is_16_bit, given)) or CONTEXT.autocast is not None:
            return function(*args, **keywords)
        result = function(*map(_widened, args), **{k: _widened(x) for k, x in keywords.items()})
        dtype = reduce(promote, [x._stored.type.dtype for x in given])
        return result if dtype is dtype.working else result.to(REAL[dtype])

    return widening  # type: ignore[return-value]


def _widened(x: Any) -> Any:
    return x.float() if _is_16_bit(x) else x
