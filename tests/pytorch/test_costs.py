"""What views and writes cost, counted in kernels, plans and bytes."""

import numpy as np
import pytest

import jitloom as jt
import jitloom.torch as torch
from jitloom._engine.ir.call import CALLS
from jitloom._engine.runtime.value import reachable


def test_a_view_that_is_only_read_records_what_a_var_would():
    def ops(x):
        y = x.reshape(2, 4, 3, 2).permute(0, 2, 1, 3)[:, 1:]
        return [value.call.op for value in reachable([y._tracked()[0]])]

    assert ops(torch.tensor([[1.0] * 24] * 2)) == ops(jt.array([[1.0] * 24] * 2))


def directly(cache, step, row):
    cache[:, step] = row


def through_a_slice(cache, step, row):
    cache.narrow(1, step, 1).copy_(row[:, None])


def through_a_transpose(cache, step, row):
    cache.transpose(0, 1)[step] = row


@pytest.mark.parametrize("write", [directly, through_a_slice, through_a_transpose])
def test_decoding_into_a_cache_settles_down(write, device):
    cache, row, counts = torch.zeros(2, 512, 8), torch.ones(2, 8), []
    for step in range(30):
        write(cache, step, row * step)
        assert cache[:, : step + 1].sum().item() == 8 * step * (step + 1)
        stats, pending = jt.stats(), reachable([cache._stored])
        counts.append(
            (stats.traces, stats.plans, cache._stored.device.pool.used_bytes, len(pending))
        )
    assert counts[-1] == counts[12]


def test_a_checkpoint_lowers_the_peak_of_memory(device):
    def peak(call):
        w, x = torch.full((128, 128), 0.01, requires_grad=True), torch.rand(512, 128)

        def block(x):
            for _ in range(4):
                x = (x @ w).tanh()
            return x

        for _ in range(8):
            x = call(block, x)
        x.sum().backward()
        return jt.explain(w.grad.as_var()).temporary_bytes

    assert peak(torch.utils.checkpoint.checkpoint) < 0.6 * peak(lambda block, x: block(x))


def test_rows_that_are_only_batched_are_never_recorded():
    data = torch.tensor(np.arange(400.0).reshape(100, 4))
    calls, flushes = len(CALLS), jt.stats().flushes
    rows = [data[n].view(2, 2).T for n in range(50, 90)]
    batch = torch.utils.data.default_collate(rows)
    assert batch[-1].tolist() == rows[-1].tolist() == [[356, 358], [357, 359]]
    assert (len(CALLS), jt.stats().flushes) == (calls, flushes)


@pytest.mark.usefixtures("on_reference")
def test_statistics_are_traced_for_no_further_size():
    counts = []
    for rows in range(20, 26):
        array = np.random.default_rng(rows).normal(size=(rows, rows - 3))
        x = torch.tensor(array)
        np.testing.assert_allclose(x.quantile(0.3, 1).numpy(), np.quantile(array, 0.3, 1))
        np.testing.assert_allclose(x.median().item(), np.quantile(array, 0.5, method="lower"))
        np.testing.assert_allclose(x.cov().numpy(), np.cov(array))
        np.testing.assert_allclose(x.corrcoef().numpy(), np.corrcoef(array))
        np.testing.assert_allclose(torch.trapezoid(x).numpy(), np.trapezoid(array))
        np.testing.assert_allclose(
            torch.hann_window(rows, False).numpy(), np.hanning(rows), 0, 1e-7
        )
        counts.append(jt.stats().traces)
    assert counts[-1] == counts[2]


@pytest.mark.usefixtures("on_reference")
def test_compiled_code_is_traced_for_no_further_length():
    def step(x):
        batch, length, _ = x.shape
        heads = x.view(batch, length, 2, -1).expand(3, -1, -1, -1, -1).to(torch.double)
        y = torch.baddbmm(x, x @ x.mT, x).relu_().take_along_dim(x.argsort(1), 1)
        turned = torch.view_as_complex(x.view(batch, length, 2, 2)) * 1j
        return heads.sum() + y.sum() + turned.real.sum() + x.new_ones(length).sum()

    compiled = torch.compile(step)
    for length in range(5, 10):
        x = torch.rand(2, length, 4)
        torch.testing.assert_close(compiled(x), step(x))
    assert (compiled.trace_count, compiled.fallback_count) == (2, 0)


