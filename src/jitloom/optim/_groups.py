"""Parameter groups: checking them, and their lists with a Var for each parameter."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, wraps
from typing import Any, ParamSpec, TypeAlias

from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.node import ArrayType
from jitloom._engine.runtime.value import Value
from jitloom._engine.tensor.records import STOPPED
from jitloom._jittor.creation import zeros
from jitloom._jittor.var import Var

Parameters: TypeAlias = Iterable[Var] | Iterable[Mapping[str, Any]]
Group: TypeAlias = dict[str, Any]
P = ParamSpec("P")


def accepting_parameters(constructor: Callable[P, None]) -> Callable[P, None]:
    """Jittor 1.1 calls the first argument `parameters`."""

    @wraps(constructor)
    def construct(*args: P.args, **keywords: P.kwargs) -> None:
        if "parameters" in keywords and "params" not in keywords:
            keywords["params"] = keywords.pop("parameters")
        constructor(*args, **keywords)

    return construct


def new_group(given: Mapping[str, Any], others: Sequence[Group], keys: Sequence[str]) -> Group:
    """A checked copy of `given`, with zeros for each parameter under each of `keys`."""
    if not isinstance(given, Mapping) or "params" not in given:
        raise TypeError('A parameter group must be a dict with the key "params".')
    if isinstance(given["params"], set | frozenset):
        raise TypeError("An optimiser needs its parameters in a fixed order, but got a set.")
    params = [given["params"]] if isinstance(given["params"], Var) else list(given["params"])
    for parameter in params:
        if not isinstance(parameter, Var):
            raise TypeError(f"An optimiser takes Vars, but got a {type(parameter).__name__}.")
    known = {id(each) for other in others for each in other["params"]}
    if any(id(parameter) in known for parameter in params):
        raise ValueError("A parameter appears in more than one of the optimiser's groups.")
    distinct = list({id(parameter): parameter for parameter in params}.values())
    return {**given, "params": distinct, **{key: [*map(new_state, distinct)] for key in keys}}


def new_state(parameter: Var) -> Var:
    """State is never kept in 16 bits, where small averages would vanish."""
    return zeros(parameter.shape, parameter._stored.type.dtype.working.name).stop_grad()


def zero_gradient(parameter: Var) -> Var:
    return zeros(parameter.shape, parameter.dtype).stop_grad()


def unused_gradient(parameter: Var) -> Var:
    """The zeros that stand for a stopped Var's gradient, which cost no recording at each step."""
    return Var._of(_zeros(parameter._stored.type), STOPPED)


@lru_cache(maxsize=256)
def _zeros(type: ArrayType) -> Value:
    return zeros(type.shape, type.dtype.name)._stored


def check_per_parameter(params: Sequence[Var], key: str, entries: Any) -> None:
    """Programs write to a group's lists, and a stray shape would broadcast into the parameter."""
    if entries is None or len(entries) != len(params):
        found = "none" if entries is None else len(entries)
        raise ValueError(f'A group of {len(params)} parameters has {found} under "{key}".')
    for number, (parameter, entry) in enumerate(zip(params, entries, strict=True)):
        if not isinstance(entry, Var):
            raise TypeError(f'Entry {number} of "{key}" is a {type(entry).__name__}, not a Var.')
        if entry._storage.stored.type.extents != parameter._storage.stored.type.extents:
            raise ShapeError(
                f'Entry {number} of "{key}" has shape {entry.shape}, '
                f"but its parameter has {parameter.shape}."
            )
