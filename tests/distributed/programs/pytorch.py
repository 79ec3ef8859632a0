"""The PyTorch front end in a job. Takes a file with what PyTorch itself made of the same task."""

import os
import sys
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jitloom.torch as torch
import jitloom.torch.distributed as dist
from jitloom import flags
from jitloom._engine.errors import GradientError, ShapeError
from jitloom.torch import nn
from jitloom.torch.nn.parallel import DistributedDataParallel
from jitloom.torch.utils.data import DataLoader, TensorDataset
from jitloom.torch.utils.data.distributed import DistributedSampler

dist.init_process_group("gloo")
RANK, SIZE = dist.get_rank(), dist.get_world_size()
LAST, TOTAL = SIZE - 1, SIZE * (SIZE + 1) // 2
assert (os.environ["RANK"], os.environ["WORLD_SIZE"]) == (str(RANK), str(SIZE))


def own():
    return torch.full((2,), RANK + 1.0)


def collectives():
    base, mean, top, part, sent = torch.stack([own(), own()]), own(), own().long(), own(), own()
    dist.all_reduce(base[1])
    dist.all_reduce(mean, dist.ReduceOp.AVG, async_op=True).wait()
    dist.all_reduce(top, op=dist.ReduceOp.MAX)
    dist.reduce(part, LAST)
    dist.broadcast(sent, LAST)
    assert base.tolist() == [[RANK + 1] * 2, [TOTAL] * 2]
    assert (mean[0].item(), top[0].item(), sent[0].item()) == (TOTAL / SIZE, SIZE, SIZE)
    assert part[0].item() == (TOTAL if RANK == LAST else RANK + 1)

    rows = [[n + 1.0] * 2 for n in range(SIZE)]
    listed, joined = [torch.empty(2) for _ in rows], torch.empty(2 * SIZE)
    at_root = [torch.empty(2) for _ in rows] if RANK == 0 else None
    dist.all_gather(listed, own())
    dist.all_gather_into_tensor(joined, own())
    dist.gather(own(), at_root)
    assert [x.tolist() for x in listed] == joined.view(SIZE, 2).tolist() == rows
    assert at_root is None or [x.tolist() for x in at_root] == rows
    with pytest.raises(ShapeError, match=f"fills {SIZE} tensors"):
        dist.all_gather(listed[1:], own())

    names, boxed = [None] * SIZE, [f"from {RANK}"]
    dist.all_gather_object(names, {"rank": RANK})
    dist.broadcast_object_list(boxed, LAST, device=torch.device("cpu"))
    assert (names, boxed) == ([{"rank": n} for n in range(SIZE)], [f"from {LAST}"])
    dist.barrier()


def waiting():
    """No rank gets past a collective before the last has reached it, though nothing is read."""
    places = [own() for _ in range(SIZE)]
    calls = [
        lambda: dist.all_reduce(own()),
        lambda: dist.reduce(own(), 0),
        lambda: dist.broadcast(own(), LAST),
        lambda: dist.all_gather(places, own()),
        lambda: dist.gather(own(), None if RANK else places),
        lambda: dist.all_gather_into_tensor(torch.empty(2 * SIZE), own()),
        lambda: dist.all_reduce(own(), async_op=True).wait(),
        lambda: nn.parallel.DistributedDataParallel(nn.Linear(2, 2)),
        torch.compile(lambda: dist.all_reduce(places[0]), fullgraph=True),
    ]
    for number, call in enumerate(calls):
        time.sleep(0.05 * (RANK == LAST))
        times, before = [None] * SIZE, time.monotonic()
        call()
        dist.all_gather_object(times, (before, time.monotonic()))
        assert min(after for _, after in times) >= times[LAST][0], number

    boxed = [kept := {}]
    dist.broadcast_object_list(boxed, LAST)
    assert (boxed[0] is kept) == (RANK == LAST)


def unused_parameters():
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.always, self.at_root, self.never = (nn.Parameter(own()) for _ in range(3))

        def forward(self):
            return (self.always * self.at_root if RANK == 0 else self.always).sum()

    model = Branches()
    lenient = DistributedDataParallel(model, find_unused_parameters=True)
    lenient().backward()
    assert_allclose(model.at_root.grad, [1 / SIZE] * 2)
    assert (model.always.grad.tolist(), model.never.grad) == ([1, 1], None)
    strict = DistributedDataParallel(model)
    with pytest.raises(GradientError, match="find_unused_parameters"):
        strict().backward()


def training(task):
    """Each step gathers two batches of 2 samples a rank. Only rank 0 runs lazily."""
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 3)
    )
    if RANK == 0:
        model.load_state_dict({k: torch.tensor(task[f"start.{k}"]) for k in model.state_dict()})
    model = DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(model), bucket_cap_mb=0)
    compiled = torch.compile(model, fullgraph=True) if RANK else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    data = TensorDataset(torch.tensor(task["images"]), torch.tensor(task["labels"]))
    batches = iter(DataLoader(data, 2, sampler=DistributedSampler(data, shuffle=False)))
    for first, second in zip(batches, batches, strict=True):
        optimizer.zero_grad()
        with model.no_sync():
            nn.functional.cross_entropy(compiled(first[0]), first[1]).backward()
        loss = nn.functional.cross_entropy(compiled(second[0]), second[1])
        loss.backward()
        if RANK == LAST:
            loss.item()
        optimizer.step()
    for name, value in model.module.state_dict().items():
        assert_allclose(value, task[f"end.{name}"], rtol=1e-4, atol=1e-5, err_msg=name)


flags.device = "reference"
collectives()
waiting()
unused_parameters()
training(np.load(sys.argv[1]))
dist.destroy_process_group()
assert not dist.is_initialized()
print("finished")