def _work():
    stats = jt.stats()
    return stats.flushes, stats.plans


@pytest.mark.usefixtures("on_reference")
def test_a_filtering_loop_flushes_once_a_round_and_settles_on_one_plan():
    def survivors(library):
        points = library.tensor(np.random.default_rng(0).random((60, 4)))
        order, kept, counts = library.arange(60), [], []
        while len(order) > 3:
            kept.append(order[0].item())
            rest = order[1:]
            order = rest[(points[kept[-1], :2] - points[rest, :2]).abs().sum(1) > 0.15]
            counts.append(_work())
        return kept, counts

    kept, counts = survivors(torch)
    assert kept == survivors(pytest.importorskip("torch"))[0]
    assert counts[-1] == (counts[5][0] + len(counts) - 6, counts[5][1])


@pytest.mark.usefixtures("on_reference")
@pytest.mark.parametrize("tensor", [torch.tensor, jt.array])
def test_slices_of_a_computed_array_are_read_without_a_plan(tensor):
    array = np.arange(60, dtype=np.float32).reshape(3, 4, 5)
    x = tensor(array).requires_grad_() if tensor is torch.tensor else tensor(array)
    y = x * 2
    assert y[0, 0, 0].item() == 0
    before = _work()
    assert [y[n][1][n].item() for n in range(3)] == [10, 52, 94]
    assert y[1:, None, -1, ::2].tolist() == (array * 2)[1:, None, -1, ::2].tolist()
    if tensor is jt.array:
        assert y[::-1, 0, 2::-1].tolist() == (array * 2)[::-1, 0, 2::-1].tolist()
        assert y[0, 0, 3][0].item() == 6
    assert _work() == before


@pytest.mark.usefixtures("on_reference")
@pytest.mark.parametrize(
    "subscript",
    [
        lambda i: i,
        lambda i: (1, slice(None), i),
        lambda i: (None, slice(1, None), i[:, None], 2),
        lambda i: (..., i[:0]),
        lambda i: i > 0,
        lambda i: (slice(None), (i[:, None] + torch.arange(5)).remainder(2) > 0),
        lambda i: i[:, None] >= i,
    ],
)
def test_a_subscript_on_the_host_agrees_with_the_recorded_one(subscript):
    array = np.arange(45.0).reshape(3, 3, 5)
    for layout in (lambda x: x), (lambda x: x.transpose(0, 1)):
        plain, tracked = [layout(torch.tensor(array, requires_grad=r)) for r in (False, True)]
        key = subscript(torch.tensor([2, -1, 0]))
        assert plain[key].tolist() == tracked[key].tolist()
        assert plain[key].stride() == tracked[key].stride()
    with pytest.raises(IndexError, match="out of range"):
        plain[torch.tensor([3])]


@pytest.mark.usefixtures("on_reference")
def test_a_distribution_checks_computed_operands_without_a_flush():
    normal, categorical = torch.distributions.Normal, torch.distributions.Categorical
    loc, scale = torch.tensor([[0.0, 1.0]] * 3), torch.tensor([1.0, 2.0])
    choice, before = categorical(logits=loc), _work()[0]
    normal(loc, scale).log_prob(scale)
    choice.log_prob(torch.tensor([1, 0, 1]))
    assert _work()[0] == before
    normal(loc + 1, scale * 2)
    assert _work()[0] == before + 1
    for bad in (loc, scale - 1), (torch.tensor([1.0, np.nan, 0.0]), 1.0):
        with pytest.raises(ValueError, match="Normal needs"):
            normal(*bad)
    for positions in [2], [-1], [0.5]:
        with pytest.raises(ValueError, match="Categorical needs"):
            choice.log_prob(torch.tensor(positions))
