"""What goes from each rank to particular others. It travels through the host, and at once."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jitloom import torch
from jitloom._engine.backends.mailbox import Transfer
from jitloom._engine.backends.world import WORLD
from jitloom._engine.errors import ShapeError
from jitloom._engine.ir.collective import Ranks
from jitloom.distributed import _blocking
from jitloom.torch._tensor import exchange
from jitloom.torch._tensor.grad_mode import Mode
from jitloom.torch._tensor.recording import tensors_in
from jitloom.torch._tensor.tensor import Tensor
from jitloom.torch.distributed._collectives import Work, completed
from jitloom.torch.distributed._groups import get_global_rank, is_outside, peer_in, resolve_group


def _on_host(who: str, tensors: Any) -> list[NDArray[Any]]:
    """Copies, which a later write does not reach."""
    return [np.array(exchange.elements(x), order="C") for x in tensors_in(who, tensors)]


def _fill(who: str, tensor: Tensor, array: NDArray[Any]) -> None:
    received = torch.tensor(array, device=tensor.device)
    if (received.numel(), received.dtype) != (tensor.numel(), tensor.dtype):
        raise ShapeError(
            f"{who} fills {tensor.dtype} of shape {list(tensor.shape)} on rank {WORLD.rank}, but "
            f"was sent {received.dtype} of shape {list(received.shape)}."
        )
    with Mode(False):
        tensor.copy_(received.reshape(tensor.shape))


class _Message(Work):
    def __init__(self, transfer: Transfer, ranks: Ranks, filled: Tensor | None = None) -> None:
        self._transfer, self._ranks, self._filled = transfer, ranks, filled

    def wait(self, timeout: Any = None) -> bool:
        _blocking.finish(self._transfer, self._ranks, timeout.total_seconds() if timeout else None)
        filled, self._filled = self._filled, None
        if filled is not None:
            _fill("recv", filled, self._transfer.content)
        return True

    def is_completed(self) -> bool:
        return WORLD.communicator.is_done(self._transfer) and self.wait()

    def _source_rank(self) -> int:
        assert self._transfer.peer is not None
        return self._transfer.peer


def _start_send(content: Any, dst: Any, group: Any, tag: Any, group_dst: Any) -> _Message:
    peer = get_global_rank(group, peer_in("send", group, "dst", dst, group_dst))
    ranks = resolve_group(group)._ranks
    return _Message(_blocking.start_send(content, peer, (ranks, tag)), ranks)


def _start_receive(filled: Any, src: Any, group: Any, tag: Any, group_src: Any) -> _Message:
    peer, ranks = None, resolve_group(group)._ranks
    if src is not None or group_src is not None:
        peer = get_global_rank(group, peer_in("recv", group, "src", src, group_src))
    return _Message(_blocking.start_receive(peer, (ranks, tag)), ranks, filled)


def isend(
    tensor: Tensor,
    dst: int | None = None,
    group: Any = None,
    tag: int = 0,
    group_dst: int | None = None,
) -> _Message | None:
    if is_outside(group):
        return None
    return _start_send(_on_host("send", [tensor])[0], dst, group, tag, group_dst)


def irecv(
    tensor: Tensor,
    src: int | None = None,
    group: Any = None,
    tag: int = 0,
    group_src: int | None = None,
) -> _Message | None:
    """`tensor` is written by the result's `wait`."""
    if is_outside(group):
        return None
    return _start_receive(tensors_in("recv", [tensor])[0], src, group, tag, group_src)


def send(
    tensor: Tensor,
    dst: int | None = None,
    group: Any = None,
    tag: int = 0,
    group_dst: int | None = None,
) -> None:
    if message := isend(tensor, dst, group, tag, group_dst):
        message.wait()


def recv(
    tensor: Tensor,
    src: int | None = None,
    group: Any = None,
    tag: int = 0,
    group_src: int | None = None,
) -> int:
    """Returns the sender, which may be any rank if none is named."""
    message = irecv(tensor, src, group, tag, group_src)
    return message._source_rank() if message and message.wait() else -1


@dataclass
class P2POp:
    """A call of `isend` or `irecv`, for `batch_isend_irecv`."""

    op: Callable[..., Any]
    tensor: Tensor
    peer: int | None = None
    group: Any = None
    tag: int = 0
    group_peer: int | None = None

    def __post_init__(self) -> None:
        if self.op not in (isend, irecv):
            raise ValueError(f"P2POp takes isend or irecv, but got {self.op!r}.")


