"""Subgroups, messages and scatters on three ranks. The argument names the device."""

import sys
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from placing import placed_on

import jitloom.torch as torch
import jitloom.torch.distributed as dist
from jitloom._engine.errors import ShapeError
from jitloom.torch import nn

dist.init_process_group()
RANK, SIZE = dist.get_rank(), dist.get_world_size()
NEXT, PREVIOUS = (RANK + 1) % SIZE, (RANK - 1) % SIZE
ENDS, LOW = dist.new_group([2, 0]), dist.new_group([0, 1], backend="nccl")


def own(rank=RANK):
    return torch.arange(6.0) + 10 * rank


def subgroups():
    total, sent, rows, names = own(), own(), torch.zeros(2, 6), [None] * 2
    dist.all_reduce(total, dist.ReduceOp.AVG, group=ENDS, async_op=True)
    dist.broadcast(sent, 2, group=ENDS)
    dist.all_gather_into_tensor(rows, own(), group=LOW)
    dist.all_gather_object(names, RANK, group=ENDS)
    dist.barrier(LOW)
    assert (dist.get_rank(ENDS), dist.get_world_size(ENDS)) == [(0, 2), (-1, -1), (1, 2)][RANK]
    assert total.tolist() == own(1).tolist()
    assert sent.tolist() == own(1 if RANK == 1 else 2).tolist()
    assert RANK == 2 or rows.tolist() == [own(0).tolist(), own(1).tolist()]
    assert RANK == 1 or names == [0, 2]
    if RANK != 1:
        dist.reduce(part := own(), group=ENDS, group_dst=1)
        assert part.tolist() == (own(0) + own(2) if RANK else own()).tolist()
        with pytest.raises(ValueError, match=r"Rank 1 is not in the group of ranks \[0, 2\]"):
            dist.broadcast(own(), 1, group=ENDS)
    dist.all_reduce(count := torch.tensor([(1 << 40) + 3 * RANK]), dist.ReduceOp.AVG, LOW)
    assert RANK == 2 or count.item() == (1 << 40) + 1
    alone, _ = dist.new_subgroups(1)
    dist.all_reduce(same := own(), group=alone)
    assert same.tolist() == own().tolist()


def reduce_scatter():
    every = np.arange(6.0) + 10 * np.arange(SIZE)[:, None]
    mean, top, half, holed = torch.empty(2), torch.empty(2), torch.empty(3).long(), own()
    holed[2 * NEXT] = torch.nan
    dist.reduce_scatter_tensor(mean, own(), dist.ReduceOp.AVG)
    dist.reduce_scatter(top, list(holed.split(2)), dist.ReduceOp.MAX)
    dist.reduce_scatter_tensor(half, own().long(), group=ENDS)
    dist.reduce_scatter_tensor(torch.empty(0), torch.empty(0))
    assert mean.tolist() == every.mean(0).reshape(3, 2)[RANK].tolist()
    assert_array_equal(top.tolist(), [np.nan, every[2, 2 * RANK + 1]])
    assert RANK == 1 or half.tolist() == every[::2].sum(0).reshape(2, 3)[RANK // 2].tolist()


def all_to_all():
    even, uneven, share = torch.empty(6), torch.empty(3 * RANK + 3).bfloat16(), torch.empty(2)
    dist.all_to_all_single(even, own())
    dist.all_to_all_single(uneven, own().bfloat16(), [RANK + 1] * 3, [1, 2, 3])
    dist.scatter(share, list(own().split(2)) if RANK == 1 else None, src=1)
    assert even.tolist() == [10 * n + 2 * RANK + k for n in range(3) for k in range(2)]
    assert uneven.tolist() == [10 * n + k for n in range(3) for k in [[0], [1, 2], [3, 4, 5]][RANK]]
    assert share.tolist() == own(1).split(2)[RANK].tolist()
    gathered, box = [None] * 3 if RANK == 2 else None, [None]
    dist.gather_object({RANK}, gathered, dst=2)
    dist.scatter_object_list(box, gathered, src=2)
    assert box == [{RANK}]


def messages():
    """The long one cannot be buffered, and the tagged ones are taken in another order."""
    long, arrived = torch.full((1 << 18,), float(RANK)), torch.empty(1 << 18)
    ring = [dist.P2POp(dist.isend, long, NEXT), dist.P2POp(dist.irecv, arrived, PREVIOUS)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    assert arrived[[0, -1]].tolist() == [PREVIOUS] * 2
    first, second, third, box = torch.empty(6), torch.empty(6), torch.empty(6), [None]
    if RANK == 0:
        sends = [dist.isend(own(n), 2, tag=n // 2) for n in range(3)]
        dist.send_object_list(["words"], 2, group=ENDS)
        dist.send(own(), 1)
        assert all(work.wait() for work in sends)
    elif RANK == 2:
        assert (dist.recv_object_list(box, group=ENDS, group_src=0), box) == (0, ["words"])
        assert dist.recv(third, tag=1) == 0
        early, late = dist.irecv(first, 0), dist.irecv(second, 0)
        late.wait(), early.wait()
        assert [x[0].item() for x in (first, second, third)] == [0, 10, 20]
    else:
        with pytest.raises(ShapeError, match=r"shape \[5\] on rank 1, but was sent .* \[6\]"):
            dist.recv(torch.empty(5), 0)


def training_in_a_subgroup():
    if RANK == 1:
        return
    model = nn.Sequential(nn.SyncBatchNorm(1, momentum=1.0, process_group=ENDS), nn.Linear(1, 1))
    nn.init.constant_(model[1].weight, RANK + 1.0)
    model.register_buffer("private", own())
    model._ddp_params_and_buffers_to_ignore = ["private"]
    model = nn.parallel.DistributedDataParallel(model, process_group=ENDS)
    (model(own()[:, None]).mean() * (RANK + 1)).backward()
    norm, linear = model.module
    assert_allclose([norm.running_mean.item(), linear.bias.grad.item()], [12.5, 2], 1e-6)
    assert (linear.weight.item(), model.module.private[0].item()) == (1, 10 * RANK)


def compiled():
    """A message is taken once, though its function is captured and then runs lazily."""

    @torch.compile
    def received(x):
        dist.recv(x, PREVIOUS)
        return x + 1

    @torch.compile(fullgraph=True)
    def share(x):
        dist.reduce_scatter_tensor(y := torch.empty(3), x + 1, group=ENDS)
        return y

    for step in range(3):
        work = dist.isend(own(step), NEXT)
        with warnings.catch_warnings(action="ignore"):
            assert received(torch.empty(6)).tolist() == (own(step) + 1).tolist()
        work.wait()
        assert RANK == 1 or share(own(step))[0].item() == 20 * step + 3 * RANK + 2


with placed_on(sys.argv[1]):
    for check in (subgroups, reduce_scatter, all_to_all, messages, training_in_a_subgroup):
        check()
    if sys.argv[1] == "reference":
        compiled()
print("finished")
