"""PyTorch's collectives, which write in place and have no gradient."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum
from typing import Any

from jitloom import torch
from jitloom._engine.backends.world import WORLD
from jitloom._engine.errors import DTypeError, ShapeError
from jitloom._engine.ir.capture import capturing
from jitloom._engine.ir.collective import Collective
from jitloom.distributed import _blocking
from jitloom.distributed._collectives import all_gather as gathered
from jitloom.distributed._collectives import checked_rank, reduce_or_broadcast
from jitloom.torch._grad_modes import Mode
from jitloom.torch._recording import tensors_in
from jitloom.torch._tensor import Tensor
from jitloom.torch.distributed._group import group_of

__all__ = [
    "ReduceOp",
    "Work",
    "all_gather",
    "all_gather_into_tensor",
    "all_gather_object",
    "all_reduce",
    "barrier",
    "broadcast",
    "broadcast_object_list",
    "gather",
    "reduce",
]


class ReduceOp(Enum):
    SUM, AVG, PRODUCT, MIN, MAX = "add", "mean", "mul", "minimum", "maximum"


class Work:
    """What `async_op=True` gives. A read of the result would wait for it anyway."""

    def wait(self, timeout: Any = None) -> bool:
        _blocking.flush_collectives()
        return True

    def is_completed(self) -> bool:
        """Nothing runs until it is needed, so asking completes it."""
        return self.wait()


def _work(async_op: bool) -> Work | None:
    """Programs rely on a collective to hold a rank until the others have reached it."""
    if async_op:
        return Work()
    if WORLD.is_active and not capturing():  # a replay runs its collectives before it returns
        _blocking.flush_collectives()
    return None


def _real_parts(who: str, tensor: Tensor) -> Sequence[Tensor]:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{who} takes a Tensor, but got a {type(tensor).__name__}.")
    return tensor._parts or (tensor,)


def _combine(tensor: Tensor, collective: Collective, *, mean: bool, keep: bool = True) -> None:
    with Mode(False):
        for part in _real_parts(collective.kind, tensor):
            result = reduce_or_broadcast(Tensor, part, collective, mean=mean)
            if keep:
                part._write(result)


def _op_name(who: str, tensor: Tensor, op: ReduceOp) -> str:
    if not isinstance(op, ReduceOp):
        raise TypeError(f"{who} takes a ReduceOp, but got {op!r}.")
    is_complex = len(_real_parts(who, tensor)) > 1
    is_linear = op is ReduceOp.SUM or op is ReduceOp.AVG
    is_whole = not (is_complex or tensor.is_floating_point())
    if (is_complex and not is_linear) or (is_whole and op is ReduceOp.AVG):
        raise DTypeError(f"{who} cannot take the {op.name} of {tensor.dtype}.")
    return "add" if is_linear else op.value


def all_reduce(
    tensor: Tensor, op: ReduceOp = ReduceOp.SUM, group: Any = None, async_op: bool = False
) -> Work | None:
    group_of(group)
    collective = Collective("all_reduce", _op_name("all_reduce", tensor, op))
    _combine(tensor, collective, mean=op is ReduceOp.AVG)
    return _work(async_op)


def reduce(
    tensor: Tensor, dst: int, op: ReduceOp = ReduceOp.SUM, group: Any = None, async_op: bool = False
) -> Work | None:
    """On the ranks other than `dst`, `tensor` stays as it is."""
    is_mine = group_of(group).rank() == dst
    root = checked_rank("reduce", dst, "dst")
    collective = Collective("reduce", _op_name("reduce", tensor, op), root)
    _combine(tensor, collective, mean=op is ReduceOp.AVG, keep=is_mine)
    return _work(async_op)


def broadcast(tensor: Tensor, src: int, group: Any = None, async_op: bool = False) -> Work | None:
    group_of(group)
    collective = Collective("broadcast", root=checked_rank("broadcast", src, "src"))
    _combine(tensor, collective, mean=False)
    return _work(async_op)


def _from_all(who: str, tensor: Tensor) -> Tensor:
    parts = [gathered(Tensor, part) for part in _real_parts(who, tensor)]
    return Tensor._from_parts(*parts) if tensor._parts else parts[0]


def _check_places(who: str, places: Any, tensor: Tensor, count: int) -> None:
    found = [(list(each.shape), each.dtype) for each in tensors_in(who, places)]
    if found != [(list(tensor.shape), tensor.dtype)] * count:
        raise ShapeError(
            f"{who} fills {count} tensors of shape {list(tensor.shape)} and {tensor.dtype}, "
            f"but got {found}."
        )


def all_gather(
    tensor_list: list[Tensor], tensor: Tensor, group: Any = None, async_op: bool = False
) -> Work | None:
    _check_places("all_gather", tensor_list, tensor, group_of(group).size())
    with Mode(False):
        for place, row in zip(tensor_list, _from_all("all_gather", tensor), strict=True):
            place.copy_(row)
    return _work(async_op)


def gather(
    tensor: Tensor,
    gather_list: list[Tensor] | None = None,
    dst: int = 0,
    group: Any = None,
    async_op: bool = False,
) -> Work | None:
    if group_of(group).rank() == checked_rank("gather", dst, "dst"):
        return all_gather(gather_list or [], tensor, group, async_op)
    if gather_list:
        raise ValueError(f"gather takes a gather_list only on rank dst={dst}.")
    with Mode(False):
        _from_all("gather", tensor)
    return _work(async_op)


def all_gather_into_tensor(
    output_tensor: Tensor, input_tensor: Tensor, group: Any = None, async_op: bool = False
) -> Work | None:
    needed = group_of(group).size() * input_tensor.numel(), input_tensor.dtype
    if (output_tensor.numel(), output_tensor.dtype) != needed:
        raise ShapeError(
            f"all_gather_into_tensor fills {needed[0]} elements of {needed[1]}, but the output is "
            f"{output_tensor.dtype} of shape {list(output_tensor.shape)}."
        )
    with Mode(False):
        rows = _from_all("all_gather_into_tensor", input_tensor)
        output_tensor.copy_(rows.reshape(output_tensor.shape))
    return _work(async_op)


def barrier(group: Any = None, async_op: bool = False, device_ids: Any = None) -> Work | None:
    group_of(group)
    for each in device_ids or ():
        torch.cuda.set_device(each)
    _blocking.barrier()
    return _work(async_op)


def all_gather_object(object_list: list[Any], obj: Any, group: Any = None) -> None:
    if len(object_list) != (count := group_of(group).size()):
        raise ValueError(f"all_gather_object fills {count} places, but got {len(object_list)}.")
    object_list[:] = _blocking.gather_objects(obj)


def broadcast_object_list(
    object_list: list[Any], src: int = 0, group: Any = None, device: Any = None
) -> None:
    """`device` is where PyTorch puts the pickle on its way. Here that is always the host."""
    group_of(group)
    root = checked_rank("broadcast_object_list", src, "src")
    received = _blocking.broadcast_object(object_list, root)
    if WORLD.rank != root:  # which keeps its own objects, not copies
        object_list[:] = received
