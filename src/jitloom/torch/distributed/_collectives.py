"""The collectives, which write in place and have no gradient."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum
from functools import partial
from typing import Any

from jitloom import torch
from jitloom._engine.backends.world import WORLD
from jitloom._engine.errors import DTypeError, ShapeError
from jitloom._engine.ir.capture import capturing
from jitloom._engine.ir.collective import Collective
from jitloom.distributed import _blocking, _collectives
from jitloom.distributed._collectives import reduce_or_broadcast
from jitloom.torch._compat.absent import unsupported
from jitloom.torch._tensor.grad_mode import Mode
from jitloom.torch._tensor.recording import tensors_in
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.distributed._groups import (
    Backend,
    ProcessGroup,
    is_outside,
    peer_in,
    resolve_group,
)


class ReduceOp(Enum):
    SUM, AVG, PRODUCT, MIN, MAX = "add", "mean", "mul", "minimum", "maximum"


ReduceOp.RedOpType = ReduceOp  # type: ignore[attr-defined]  # PyTorch keeps the members in it


class Work:
    """What `async_op=True` gives. A read of the result would wait for it anyway."""

    def wait(self, timeout: Any = None) -> bool:
        _blocking.flush_collectives()
        return True

    def is_completed(self) -> bool:
        """Nothing runs until it is needed, so asking completes it."""
        return self.wait()


def completed(async_op: bool) -> Work | None:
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
            _write(
                part, partial(reduce_or_broadcast, Tensor, part, collective), collective, mean, keep
            )


def _write(
    part: Tensor, exchanged: Callable[..., Tensor], collective: Collective, mean: bool, keep: bool
) -> None:
    """The mean of integers is truncated, as NCCL's is."""
    truncates = mean and not part.is_floating_point()
    result = exchanged(mean=mean and not truncates)
    if truncates and WORLD.is_active:
        result = result.div(WORLD.place_in(collective.ranks).size, rounding_mode="trunc")
    if keep:
        part._write(result)


def _op_name(who: str, tensor: Tensor, op: ReduceOp, group: ProcessGroup) -> str:
    if not isinstance(op, ReduceOp):
        raise TypeError(f"{who} takes a ReduceOp, but got {op!r}.")
    is_complex = len(_real_parts(who, tensor)) > 1
    is_linear = op is ReduceOp.SUM or op is ReduceOp.AVG
    is_whole = not (is_complex or tensor.is_floating_point())
    has_no_mean = tensor.dtype is torch.bool or (is_whole and group.name() == Backend.GLOO)
    if (is_complex and not is_linear) or (has_no_mean and op is ReduceOp.AVG):
        raise DTypeError(f"{who} cannot take the {op.name} of {tensor.dtype}.")
    return "add" if is_linear else op.value


def all_reduce(
    tensor: Tensor, op: ReduceOp = ReduceOp.SUM, group: Any = None, async_op: bool = False
) -> Work | None:
    if is_outside(group):
        return None
    members = resolve_group(group)
    name = _op_name("all_reduce", tensor, op, members)
    _combine(tensor, Collective("all_reduce", name, ranks=members._ranks), mean=op is ReduceOp.AVG)
    return completed(async_op)


