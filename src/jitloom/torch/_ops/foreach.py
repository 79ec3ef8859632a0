"""`torch._foreach_add` and the like, which optimisers use: an op on each tensor of a list."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jitloom.torch._compat.lazy import FOREACH
from jitloom.torch._tensor.tensor import Tensor

_METHODS = {
    "maximum_": "clamp_min_",
    "minimum_": "clamp_max_",
    "maximum": "clamp_min",
    "minimum": "clamp_max",
}


def _for_each(name: str) -> Callable[..., Any]:
    def apply(tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> Any:
        """An argument that is a list has an item for each tensor."""
        if name == "norm" and "ord" in kwargs:
            kwargs["p"] = kwargs.pop("ord")
        columns = [x if isinstance(x, list | tuple) else [x] * len(tensors) for x in args]
        results = []
        for tensor, *own in zip(tensors, *columns, strict=True):
            options = {"value": own.pop()} if name.startswith("addc") and len(own) == 3 else {}
            results.append(getattr(tensor, _METHODS.get(name, name))(*own, **options, **kwargs))
        return tensors if name.endswith("_") else tuple(results)

    return apply


globals().update(
    {f"_foreach_{name}": _for_each(name) for op in FOREACH.split() for name in (op, f"{op}_")}
)
