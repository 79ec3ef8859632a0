"""The process group and its collectives, which write in place and have no gradient.

The launcher has already formed the group, so starting it only checks arguments.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from enum import Enum
from typing import Any

from jitloom import torch
from jitloom._engine.backends import gpu_count
from jitloom._engine.backends.world import WORLD
from jitloom._engine.errors import DistributedError, DTypeError, ShapeError
from jitloom._engine.ir.capture import capturing
from jitloom._engine.ir.collective import Collective
from jitloom.distributed import _blocking, _collectives
from jitloom.distributed._collectives import checked_rank, reduce_or_broadcast
from jitloom.torch._compat.absent import publish_module, unsupported
from jitloom.torch._tensor import devices
from jitloom.torch._tensor.grad_mode import Mode
from jitloom.torch._tensor.recording import tensors_in
from jitloom.torch._tensor.tensor import Tensor

_LAUNCH = "Start the program with `mpiexec -n N python ...`, not with torchrun or spawn."


class Backend:
    """Whichever is named, arrays go by NCCL between GPUs and by MPI otherwise."""

    GLOO, MPI, NCCL = "gloo", "mpi", "nccl"


class ProcessGroup:
    def __init__(self, backend: str) -> None:
        self._backend = backend

    def name(self) -> str:
        return self._backend

    def rank(self) -> int:
        return WORLD.rank

    def size(self) -> int:
        return WORLD.size


class group:  # noqa: N801
    WORLD: ProcessGroup | None = None
    NON_GROUP_MEMBER = -100


GroupMember = group


def _resolve_group(given: ProcessGroup | None = None) -> ProcessGroup:
    """The group that a function's `group` argument stands for."""
    if group.WORLD is None:
        raise ValueError("There is no process group yet; call init_process_group first.")
    if given not in (None, group.WORLD):
        raise ValueError(f"{given!r} is not the process group.")
    return group.WORLD


def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: Any = None,
    world_size: int = -1,
    rank: int = -1,
    store: Any = None,
    group_name: str = "",
    pg_options: Any = None,
    device_id: Any = None,
) -> None:
    """MPI finds the ranks, and ends them if one fails: `init_method` and `timeout` are moot."""
    if group.WORLD is not None:
        raise ValueError("init_process_group has been called already.")
    if store is not None or pg_options is not None:
        raise unsupported("store and pg_options in init_process_group")
    backend = get_default_backend_for_device(devices.current()) if backend is None else backend
    names = {each.split(":")[-1] for each in backend.lower().split(",")}
    if not names <= {Backend.GLOO, Backend.MPI, Backend.NCCL}:
        raise ValueError(f"init_process_group got backend={backend!r}; use gloo, mpi or nccl.")
    expected = int(os.environ.get("WORLD_SIZE", WORLD.size)) if world_size == -1 else world_size
    if expected != WORLD.size or rank not in (-1, WORLD.rank):
        raise DistributedError(
            f"init_process_group expects rank {WORLD.rank if rank == -1 else rank} of {expected}, "
            f"but this is rank {WORLD.rank} of {WORLD.size}.",
            hint=_LAUNCH,
        )
    if device_id is not None:
        devices.use(device_id)
    group.WORLD = ProcessGroup(backend.lower())


def destroy_process_group(group: ProcessGroup | None = None) -> None:
    _resolve_group(group)
    _blocking.flush_collectives()
    _forget()


def _forget() -> None:
    group.WORLD = None


def new_group(ranks: Any = None, timeout: Any = None, backend: Any = None) -> ProcessGroup:
    if ranks is not None and sorted(ranks) != list(range(WORLD.size)):
        raise unsupported("groups of only some ranks")
    return _resolve_group()


def is_available() -> bool:
    """False in a lone process, where libraries would go on to import the parts that are absent."""
    return WORLD.is_launched or is_initialized()


def is_initialized() -> bool:
    return group.WORLD is not None


def is_gloo_available() -> bool:
    return True


def is_mpi_available() -> bool:
    return WORLD.is_launched


def is_nccl_available() -> bool:
    return gpu_count() > 0


def is_torchelastic_launched() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def get_backend(group: ProcessGroup | None = None) -> str:
    return _resolve_group(group).name()


