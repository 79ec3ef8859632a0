"""An array that grows by concatenation is appended to in place, and its older values stay right."""

import itertools

import numpy as np
import pytest

from jitloom import torch
from jitloom._engine.counters import COUNTERS
from jitloom._engine.runtime.flush import clear_plans

STEPS = 40


def rows(step, batch=2):
    return np.random.default_rng(step).normal(size=(batch, 2, 1, 16)).astype(np.float32)


def wanted(count):
    return np.concatenate([rows(step) for step in range(count)], 2)


def attend(cache, new):
    cache = torch.cat([cache, new * 1], 2)
    return cache, (cache * new).sum((2, 3))


def grown(step=attend, keep=lambda cache: None, count=STEPS):
    cache = torch.tensor(wanted(4))
    for number in range(4, count):
        cache, scores = step(cache, torch.tensor(rows(number)))
        expected = (wanted(number + 1) * rows(number)).sum((2, 3))
        np.testing.assert_allclose(scores.tolist(), expected, rtol=1e-4, atol=1e-4)
        keep(cache)
    return cache


def assert_holds(cache, expected):
    np.testing.assert_array_equal(np.array(cache.tolist(), np.float32), expected)


@pytest.mark.parametrize("convert", [lambda f: f, torch.compile], ids=["plain", "compiled"])
def test_a_cache_seldom_moves_and_older_ones_stay_right(convert):
    held, plans = [], []
    grown(convert(attend), lambda cache: (held.append(cache), plans.append(COUNTERS.plans)))
    assert len({cache._stored.memory.address for cache in held[4:]}) <= 6
    assert plans[2] == plans[-1]
    for cache in held:
        assert_holds(cache, wanted(cache.shape[2]))


def sharing_pair():
    held = []
    grown(keep=held.append, count=24)
    pairs = itertools.pairwise(held)
    return [pair for pair in pairs if pair[0]._stored.memory is pair[1]._stored.memory][-1]


def test_two_continuations_of_one_cache():
    old, new = sharing_pair()
    length, other = old.shape[2], torch.tensor(rows(99))
    branch, scores = attend(old, other)
    scores.tolist()
    assert_holds(branch, np.concatenate([wanted(length), rows(99)], 2))
    assert_holds(new, wanted(length + 1))


WRITES = {
    "op": lambda x: x.mul_(0),
    "item": lambda x: x.__setitem__((slice(None), slice(None), 0), 0),
    "numpy": lambda x: x.permute(2, 0, 1, 3).numpy().fill(0),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("side", [0, 1])
def test_a_write_to_one_leaves_the_other(write, side):
    pair = sharing_pair()
    write(pair[side])
    assert not np.array(pair[side].tolist())[:, :, 0].any()
    assert_holds(pair[1 - side], wanted(pair[1 - side].shape[2]))


def test_an_update_of_the_old_part_is_no_append():
    def step(cache, new):
        cache = torch.nn.functional.pad(cache, (0, 0, 0, 1))
        cache[:, :, -2:] = new
        return cache

    held = [torch.zeros(2, 2, 4, 16)]
    for number in range(8):
        held.append(step(held[-1], torch.tensor(rows(number))))
        held[-1].tolist()
    for number, cache in enumerate(held[1:]):
        assert_holds(cache[:, :, -1:], rows(number))


def test_a_vector_of_bytes_grows():
    tokens, held = torch.tensor([0, 1, 2], dtype=torch.uint8), []
    for number in range(3, 30):
        tokens = torch.cat([tokens, torch.tensor([number], dtype=torch.uint8)])
        held.append((tokens, tokens.tolist()))
    assert held[-1][0]._stored.memory is held[-2][0]._stored.memory
    assert all(x.tolist() == first == [*range(len(x))] for x, first in held)


@pytest.mark.parametrize("batch", [1, 2])
def test_a_decoder_plans_nothing_after_its_third_token(batch):
    """Its first caches are views, and in another layout than the later ones."""
    clear_plans()
    weights = [torch.full((64, 128), 0.01 * (n + 1)) for n in range(3)]
    x, caches, plans = torch.ones(batch, 5, 64), [None] * 3, []
    for _ in range(12):
        for n, weight in enumerate(weights):
            query, new = (x @ weight).unflatten(2, (2, 4, 16)).permute(2, 0, 3, 1, 4)
            caches[n] = keys = new if caches[n] is None else torch.cat([caches[n], new], 2)
            x = ((query @ keys.mT).softmax(-1) @ keys).transpose(1, 2).flatten(2).tanh()
        x = x[:, -1:] * 1
        x.tolist()
        plans.append(COUNTERS.plans)
    assert plans[3] == plans[-1]
