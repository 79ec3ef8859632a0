import pickle

import numpy as np
import pytest

import jitloom.torch as torch

pytestmark = pytest.mark.usefixtures("on_reference")
N = 20_000


@pytest.mark.parametrize(
    ("draw", "dtype", "mean", "std"),
    [
        (lambda: torch.rand(N), torch.float, 0.5, 12**-0.5),
        (lambda: torch.randn_like(torch.empty(N, dtype=torch.double)), torch.double, 0, 1),
        (lambda: torch.randn(N, dtype=torch.cfloat).imag, torch.float, 0, 0.5**0.5),
        (lambda: torch.normal(torch.full((N,), 3.0), 2), torch.float, 3, 2),
        (lambda: torch.randint(2, (N,)), torch.long, 0.5, 0.5),
        (lambda: torch.randint(low=3, high=5, size=(N,), dtype=torch.half), torch.half, 3.5, 0.5),
        (lambda: torch.randint_like(torch.empty(N), 2), torch.float, 0.5, 0.5),
        (lambda: torch.empty(N).uniform_(-1, 1), torch.float, 0, 3**-0.5),
        (lambda: torch.empty(N).normal_(1, std=0.5), torch.float, 1, 0.5),
        (lambda: torch.empty(N, dtype=torch.bool).bernoulli_(0.2), torch.bool, 0.2, 0.4),
        (lambda: torch.bernoulli(torch.full((N,), 0.8)), torch.float, 0.8, 0.4),
        (lambda: torch.empty(N, dtype=torch.int8).random_(), torch.int8, 63.5, 36.95),
        (lambda: torch.empty(N).random_(1, 3), torch.float, 1.5, 0.5),
        (lambda: torch.empty(N).exponential_(2), torch.float, 0.5, 0.5),
        (lambda: torch.empty(N).geometric_(0.5), torch.float, 2, 2**0.5),
        (lambda: torch.empty(N).log_normal_(0, 0.5).log(), torch.float, 0, 0.5),
        (lambda: torch.empty(N).cauchy_(1).sub(1).atan(), torch.float, 0, np.pi / 12**0.5),
        (lambda: torch.tensor([0.0, 1, 4]).multinomial(N, True), torch.long, 1.8, 0.4),
    ],
)
def test_moments(draw, dtype, mean, std):
    x = draw()
    assert (x.dtype, x.shape, x.requires_grad) == (dtype, (N,), False)
    assert x.double().mean().item() == pytest.approx(mean, abs=0.04 * std)
    assert x.double().std().item() == pytest.approx(std, rel=0.05)


def test_draws_without_replacement():
    assert sorted(torch.randperm(9).tolist()) == list(range(9))
    assert torch.multinomial(torch.ones(2, 5), 5).sort().values.tolist() == [list(range(5))] * 2


def test_generators_are_independent_and_can_be_restored():
    own = torch.Generator().manual_seed(1)
    torch.manual_seed(1)
    first = torch.rand(3, generator=own)
    assert torch.equal(torch.rand(3), first)
    state, twin = own.get_state(), pickle.loads(pickle.dumps(own))
    second = torch.rand(3, generator=own)
    assert not torch.equal(first, second)
    assert torch.equal(torch.rand(3, generator=own.set_state(state)), second)
    assert torch.equal(torch.rand(3, generator=twin), second)
    with torch.random.fork_rng():
        torch.rand(5)
    assert torch.equal(torch.rand(3), second)
    assert torch.initial_seed() == 1
