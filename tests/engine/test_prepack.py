"""A weight's packed form takes the place of its plain bytes, and nothing else shows it."""

import copy
import ctypes
import pickle

import numpy as np
import pytest
from library_calls import library_calls

import jitloom as jt
from jitloom import nn, torch
from jitloom._engine.backends.cpu import prepack
from jitloom._engine.backends.memory import HOST_POOL


def is_packed(weight):
    return type(weight._storage.stored.memory) is prepack.PackedMemory


def small_integers(rng, *shape):
    return rng.integers(-3, 4, shape).astype(np.float32)


def check_product(weight, elements, rows=20, times=1):
    x = small_integers(np.random.default_rng(rows), rows, elements.shape[1])
    for _ in range(times):
        with torch.no_grad():
            found = torch.tensor(x).to(weight.dtype) @ weight.T
        assert torch.equal(found, torch.tensor(x @ elements.T).to(weight.dtype))


@pytest.fixture
def elements(rng):
    return small_integers(rng, 250, 301)


@pytest.fixture
def weight(elements):
    check_product(weight := torch.nn.Parameter(torch.tensor(elements)), elements, times=2)
    assert is_packed(weight)
    return weight


def test_a_weight_is_held_once_for_any_number_of_rows(rng):
    arrays = [small_integers(rng, 320, 301) for _ in range(3)]
    weights, used = list(map(torch.tensor, arrays)), []
    for rows in 20, 1, 2, 7, 20, 1:
        x = small_integers(rng, rows, 301)
        found = sum(torch.tensor(x) @ weight.T for weight in weights).tolist()
        np.testing.assert_array_equal(found, x @ sum(arrays).T)
        used.append(HOST_POOL.used_bytes)
        assert list(map(is_packed, weights)) == [len(used) > 1] * 3
    assert used[-1] - used[0] < weights[0].nbytes / 2


def test_a_lone_matrix_times_a_vector_is_not_packed(elements):
    matrix, vector = jt.array(elements), jt.array(elements[:1].T)
    assert not library_calls(matrix @ vector)


def test_a_streamed_weight_gives_the_same_bits_packed_or_not(rng):
    elements = rng.standard_normal((150, 333), np.float32)
    for rows in 2, 5, 13, 24, 25, 31, 265, 600:
        x, weight = rng.standard_normal((rows, 333), np.float32), torch.tensor(elements)
        first, second = ((torch.tensor(x) @ weight.T).numpy() for _ in range(2))
        assert is_packed(weight)
        np.testing.assert_array_equal(first, second)
        np.testing.assert_allclose(first, x @ elements.T, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_dtypes_come_back_too(dtype, elements):
    check_product(weight := torch.tensor(elements).to(dtype), elements, times=3)
    np.testing.assert_array_equal(weight.float().numpy(), elements)


@pytest.mark.parametrize(("stride", "call"), [(2, "Gemm"), (1, "Winograd")])
def test_a_convolutions_filters_come_back(stride, call, rng):
    filters = small_integers(rng, 130, 90, 3, 3)
    weight, x = (
        torch.tensor(filters),
        torch.ones(1, 90, 14, 14).to(memory_format=torch.channels_last),
    )
    for _ in range(3):
        found = torch.nn.functional.conv2d(x, weight, stride=stride)
        assert call in library_calls(found.as_var())
        np.testing.assert_allclose(found.numpy()[0, :, 1, 1], filters.sum((1, 2, 3)), atol=1e-3)
    assert is_packed(weight)
    np.testing.assert_array_equal(weight.numpy(), filters)


def at_address(weight):
    floats = (ctypes.c_float * weight.numel()).from_address(weight.data_ptr())
    return np.asarray(floats).reshape(weight.shape)


READS = {
    "numpy": lambda w: w.detach().numpy(),
    "a kernel": lambda w: (w + 0).detach(),
    "rows": lambda w: [row.tolist() for row in w.detach()],
    "a tied embedding": lambda w: torch.nn.functional.embedding(torch.arange(250), w).detach(),
    "pickle": lambda w: pickle.loads(pickle.dumps(w)).detach(),
    "deepcopy": lambda w: copy.deepcopy(w).detach(),
    "data_ptr": at_address,
}


@pytest.mark.parametrize("way", READS)
def test_every_read_gets_the_plain_elements(way, weight, elements):
    np.testing.assert_array_equal(np.asarray(READS[way](weight)), elements)
    check_product(weight, elements, times=3)


WRITES = {
    "in place": lambda w: w.data.add_(1),
    "numpy": lambda w: w.detach().numpy().__iadd__(1),
    "data_ptr": lambda w: at_address(w).__iadd__(1),
    "a step": lambda w: (
        (-(torch.ones(1, 301) @ w.T).sum()).backward(),
        torch.optim.SGD([w], 1.0).step(),
        w.grad.zero_(),
    ),
}


@pytest.mark.parametrize("way", WRITES)
def test_every_write_reaches_the_next_product(way, weight, elements):
    for step in 1, 2:
        WRITES[way](weight)
        check_product(weight, elements + step, times=5)


def test_a_known_address_keeps_its_elements(weight, elements):
    seen = at_address(weight)
    check_product(weight, elements, times=20)
    assert not is_packed(weight)
    np.testing.assert_array_equal(seen, elements)


def test_a_weight_that_is_also_read_plain_is_seldom_unpacked(weight, elements):
    unpacks = 0
    for _ in range(10):
        unpacks += is_packed(weight)
        assert weight.sum().item() == elements.sum()
        check_product(weight, elements, times=2)
    assert unpacks == 1


def test_copies_keep_within_their_budget(monkeypatch, rng):
    monkeypatch.setattr(prepack, "MIN_COPIES_BYTES", 150_000)
    monkeypatch.setattr(prepack, "COPIES_SHARE", 1 << 40)
    layers = [nn.Linear(200, 128, bias=False) for _ in range(4)]
    x = jt.array(small_integers(rng, 40, 200))
    jt.gc()

    def used_after_a_run():
        for layer in layers:
            np.testing.assert_allclose(
                layer(x).numpy(), x.numpy() @ layer.weight.numpy().T, atol=1e-4
            )
        return HOST_POOL.used_bytes

    first, *_, last = [used_after_a_run() for _ in range(5)]
    assert layers[0].weight.nbytes <= last - first < 150_000


def test_an_image_is_not_taken_for_a_weight(rng):
    image, weight = (jt.array(small_integers(rng, *s)) for s in [(1, 32, 40, 40), (24, 32, 1, 1)])
    assert library_calls(nn.conv2d(image, weight), device="cpu") == {"Gemm": 1}
