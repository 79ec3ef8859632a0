"""Graphs, arrays and runs far larger than the other tests can afford."""

import numpy as np
import pytest
from processes import finish, run, start

import jitloom as jt
import jitloom.torch

BEYOND_32_BITS = (1 << 31) + 4099


@pytest.mark.slow
def test_a_chain_of_200_000_ops_and_its_gradient():
    x = y = jt.array([1.0, 2.0])
    for _ in range(50_000):
        y = (y * 2 + 2) * 0.5 - x
    assert y.tolist() == [1, -49_998]
    assert jt.grad(y, x).tolist() == [-49_999] * 2
    del y  # and freeing it does not recurse


@pytest.mark.slow
def test_a_chain_of_200_000_ops_in_the_pytorch_front_end():
    code = """
import jitloom.torch as torch
x = y = torch.tensor([1.0, 2.0], requires_grad=True)
for _ in range(50_000):
    y = (y * 2 + 2) * 0.5 - x
y.sum().backward()
print(y.tolist(), x.grad.tolist())"""
    assert run(code) == "[1.0, -49998.0] [-49999.0, -49999.0]"


@pytest.mark.slow
def test_an_array_of_more_than_2_to_the_31_elements():
    """It takes 4 GiB."""
    last = BEYOND_32_BITS - 1
    x = (jt.index([BEYOND_32_BITS], 0, "int64").int8() & 63).sync()
    assert x[-3:].tolist() == [n % 64 for n in range(last - 2, last + 1)]
    assert x[jt.array([last, 5], "int64")].tolist() == [last % 64, 5]
    assert x.int64().sum().item() == BEYOND_32_BITS // 64 * 2016 + 3

    x[jt.array([last - 7], "int64")] = 127
    assert x.flip(0).sync()[7].item() == 127
    assert jitloom.torch.as_tensor(x).argmax().item() == last - 7

    rows = x[3:].reshape(-1, 2048)
    assert rows.max(1)[-2:].tolist() == [63, 127]
    assert rows.max(0)[-9:-7].tolist() == [(last - 8) % 64, 127]


@pytest.mark.parametrize(
    "positions",
    [
        lambda x: x.argmax(1),
        lambda x: x.argsort(1),
        lambda x: x.topk(1),
        lambda x: x.kthvalue(1),
        lambda x: jt.index(x, 1),
    ],
)
def test_positions_that_int32_cannot_hold_are_refused(positions):
    with pytest.raises(TypeError, match=f"below {BEYOND_32_BITS} as int32"):
        positions(jt.ones(1, 1).broadcast([2, BEYOND_32_BITS]))


@pytest.mark.slow
def test_a_product_of_more_than_2_to_the_31_elements():
    a, b = (np.arange(4 * n, dtype="f").reshape(n, 4) % 7 for n in (66_000, 33_000))
    signs = (jt.array(a) @ jt.array(b).transpose()).int8().sync()
    np.testing.assert_array_equal(signs[-2:].numpy(), (a[-2:] @ b.T).astype(np.int8))


@pytest.mark.slow
def test_a_sum_of_1e8_float32_values(rng):
    values = rng.random(100_000_000, np.float32)
    x, exact = jt.array(values), values.sum(dtype=np.float64)
    assert x.sum().item() == pytest.approx(exact, rel=2**-23)
    assert x.cumsum(0)[-1].item() == pytest.approx(exact, rel=2**-23)
    halves = values.reshape(-1, 2).sum(0, dtype=np.float64)
    np.testing.assert_allclose(x.reshape(-1, 2).sum(0).numpy(), halves, rtol=2**-22)


SOAK = """
import gc, resource, sys, numpy as np, jitloom as jt
from jitloom import nn

rng, marks = np.random.default_rng(0), []
embedding, head = nn.Embedding(20, 8), nn.Linear(8, 3)
optimizer = nn.Adam(embedding.parameters() + head.parameters(), 1e-3)
total = jt.zeros(1)
for step in range(1, 100_001):
    tokens = rng.integers(0, 20, rng.integers(1, 130, 2))
    features = embedding(jt.array(tokens)).tanh()
    logits = head(features.mean(1) + features[:, 0])
    loss = nn.cross_entropy_loss(logits, jt.array(tokens[:, 0] % 3))
    optimizer.step(loss)
    total += loss
    if step in (50_000, 100_000):
        gc.collect()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        marks.append((sys.getallocatedblocks(), peak, jt.stats().compiles))
print(*np.divide(marks[1], marks[0]), loss.item())
"""


@pytest.mark.slow
def test_memory_is_flat_over_100_000_steps_of_changing_shapes():
    """The caches have filled by half way."""
    print(printed := finish(start(SOAK), timeout=3600))
    objects, peak, compiles, loss = map(float, printed.split())
    assert max(objects, peak, compiles) < 1.1
    assert loss < 0.01
