import numpy as np
import pytest
import torch
from stable_baselines3 import PPO, SAC


@pytest.mark.parametrize(
    ("kind", "task", "options"),
    [
        (PPO, "CartPole-v1", {"n_steps": 16, "n_epochs": 1}),
        (SAC, "Pendulum-v1", {"learning_starts": 12, "buffer_size": 32}),
    ],
    ids=["PPO", "SAC"],
)
def test_an_agent_acts_learns_and_is_saved(pytorch, rng, kind, task, options):
    agent = kind("MlpPolicy", task, batch_size=8, policy_kwargs={"net_arch": [8]}, **options)
    pytorch.copy_weights(agent.policy)
    seen = rng.normal(size=(4, *agent.observation_space.shape)).astype(np.float32)
    pytorch.check(agent.predict(seen, deterministic=True)[0])
    before = agent.policy.parameters_to_vector()
    agent.learn(16).save("agent")  # on draws of its own, which differ
    after = kind.load("agent").policy.parameters_to_vector()
    np.testing.assert_array_equal(after, agent.policy.parameters_to_vector())
    assert 0 < np.abs(after - before).max() < 0.01


def test_a_policys_loss_and_its_gradients(pytorch, rng):
    policy = pytorch.copy_weights(PPO("MlpPolicy", "Pendulum-v1").policy)
    seen, actions = (torch.tensor(rng.normal(size=(4, n)), dtype=torch.float32) for n in (3, 1))
    measures = policy.evaluate_actions(seen, actions)
    sum(each.mean() for each in measures).backward()
    pytorch.check([measures, [p.grad for p in policy.parameters()]])
