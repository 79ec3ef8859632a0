"""The PyTorch front end under `mpiexec`, against PyTorch in one process."""

import numpy as np
import torch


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
