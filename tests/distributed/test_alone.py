"""The same names in a process that no launcher has started."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch as real_torch

import jitloom as jt
import jitloom.torch as torch
import jitloom.torch.distributed as dist
from jitloom._engine.backends import launchers
from jitloom._engine.errors import DTypeError
from jitloom.distributed import DistributedError
from jitloom.torch.utils.data import DistributedSampler


@pytest.fixture(autouse=True)
def _on_reference():
    with jt.flag_scope(device="reference"):
        yield


@pytest.fixture
def group():
    dist.init_process_group()
    yield
    dist.destroy_process_group()


def test_mpi_is_not_even_imported():
    code = (
        "import sys, jitloom as jt, jitloom.torch.distributed as dist\n"
        "jt.nn.SGD(jt.nn.BatchNorm(2).parameters(), 0.1), jt.ones(2).mpi_all_reduce()\n"
        "dist.init_process_group()\n"
        "assert not [name for name in sys.modules if name.startswith('mpi4py')]"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_launcher_without_mpi4py_is_an_error_unless_ranks_are_independent(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", None)
    monkeypatch.setattr(os, "environ", {"PMI_RANK": "0", "PMI_SIZE": "2"})
    with pytest.raises(DistributedError, match=r'"mpi" extra.*JITLOOM_MPI=0'):
        launchers.start_mpi()
    for variables in ({"PMI_SIZE": "1"}, {"PMI_SIZE": "2", "JITLOOM_MPI": "0"}):
        os.environ.update(variables)
        assert launchers.start_mpi() is None


@pytest.mark.parametrize(
    ("variables", "remedy"),
    [
        ({"RANK": "1", "WORLD_SIZE": "2"}, "mpiexec"),
        ({"LOCAL_RANK": "1", "WORLD_SIZE": "2"}, "jitloom run"),
        ({"TORCHELASTIC_RUN_ID": "x", "WORLD_SIZE": "2", "PMI_RANK": "0"}, "mpiexec"),
        ({"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2"}, "srun --mpi"),
    ],
)
def test_one_of_several_processes_without_mpi_does_not_train_alone(variables, remedy, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(variables))
    with pytest.raises(DistributedError, match=f"one of 2 processes.*{remedy}"):
        launchers.start_mpi()
    os.environ["JITLOOM_MPI"] = "0"
    assert launchers.start_mpi() is None


def test_a_launcher_of_one_process_is_no_job(monkeypatch):
    variables = {"RANK": "0", "WORLD_SIZE": "1", "SLURM_STEP_NUM_TASKS": "1", "SLURM_NTASKS": "8"}
    monkeypatch.setattr(os, "environ", variables)
    assert launchers.start_mpi() is None


def test_collectives_copy_and_pass_the_gradient_on():
    x = jt.array([[1.0, 2.0], [3.0, 4.0]])
    for y in (x.mpi_all_reduce("maximum"), x.mpi_reduce(), x.mpi_broadcast(), x.mpi_all_gather()):
        assert y is not x
        assert y.tolist() == x.tolist()
        assert jt.grad(y * x, x).tolist() == (2 * x).tolist()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jt.ones(2).mpi_reduce("median"), "op='median'; use one of add"),
        (lambda: jt.ones(2).mpi_reduce(root=-1), "root=-1, but a job of 1 has no rank -1"),
        (lambda: jt.single_process_scope(1), "rank=1"),
        (dist.get_rank, "call init_process_group first"),
        (lambda: dist.init_process_group("ucc"), "backend='ucc'"),
        (lambda: torch.nn.SyncBatchNorm(2, process_group=1), "no process group"),
        (lambda: DistributedSampler(range(4), 2, 2), "rank 2, but 2 replicas"),
    ],
)
def test_a_bad_argument_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_torchrun_is_told_from_mpiexec(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(DistributedError, match=r"rank 0 of 2, but this is rank 0 of 1.*mpiexec"):
        dist.init_process_group("gloo")
    assert not dist.is_initialized()


def test_a_group_of_one_trains_and_checks_arguments(group):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1, bias=False))
    model(torch.ones(3, 2)).sum().backward()
    assert model.module.weight.grad.tolist() == [[3, 3]]
    assert list(model.state_dict()) == ["module.weight"]
    assert (dist.get_rank(), dist.get_world_size(), dist.get_backend()) == (0, 1, "gloo")
    with pytest.raises(DTypeError, match=r"AVG of torch\.int64"):
        dist.all_reduce(torch.tensor([1]), dist.ReduceOp.AVG)
    with pytest.raises(ValueError, match="a job of 1 has no rank 1"):
        dist.new_group([1])
    with pytest.raises(ValueError, match="called already"):
        dist.init_process_group()


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("count", [0, 1, 6, 7])
def test_the_sampler_divides_as_pytorchs_does(count, drop_last):
    def shares(kind, **settings):
        return [kind(range(count), 3, rank, drop_last=drop_last, **settings) for rank in range(3)]

    ours = shares(DistributedSampler, shuffle=False)
    theirs = shares(real_torch.utils.data.DistributedSampler, shuffle=False)
    assert [(list(x), len(x)) for x in ours] == [(list(x), len(x)) for x in theirs]


def test_the_samplers_shuffle_alike_and_anew_in_each_epoch():
    def epoch(number):
        samplers = [DistributedSampler(range(30), 3, rank, seed=5) for rank in range(3)]
        for sampler in samplers:
            sampler.set_epoch(number)
        return np.concatenate([list(sampler) for sampler in samplers]).tolist()

    assert sorted(epoch(0)) == sorted(epoch(1)) == list(range(30))
    assert epoch(0) == epoch(0) != epoch(1)
