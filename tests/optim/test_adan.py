import numpy as np
import pytest

import jitloom as jt


@pytest.mark.parametrize(("decay", "limit"), [(0, 0), (0.3, 0.5)])
def test_the_steps_follow_the_papers_algorithm(decay, limit, device, rng):
    want, betas = rng.standard_normal(5), np.array([0.9, 0.8, 0.95])
    x = jt.array(want)
    optimizer = jt.nn.Adan([x], 0.1, tuple(betas), 1e-3, decay, limit)
    averages, previous = np.zeros((3, 5)), 0
    for step in range(1, 5):
        optimizer.step(x**3 / 3)
        grad = want**2 * (min(limit / np.linalg.norm(want**2), 1) if limit else 1)
        news = [grad, grad - previous, (grad + betas[1] * (grad - previous)) ** 2]
        averages, previous = averages + (1 - betas[:, None]) * (news - averages), grad
        mean, trend, square = averages / (1 - betas[:, None] ** step)
        want = (want - 0.1 * (mean + betas[1] * trend) / (square**0.5 + 1e-3)) / (1 + 0.1 * decay)
    np.testing.assert_allclose(x.numpy(), want, 0, 1e-5)


def test_bad_betas():
    with pytest.raises(ValueError, match="three betas"):
        jt.optim.Adan([jt.ones(1)], betas=(0.9, 0.99))