def get_default_backend_for_device(device: Any) -> str:
    kind = devices.device(device).type
    if kind not in ("cpu", "cuda"):
        raise ValueError(f"There is no backend for the device {kind!r}.")
    return Backend.NCCL if kind == "cuda" else Backend.GLOO


def get_rank(group: ProcessGroup | None = None) -> int:
    return _resolve_group(group).rank()


def get_world_size(group: ProcessGroup | None = None) -> int:
    return _resolve_group(group).size()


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
    _resolve_group(group)
    collective = Collective("all_reduce", _op_name("all_reduce", tensor, op))
    _combine(tensor, collective, mean=op is ReduceOp.AVG)
    return _work(async_op)


def reduce(
    tensor: Tensor, dst: int, op: ReduceOp = ReduceOp.SUM, group: Any = None, async_op: bool = False
) -> Work | None:
    """On the ranks other than `dst`, `tensor` stays as it is."""
    is_mine = _resolve_group(group).rank() == dst
    root = checked_rank("reduce", dst, "dst")
    collective = Collective("reduce", _op_name("reduce", tensor, op), root)
    _combine(tensor, collective, mean=op is ReduceOp.AVG, keep=is_mine)
    return _work(async_op)


def broadcast(tensor: Tensor, src: int, group: Any = None, async_op: bool = False) -> Work | None:
    _resolve_group(group)
    collective = Collective("broadcast", root=checked_rank("broadcast", src, "src"))
    _combine(tensor, collective, mean=False)
    return _work(async_op)


def _from_all(who: str, tensor: Tensor) -> Tensor:
    parts = [_collectives.all_gather(Tensor, part) for part in _real_parts(who, tensor)]
    return Tensor._from_parts(*parts) if tensor._parts else parts[0]


def _check_outputs(who: str, outputs: Any, tensor: Tensor, count: int) -> None:
    found = [(list(each.shape), each.dtype) for each in tensors_in(who, outputs)]
    if found != [(list(tensor.shape), tensor.dtype)] * count:
        raise ShapeError(
            f"{who} fills {count} tensors of shape {list(tensor.shape)} and {tensor.dtype}, "
            f"but got {found}."
        )


def all_gather(
    tensor_list: list[Tensor], tensor: Tensor, group: Any = None, async_op: bool = False
) -> Work | None:
    _check_outputs("all_gather", tensor_list, tensor, _resolve_group(group).size())
    with Mode(False):
        for output, row in zip(tensor_list, _from_all("all_gather", tensor), strict=True):
            output.copy_(row)
    return _work(async_op)


def gather(
    tensor: Tensor,
    gather_list: list[Tensor] | None = None,
    dst: int = 0,
    group: Any = None,
    async_op: bool = False,
) -> Work | None:
    if _resolve_group(group).rank() == checked_rank("gather", dst, "dst"):
        return all_gather(gather_list or [], tensor, group, async_op)
    if gather_list:
        raise ValueError(f"gather takes a gather_list only on rank dst={dst}.")
    with Mode(False):
        _from_all("gather", tensor)
    return _work(async_op)


def all_gather_into_tensor(
    output_tensor: Tensor, input_tensor: Tensor, group: Any = None, async_op: bool = False
) -> Work | None:
    needed = _resolve_group(group).size() * input_tensor.numel(), input_tensor.dtype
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
    _resolve_group(group)
    for each in device_ids or ():
        torch.cuda.set_device(each)
    _blocking.barrier()
    return _work(async_op)


def all_gather_object(object_list: list[Any], obj: Any, group: Any = None) -> None:
    if len(object_list) != (count := _resolve_group(group).size()):
        raise ValueError(f"all_gather_object fills {count} entries, but got {len(object_list)}.")
    object_list[:] = _blocking.gather_objects(obj)


def broadcast_object_list(
    object_list: list[Any], src: int = 0, group: Any = None, device: Any = None
) -> None:
    """`device` is where PyTorch puts the pickle on its way. Here that is always the host."""
    _resolve_group(group)
    root = checked_rank("broadcast_object_list", src, "src")
    received = _blocking.broadcast_object(object_list, root)
    if WORLD.rank != root:  # which keeps its own objects, not copies
        object_list[:] = received


publish_module(globals())