def reduce(
    tensor: Tensor,
    dst: int | None = None,
    op: ReduceOp = ReduceOp.SUM,
    group: Any = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Work | None:
    """On the ranks other than `dst`, `tensor` stays as it is."""
    if is_outside(group):
        return None
    members, root = resolve_group(group), peer_in("reduce", group, "dst", dst, group_dst)
    collective = Collective(
        "reduce", _op_name("reduce", tensor, op, members), root, ranks=members._ranks
    )
    _combine(tensor, collective, mean=op is ReduceOp.AVG, keep=members.rank() == root)
    return completed(async_op)


def broadcast(
    tensor: Tensor,
    src: int | None = None,
    group: Any = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Work | None:
    if is_outside(group):
        return None
    ranks, root = resolve_group(group)._ranks, peer_in("broadcast", group, "src", src, group_src)
    _combine(tensor, Collective("broadcast", root=root, ranks=ranks), mean=False)
    return completed(async_op)


def reduce_scatter_single(
    output: Tensor,
    input: Tensor,
    op: ReduceOp = ReduceOp.SUM,
    group: Any = None,
    async_op: bool = False,
) -> Work | None:
    if is_outside(group):
        return None
    who, members = "reduce_scatter", resolve_group(group)
    collective = Collective(
        "reduce_scatter", _op_name(who, input, op, members), ranks=members._ranks
    )
    _check_shares(who, input, output, members)
    with Mode(False):
        for part, whole in zip(_real_parts(who, output), _real_parts(who, input), strict=True):
            scatter = partial(_collectives.reduce_scatter, Tensor, whole, part, collective)
            _write(part, scatter, collective, op is ReduceOp.AVG, keep=True)
    return completed(async_op)


reduce_scatter_tensor = reduce_scatter_single


def reduce_scatter(
    output: Tensor,
    input_list: list[Tensor],
    op: ReduceOp = ReduceOp.SUM,
    group: Any = None,
    async_op: bool = False,
) -> Work | None:
    if is_outside(group):
        return None
    _check_list("reduce_scatter takes", input_list, output, resolve_group(group).size())
    with Mode(False):
        return reduce_scatter_single(output, torch.stack(input_list), op, group, async_op)


def from_all(who: str, tensor: Tensor, group: ProcessGroup) -> Tensor:
    parts = [_collectives.all_gather(Tensor, x, group._ranks) for x in _real_parts(who, tensor)]
    return Tensor._from_parts(*parts) if tensor._parts else parts[0]


def _check_shares(who: str, whole: Tensor, share: Tensor, group: ProcessGroup) -> None:
    tensors_in(who, [whole, share])
    if (whole.numel(), whole.dtype) != (needed := (group.size() * share.numel(), share.dtype)):
        raise ShapeError(
            f"{who} needs {needed[0]} elements of {needed[1]} for all ranks, but got "
            f"{whole.dtype} of shape {list(whole.shape)}."
        )


def _check_list(action: str, tensors: Any, tensor: Tensor, count: int) -> None:
    found = [(list(each.shape), each.dtype) for each in tensors_in(action.split()[0], tensors)]
    if found != [(list(tensor.shape), tensor.dtype)] * count:
        raise ShapeError(
            f"{action} {count} tensors of shape {list(tensor.shape)} and {tensor.dtype}, "
            f"but got {found}."
        )


def all_gather(
    tensor_list: list[Tensor], tensor: Tensor, group: Any = None, async_op: bool = False
) -> Work | None:
    if is_outside(group):
        return None
    members = resolve_group(group)
    _check_list("all_gather fills", tensor_list, tensor, members.size())
    with Mode(False):
        for output, row in zip(tensor_list, from_all("all_gather", tensor, members), strict=True):
            output.copy_(row)
    return completed(async_op)


def gather(
    tensor: Tensor,
    gather_list: list[Tensor] | None = None,
    dst: int | None = None,
    group: Any = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Work | None:
    if is_outside(group):
        return None
    root = peer_in("gather", group, "dst", 0 if dst is group_dst is None else dst, group_dst)
    if (members := resolve_group(group)).rank() == root:
        return all_gather(gather_list or [], tensor, group, async_op)
    if gather_list:
        raise ValueError("gather takes a gather_list only on the rank that gathers.")
    with Mode(False):
        from_all("gather", tensor, members)
    return completed(async_op)


def all_gather_single(
    output_tensor: Tensor, input_tensor: Tensor, group: Any = None, async_op: bool = False
) -> Work | None:
    if is_outside(group):
        return None
    _check_shares("all_gather", output_tensor, input_tensor, members := resolve_group(group))
    with Mode(False):
        rows = from_all("all_gather", input_tensor, members)
        output_tensor.copy_(rows.reshape(output_tensor.shape))
    return completed(async_op)


all_gather_into_tensor = all_gather_single


def barrier(
    group: Any = None, async_op: bool = False, device_ids: Any = None, timeout: Any = None
) -> Work | None:
    if is_outside(group):
        return None
    if timeout is not None:
        raise unsupported("a timeout in barrier, apart from that of its group,")
    ranks = resolve_group(group)._ranks
    for each in device_ids or ():
        torch.cuda.set_device(each)
    _blocking.barrier(ranks)
    return completed(async_op)


def all_gather_object(object_list: list[Any], obj: Any, group: Any = None) -> None:
    if is_outside(group):
        return
    if len(object_list) != (count := resolve_group(group).size()):
        raise ValueError(f"all_gather_object fills {count} entries, but got {len(object_list)}.")
    object_list[:] = _blocking.gather_objects(obj, resolve_group(group)._ranks)


def broadcast_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: Any = None,
    device: Any = None,
    group_src: int | None = None,
) -> None:
    """`device` is where PyTorch puts the pickle on its way. Here that is always the host."""
    if is_outside(group):
        return
    members, src = resolve_group(group), 0 if src is group_src is None else src
    root = peer_in("broadcast_object_list", group, "src", src, group_src)
    received = _blocking.broadcast_object(object_list, root, members._ranks)
    if members.rank() != root:  # which keeps its own objects, not copies
        object_list[:] = received
