import pyro
import pytest
import torch
from pyro import distributions as d
from pyro import infer
from pyro.infer.autoguide import AutoDelta, AutoNormal

DATA = torch.tensor([1.2, 0.7, 1.9, 1.4, -2.0, -1.6])


@pytest.fixture(autouse=True)
def _no_parameters():
    pyro.clear_param_store()


def location_and_spread():
    centre, spread = pyro.sample("centre", d.Normal(0, 3)), pyro.sample("spread", d.LogNormal(0, 1))
    with pyro.plate("data", 4):
        pyro.sample("seen", d.Normal(centre, spread), obs=DATA[:4])


@infer.config_enumerate
def mixture():
    weights = pyro.sample("weights", d.Dirichlet(torch.full((2,), 2.0)))
    centres = pyro.sample("centres", d.Normal(torch.tensor([-1.0, 1]), 2).to_event(1))
    with pyro.plate("data", len(DATA)):
        which = pyro.sample("which", d.Categorical(weights))
        pyro.sample("seen", d.Normal(centres[which], 0.5), obs=DATA)


def test_the_mode_of_a_mixture_by_enumeration(pytorch):
    guide = AutoDelta(pyro.poutine.block(mixture, hide=["which"]), infer.autoguide.init_to_mean)
    objective = infer.TraceEnum_ELBO(max_plate_nesting=1)
    svi = infer.SVI(mixture, guide, pyro.optim.ClippedAdam({"lr": 0.1}), objective)
    pytorch.check([[svi.step() for _ in range(3)], guide.median()])


def test_variational_inference_nears_the_posterior():
    guide = AutoNormal(location_and_spread)
    svi = infer.SVI(location_and_spread, guide, pyro.optim.Adam({"lr": 0.1}), infer.Trace_ELBO())
    for _ in range(60):
        svi.step()
    draws = infer.Predictive(location_and_spread, guide=guide, num_samples=20, parallel=True)()
    assert abs(draws["centre"].mean() - 1.3) < 0.5


def test_hamiltonian_monte_carlo_nears_the_posterior():
    sampler = infer.NUTS(location_and_spread, max_tree_depth=3)
    chain = infer.MCMC(sampler, num_samples=30, warmup_steps=25, disable_progbar=True)
    chain.run()
    assert abs(chain.get_samples()["centre"].median() - 1.3) < 0.5
    assert chain.diagnostics()["centre"]["n_eff"] > 1
