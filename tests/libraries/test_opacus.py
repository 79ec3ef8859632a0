import torch
from opacus import PrivacyEngine
from torch import nn


def test_clipped_gradients_of_each_sample(pytorch, rng):
    x = torch.tensor(rng.normal(size=(16, 1, 6, 6)), dtype=torch.float32)
    data = torch.utils.data.TensorDataset(x, torch.tensor(rng.integers(0, 3, 16)))
    net = nn.Sequential(nn.Conv2d(1, 2, 3), nn.GroupNorm(1, 2), nn.Flatten(), nn.Linear(32, 3))
    model, optimizer, loader = PrivacyEngine().make_private(
        module=pytorch.copy_weights(net),
        optimizer=torch.optim.SGD(net.parameters(), 0.5),
        data_loader=torch.utils.data.DataLoader(data, 8),
        noise_multiplier=0,
        max_grad_norm=1,
        poisson_sampling=False,
    )
    for images, labels in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        pytorch.check([p.grad_sample for p in net.parameters()])
        optimizer.step()
    pytorch.check(net.state_dict())


def test_noise_and_poisson_sampling_spend_the_budget(pytorch):
    net, engine = nn.Linear(4, 1), PrivacyEngine(accountant="rdp")
    model, optimizer, loader = engine.make_private(
        module=net,
        optimizer=torch.optim.SGD(net.parameters(), 0.1),
        data_loader=torch.utils.data.DataLoader(torch.zeros(32, 4), 16),
        noise_multiplier=1.1,
        max_grad_norm=1,
    )
    for batch in loader:
        optimizer.zero_grad()
        model(batch).mean().backward()
        optimizer.step()
    assert net.weight.grad.abs().min() > 0  # the noise alone, since the inputs are zeros
    pytorch.check(engine.get_epsilon(1e-5))
