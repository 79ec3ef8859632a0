"""Copying and pickling tensors by the standard library."""

from __future__ import annotations

import copy
from typing import Any

from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from jitloom._engine.errors import GradientError
from jitloom._engine.ir.node import Shape
from jitloom._engine.purity import impure
from jitloom.torch import _aliasing, _device, _layout, _storages
from jitloom.torch._exchange import shared_array
from jitloom.torch._ops import creation
from jitloom.torch._ops.conversion import clone
from jitloom.torch._ops.registry import method
from jitloom.torch._sharing import Elements
from jitloom.torch._tensor import Tensor


def is_internal(name: object) -> bool:
    """Whether an instance attribute is the tensor's own state rather than the user's."""
    return type(name) is str and name.startswith("_") and hasattr(Tensor, name)


@impure
def own_attributes(x: Tensor) -> dict[str, Any]:
    return {k: each for k, each in vars(x).items() if k == "_is_on_host" or not is_internal(k)}


def _copied_base(base: Tensor, memo: dict[Any, Any]) -> Tensor:
    """The two sides of a `view(dtype)` are bases that borrow the same bytes."""
    whole = clone(_aliasing.detached(base, Tensor))
    whole._layout = base._layout
    if (array := _aliasing.borrowed_view(base)) is not None:
        other = memo.setdefault(("bytes", byte_bounds(array)), whole)
        if other.dtype is not whole.dtype:
            place = _storages.flat(other).view(whole.dtype), *base._strided()[:2], 0
            return creation.from_numpy(shared_array(_storages.view_of(*place)))
    return whole


def _on_copied_storage(x: Tensor, memo: dict[Any, Any]) -> Tensor:
    """`x` as a view of the copy of its storage, of which `memo` gets one."""
    if x._parts is not None:
        return Tensor._from_parts(*[_on_copied_storage(part, memo) for part in x._parts])
    base = _aliasing.base_of(x)
    if (key := ("storage", id(base._storage))) not in memo:
        memo[key] = _copied_base(base, memo), base._storage  # which must outlive its key
    whole = memo[key][0]
    return whole if x._view is None else _aliasing.same_view(x, whole)


@method()
@impure
def __deepcopy__(input: Tensor, memo: dict[int, Any]) -> Tensor:  # noqa: N807
    """As in PyTorch, a parameter gets storage of its own and no gradient."""
    if not input.is_leaf:
        raise GradientError("Only leaves can be deep-copied.", hint="Use detach() or clone().")
    is_parameter = getattr(input, "_is_param", False)
    data = clone(input.detach()) if is_parameter else _on_copied_storage(input, memo)
    data._label(input.device)
    made: Tensor = Tensor._make_subclass(type(input), data, input.requires_grad)
    memo[id(input)] = made
    if input.grad is not None and not is_parameter:
        made.grad = copy.deepcopy(input.grad.detach(), memo)
    vars(made).update(copy.deepcopy(own_attributes(input), memo))
    return made


@method()
@impure
def __copy__(input: Tensor) -> Tensor:  # noqa: N807
    made: Tensor = Tensor._make_subclass(type(input), input, input.requires_grad)
    vars(made).update(own_attributes(input))
    return made


@method()
@impure
def __reduce_ex__(input: Tensor, protocol: int) -> tuple[Any, ...]:  # noqa: N807
    shape, strides, *_ = input._strided()
    is_row_major = 0 in strides or _layout.is_dense(shape, strides)
    order = None if is_row_major else _layout.axis_order(strides)
    arguments = type(input), Elements(input), input.requires_grad, order
    return Tensor._unpickled, arguments, own_attributes(input) or None


def _unpickled(
    kind: type[Tensor], data: NDArray[Any] | Tensor, requires_grad: bool, order: Shape | None = None
) -> Any:
    if not isinstance(data, Tensor):
        data = creation.tensor(data, device=_device.current())
        for each in (data, *(data._parts or ())):
            each._layout = _layout.dense(tuple(data.shape), True, order)
    return Tensor._make_subclass(kind, data, requires_grad)


def _unpickled_meta(shape: Shape, dtype: Any) -> Tensor:
    return creation.empty(shape, dtype=dtype, device="meta")


# Pickles name them by these paths, which must therefore stay.
for _function in (_unpickled, _unpickled_meta):
    _function.__module__, _function.__qualname__ = "jitloom.torch", f"Tensor.{_function.__name__}"
    setattr(Tensor, _function.__name__, staticmethod(_function))
