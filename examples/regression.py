"""Fit a small network to a noisy sine wave."""

import numpy as np

import jitloom as jt
from jitloom import nn
from jitloom.dataset import VarDataset

EPOCHS = 40


def main() -> None:
    jt.set_global_seed(0)
    x = jt.rand(512, 1) * 6 - 3
    data = VarDataset(x, x.sin() + 0.1 * jt.randn(512, 1)).set_attrs(batch_size=32, shuffle=True)

    model = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))
    optimizer = nn.Adam(model.parameters(), lr=0.03)
    schedule = jt.lr_scheduler.CosineAnnealingLR(optimizer, T_max=EPOCHS)
    for epoch in range(EPOCHS):
        for inputs, targets in data:
            loss = nn.mse_loss(model(inputs), targets)
            optimizer.step(loss)
        schedule.step()
        if epoch % 10 == 0:
            print(f"epoch {epoch}: loss {loss.item():.4f}")

    grid = np.linspace(-3, 3, 100)[:, None]
    print(f"mean error: {np.abs(model(jt.array(grid)).numpy() - np.sin(grid)).mean():.4f}")


if __name__ == "__main__":
    main()
