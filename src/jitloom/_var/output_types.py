"""The arguments that `code` and `numpy_code` share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.dtypes import DType
from jitloom._engine.ir.node import Shape
from jitloom._engine.tensor.handle import TensorBase
from jitloom._var.dtypes import engine_dtype
from jitloom._var.recording import as_var, ints


def output_types(who: str, shapes: Any, dtypes: Any) -> tuple[list[tuple[Shape, DType]], bool]:
    """From one shape and dtype, or from a list of each; and whether they were lists."""
    is_list = isinstance(dtypes, list | tuple)
    shapes, dtypes = (list(shapes), list(dtypes)) if is_list else ([shapes], [dtypes])
    if len(shapes) != len(dtypes) or not shapes:
        raise ShapeError(
            f"{who} needs a shape and a dtype for each of one or more outputs, "
            f"but got {len(shapes)} and {len(dtypes)}."
        )
    pairs = zip(shapes, dtypes, strict=True)
    return [(ints(who, shape) or (1,), engine_dtype(dtype)) for shape, dtype in pairs], is_list


def var_list(who: str, name: str, given: Any) -> list[Any]:
    if not isinstance(given, Sequence):
        raise TypeError(f"{who} takes {name} as a list of Vars, not a {type(given).__name__}.")
    for each in given:
        if not isinstance(each, TensorBase) and (
            name == "outputs" or not isinstance(each, np.ndarray)
        ):
            raise TypeError(f"{who} takes Vars as {name}, but got a {type(each).__name__}.")
    return [as_var(each) for each in given]


def check_gradient_count(who: str, name: str, rules: Any, inputs: int) -> None:
    if not isinstance(rules, list | tuple):
        raise TypeError(f"{who} takes {name} as a list, with one entry for each input.")
    if len(rules) > inputs:
        raise ValueError(f"{who} got {len(rules)} entries in {name} for {inputs} inputs.")
