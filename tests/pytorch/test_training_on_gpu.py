"""A training loop written for CUDA, on the emulated GPU."""

import numpy as np
from module_twins import filled, labels, normal

import jitloom.torch as torch
from jitloom.torch import nn
from jitloom.torch.utils.data import DataLoader, TensorDataset


def losses_on(device):
    model = filled(torch, nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2)))
    optimiser = torch.optim.SGD(model.to(device).parameters(), 0.5, momentum=0.5)
    rows = TensorDataset(torch.tensor(normal(12, 3)), torch.tensor(labels(2, 12)))
    scaler, losses = torch.amp.GradScaler(device, 256.0), []
    for inputs, targets in DataLoader(rows, 4, num_workers=1, pin_memory=True):
        optimiser.zero_grad()
        with torch.autocast(device, torch.float16):
            logits = model(inputs.to(device))
            loss = nn.functional.cross_entropy(logits, targets.to(device))
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
        losses.append(loss.item())
    assert (logits.dtype, loss.dtype) == (torch.float16, torch.float32)
    assert {p.device.type for p in model.parameters()} == {device}
    assert {p.device.type for p in model.cpu().parameters()} == {"cpu"}
    return losses


def test_mixed_precision_training_with_workers(on_reference, request):
    expected = losses_on("cpu")
    request.getfixturevalue("emulated_gpu")
    np.testing.assert_allclose(losses_on("cuda"), expected, rtol=1e-2)


def test_save_on_cpu_keeps_activations_on_the_host(emulated_gpu):
    x, hooks = (
        torch.arange(3.0, device="cuda", requires_grad=True),
        torch.autograd.graph.save_on_cpu(),
    )
    with hooks:
        loss = x.exp().sum()
    loss.backward()
    assert hooks.pack_hook(x)._stored.device.name == "cpu"
    np.testing.assert_allclose(x.grad.tolist(), np.exp([0, 1, 2]), rtol=1e-6)
