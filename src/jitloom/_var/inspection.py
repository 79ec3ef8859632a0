"""What a Var or a dtype is like."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from jitloom._engine.errors import DTypeError
from jitloom._engine.purity import impure
from jitloom._var import tensor
from jitloom._var.dtypes import DTypeLike, engine_dtype
from jitloom._var.recording import axis_in

if TYPE_CHECKING:
    from jitloom._var.tensor import Var


def is_var(v: object) -> bool:
    """Whether `v` is a Var."""
    return isinstance(v, tensor.Var)


def size(v: Var, dim: int | None = None) -> Any:
    """The shape, or the extent of one axis."""
    return v.shape if dim is None else v.shape[axis_in("size", v, dim)]


def attrs(var: Var) -> dict[str, Any]:
    """The shape, the dtype, and whether fusion and gradients stop here."""
    return {
        "is_stop_fuse": var.is_stop_fuse(),
        "is_stop_grad": var.is_stop_grad(),
        "shape": var.shape,
        "dtype": var.dtype,
    }


def summary(x: Any) -> str:
    """The dtype and shape of a Var, or of each one in nested containers. Computes nothing."""
    if isinstance(x, tensor.Var | np.ndarray):
        return f"{x.dtype}{list(x.shape)}"
    if isinstance(x, dict):
        return "{" + ", ".join(f"{key}: {summary(value)}" for key, value in x.items()) + "}"
    return f"[{', '.join(map(summary, x))}]" if isinstance(x, list | tuple) else repr(x)


@impure
def peek(x: Any) -> None:
    """Print the dtype and shape of a Var, or of each one in nested containers."""
    print(summary(x))


def location(x: Var) -> str:
    """Where the elements are: "cpu", "device" for the GPU, or "none" before they are computed."""
    if x._stored.call is not None:
        return "none"
    return "device" if x._stored.device.name == "cuda" else "cpu"


@dataclass
class Finfo:
    """The limits of a float dtype. `tiny` is its least positive normal number."""

    min: float
    max: float
    eps: float
    tiny: float
    bits: int


def finfo(dtype: DTypeLike) -> Finfo:
    """`min`, `max`, `eps`, `tiny` and `bits` of a float dtype."""
    import ml_dtypes  # noqa: PLC0415 - slow to import

    target = engine_dtype(dtype)
    if not target.is_float:
        raise DTypeError(f"finfo describes floats, but got {target}.", hint="Use iinfo.")
    info = ml_dtypes.finfo(target.numpy)  # type: ignore[no-untyped-call]
    limits = {name: float(getattr(info, name)) for name in ("min", "max", "eps", "tiny")}
    return Finfo(**limits, bits=8 * target.itemsize)


def iinfo(dtype: DTypeLike) -> Any:
    """`min`, `max` and `bits` of an integer dtype."""
    target = engine_dtype(dtype)
    if not target.is_integer:
        raise DTypeError(f"iinfo describes integers, but got {target}.", hint="Use finfo.")
    return np.iinfo(target.numpy)
