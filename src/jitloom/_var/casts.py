"""The methods that cast a Var to the dtype that they are named after."""

from __future__ import annotations

from typing import TYPE_CHECKING

from jitloom._var.arithmetic import cast

if TYPE_CHECKING:
    from jitloom._var.tensor import Var


def bool(x: Var) -> Var:
    """Cast to bool."""
    return cast(x, "bool")


def int8(x: Var) -> Var:
    """Cast to int8."""
    return cast(x, "int8")


def int16(x: Var) -> Var:
    """Cast to int16."""
    return cast(x, "int16")


def int32(x: Var) -> Var:
    """Cast to int32."""
    return cast(x, "int32")


def int64(x: Var) -> Var:
    """Cast to int64."""
    return cast(x, "int64")


def uint8(x: Var) -> Var:
    """Cast to uint8."""
    return cast(x, "uint8")


def uint16(x: Var) -> Var:
    """Cast to uint16."""
    return cast(x, "uint16")


def uint32(x: Var) -> Var:
    """Cast to uint32."""
    return cast(x, "uint32")


def uint64(x: Var) -> Var:
    """Cast to uint64."""
    return cast(x, "uint64")


def float16(x: Var) -> Var:
    """Cast to float16."""
    return cast(x, "float16")


def bfloat16(x: Var) -> Var:
    """Cast to bfloat16."""
    return cast(x, "bfloat16")


def float32(x: Var) -> Var:
    """Cast to float32."""
    return cast(x, "float32")


def float64(x: Var) -> Var:
    """Cast to float64."""
    return cast(x, "float64")
