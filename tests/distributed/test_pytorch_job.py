"""The PyTorch front end under `mpiexec`, against PyTorch in one process."""

import numpy as np
import pytest
import torch
from emulated_gpu import new_gpu


def test_distributed_data_parallel_ends_as_pytorch_on_the_whole_batch(launch, tmp_path):
    nn, ranks = torch.nn, 3
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 3)
    )
    images, labels = torch.randn(12 * ranks, 2, 4, 4) + 3, torch.randint(3, (12 * ranks,))
    task = {f"start.{name}": value.numpy().copy() for name, value in model.state_dict().items()}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in torch.arange(len(images)).view(-1, 2, 2 * ranks):
        optimizer.zero_grad()
        for batch in step:
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
    task |= {f"end.{name}": value.numpy() for name, value in model.state_dict().items()}
    np.savez(tmp_path / "task.npz", images=images.numpy(), labels=labels.numpy(), **task)
    assert launch(ranks, "pytorch.py", tmp_path / "task.npz").count("finished") == ranks


@pytest.mark.parametrize("device", ["reference", "cpu", "emulated"])
def test_subgroups_messages_and_scatters(launch, device):
    if device == "emulated":
        new_gpu()
    assert launch(3, "groups.py", device).count("finished") == 3


@pytest.mark.parametrize(
    ("way", "message"),
    [
        ("group", "rank 1: the end of its program"),
        ("recv", "This rank ends, but rank 0 waits to receive from it"),
        ("timeout", "timeout of 0.2 seconds has run out at a barrier"),
    ],
)
def test_no_rank_waits_for_ever(launch, way, message):
    output = launch(2, "stranded.py", way, fails=True)
    assert message in output, output
    assert "unreachable" not in output


def test_a_script_for_torchrun(launch, is_open_mpi):
    if is_open_mpi:
        pytest.skip("The command takes the mpiexec that is installed beside Python.")
    options = ["-m", "jitloom", "run", "--standalone", "--nproc_per_node=2"]
    output = launch(None, "for_torchrun.py", "--", "-m", options=options)
    assert output == "jitloom [0, 1] ['--', '-m']\n"
