import pytest
import torch
from torchdiffeq import odeint, odeint_adjoint


class Field(torch.nn.Sequential):
    def forward(self, t, y):
        return super().forward(y)


@pytest.mark.parametrize(("solve", "method"), [(odeint, "rk4"), (odeint_adjoint, "dopri5")])
def test_a_neural_ode_and_its_gradients(pytorch, solve, method):
    field = Field(torch.nn.Linear(2, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2))
    start, times = torch.tensor([[2.0, 0.0]]), torch.linspace(0, 1, 3)
    path = solve(pytorch.copy_weights(field), start, times, rtol=1e-4, atol=1e-5, method=method)
    path.square().mean().backward()
    pytorch.check([path, [p.grad for p in field.parameters()]], rtol=1e-3, atol=1e-4)
