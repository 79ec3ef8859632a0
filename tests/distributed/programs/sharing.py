"""What the ranks of one host share, and the shape of a step. Takes a folder."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np

import jitloom as jt
from jitloom import nn
from jitloom._engine.backends.host import usable_cpus
from jitloom._engine.backends.settings import SETTINGS
from jitloom.checkpoint import _writer
from jitloom.dataset import Dataset

folder, RANK, SIZE = Path(sys.argv[1]), jt.rank, jt.world_size


def cores_and_children():
    assert usable_cpus() == max(len(os.sched_getaffinity(0)) // SIZE, 1)
    assert (jt.mpi.world_rank(), jt.mpi.local_rank(), jt.mpi.world_size()) == (RANK, RANK, SIZE)
    subprocess.run([sys.executable, "-c", "import jitloom; assert not jitloom.in_mpi"], check=True)


def files():
    with mock.patch.object(_writer, "write", wraps=_writer.write) as write:
        for number in range(2):
            jt.save({"number": number}, folder / "common.pkl")
            assert jt.load(folder / "common.pkl")["number"] >= number
        assert jt.array([write.call_count]).mpi_all_reduce().item() == 2
    jt.save({"rank": RANK}, folder / f"own{RANK}.pkl")
    if RANK == 1:
        jt.save({"rank": RANK}, folder / "common.pkl")
    jt.mpi.barrier()
    assert [jt.load(folder / f"own{n}.pkl")["rank"] for n in range(SIZE)] == list(range(SIZE))
    assert jt.load(folder / "common.pkl") == {"rank": 1}


def pending_collectives():
    """Neither a rank that writes for the others nor a loader's worker can run one."""
    model = nn.Linear(2, 2)
    model.mpi_param_broadcast()
    jt.save(model, folder / "module.pkl")

    class Outputs(Dataset):
        def __getitem__(self, n):
            return model(jt.ones((1, 2)))[0].numpy()

    model.mpi_param_broadcast()
    (batch,) = Outputs(batch_size=SIZE, num_workers=1).set_attrs(total_len=SIZE)
    assert batch.tolist() == model(jt.ones((1, 2))).tolist()


def shards():
    class Numbers(Dataset):
        def __getitem__(self, n):
            return np.int32(n)

    data = Numbers(batch_size=5, shuffle=True, num_workers=1).set_attrs(total_len=11)
    with jt.single_process_scope() as is_mine:  # which must not put its shuffling out of step
        assert not is_mine or sum(len(batch) for batch in data) == 11
    seen, weights = np.zeros(11, np.int32), []
    for batch in data:
        weights.append(jt.mpi.batch_weight())
        seen[batch.numpy()] += weights[-1] > 0
    assert jt.array(seen).mpi_all_reduce().tolist() == [1] * 11
    assert weights == [[1.2, 1.2, 2], [0.8, 0.8, 0]][RANK]
    assert jt.mpi.batch_weight() == 1


def late_weights():
    model = nn.Linear(2, 2)
    optimizer = nn.SGD(model.parameters(), lr=0.1)
    model.weight.assign(jt.full((2, 2), float(RANK)))
    optimizer.step(model(jt.ones((1, 2))).sum())
    np.testing.assert_allclose(model.weight.numpy(), -0.1, rtol=1e-6)


def one_flush_with_overlap():
    model = nn.Sequential(*[nn.Linear(512, 512, bias=False) for _ in range(3)])
    optimizer, x = nn.SGD(model.parameters(), lr=0.1), jt.ones((8, 512))
    runs = []
    for _ in range(3):
        runs.clear()
        with mock.patch.object(SETTINGS, "observer", runs.append):
            optimizer.step(model(x))
    (kernels,) = runs
    steps = [k.name for k in kernels if k.name.split()[0] in ("Start", "Wait", "Gemm")]
    first, last = steps.index("Start"), steps.index("Wait")
    assert steps[first:last].count("Start") == 3
    assert len(steps[first:last]) >= 3 + 2, f"no gradient is computed beside a bucket: {steps}"


with jt.flag_scope(device="reference"):
    for check in (cores_and_children, files, pending_collectives, late_weights):
        check()
one_flush_with_overlap()
with jt.flag_scope(device="reference"):
    shards()
print("finished")