def batch_isend_irecv(p2p_op_list: Sequence[P2POp]) -> list[Work]:
    started = [x.op(x.tensor, x.peer, x.group, x.tag, x.group_peer) for x in p2p_op_list]
    return [each for each in started if each is not None]


def send_object_list(
    object_list: list[Any],
    dst: int | None = None,
    group: Any = None,
    device: Any = None,
    group_dst: int | None = None,
    use_batch: bool = False,
) -> None:
    """`device` and `use_batch` choose PyTorch's route. Here there is one."""
    if not is_outside(group):
        _start_send(pickle.dumps(object_list), dst, group, "objects", group_dst).wait()


def recv_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: Any = None,
    device: Any = None,
    group_src: int | None = None,
    use_batch: bool = False,
) -> int:
    if is_outside(group):
        return -1
    (message := _start_receive(None, src, group, "objects", group_src)).wait()
    object_list[:] = pickle.loads(message._transfer.content)
    return message._source_rank()


def _exchange(who: str, contents: Sequence[Any], group: Any) -> list[Any]:
    _check_one_each(who, contents, group)
    return _blocking.all_to_all(who, contents, resolve_group(group)._ranks)


def _check_one_each(who: str, entries: Sequence[Any], group: Any) -> None:
    if len(entries) != (size := resolve_group(group).size()):
        raise ValueError(f"{who} needs an entry for each of {size} ranks, but got {len(entries)}.")


def all_to_all(
    output_tensor_list: Sequence[Tensor],
    input_tensor_list: Sequence[Tensor],
    group: Any = None,
    async_op: bool = False,
) -> Work | None:
    if is_outside(group):
        return None
    _check_one_each("all_to_all", tensors_in("all_to_all", output_tensor_list), group)
    received = _exchange("all_to_all", _on_host("all_to_all", input_tensor_list), group)
    for output, array in zip(output_tensor_list, received, strict=True):
        _fill("all_to_all", output, array)
    return completed(async_op)


def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: Any = None,
    async_op: bool = False,
) -> Work | None:
    """Both are split along axis 0, by default equally."""
    if is_outside(group):
        return None
    size = resolve_group(group).size()

    def split(x: Tensor, sizes: Sequence[int] | None) -> Any:
        if not sizes and len(x) % size:
            raise ShapeError(f"all_to_all_single cannot divide {len(x)} rows among {size} ranks.")
        return x.detach().split(list(sizes or [len(x) // size] * size))

    outputs, inputs = split(output, output_split_sizes), split(input, input_split_sizes)
    return all_to_all(outputs, inputs, group, async_op)


def _scattered(who: str, contents: Any, src: int | None, group: Any, group_src: int | None) -> Any:
    root = peer_in(who, group, "src", 0 if src is group_src is None else src, group_src)
    rank, size = WORLD.place_in(resolve_group(group)._ranks)
    entries = contents() if rank == root else [None] * size
    return _exchange(f"{who} (root {root})", entries, group)[root]


def scatter(
    tensor: Tensor,
    scatter_list: Sequence[Tensor] | None = None,
    src: int | None = None,
    group: Any = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Work | None:
    if is_outside(group):
        return None
    own = _scattered("scatter", lambda: _on_host("scatter", scatter_list), src, group, group_src)
    _fill("scatter", tensor, own)
    return completed(async_op)


def scatter_object_list(
    scatter_object_output_list: list[Any],
    scatter_object_input_list: Sequence[Any] | None = None,
    src: int | None = None,
    group: Any = None,
    group_src: int | None = None,
) -> None:
    if not is_outside(group):
        scatter_object_output_list[0] = _scattered(
            "scatter_object_list", lambda: scatter_object_input_list or [], src, group, group_src
        )


def gather_object(
    obj: Any,
    object_gather_list: list[Any] | None = None,
    dst: int | None = None,
    group: Any = None,
    group_dst: int | None = None,
) -> None:
    if is_outside(group):
        return
    root = peer_in("gather_object", group, "dst", 0 if dst is group_dst is None else dst, group_dst)
    rank, size = WORLD.place_in(resolve_group(group)._ranks)
    if rank == root:
        _check_one_each("gather_object", object_gather_list or [], group)
    elif object_gather_list:
        raise ValueError("gather_object takes an object_gather_list only on the rank that gathers.")
    entries = [obj if n == root else None for n in range(size)]
    gathered = _exchange(f"gather_object (root {root})", entries, group)
    if object_gather_list:
        object_gather_list[:] = gathered
