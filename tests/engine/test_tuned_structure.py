"""What makes common layers fast, checked on the schedules, and their values."""

import numpy as np
import pytest

import jitloom as jt
from jitloom import nn
from jitloom._engine.backends.cpu.gemm import Gemm
from jitloom._engine.backends.cpu.host import instruction_set
from jitloom._engine.compiler.terms import Apply, Load, Predicate, terms_under
from jitloom._engine.runtime.flush import clear_plans

LANES = instruction_set().lanes


@pytest.fixture
def normal(rng):
    clear_plans()
    return lambda *shape: jt.array(rng.standard_normal(shape, np.float32))


def channels_last(normal, batch, channels, side):
    return normal(batch, side, side, channels).permute(0, 3, 1, 2)


def kernels(compute):
    """For `compute()`, whose results must be the reference device's."""
    with jt.flag_scope(device="reference"):
        expected = [each.numpy() for each in compute()]
    results = compute()
    found = jt.explain(*results).kernels
    jt.sync(results)
    for got, want in zip(results, expected, strict=True):
        np.testing.assert_allclose(got.numpy(), want, rtol=1e-4, atol=1e-5 * np.abs(want).max())
    return found


def schedules(compute):
    """Of a computation that needs no library call."""
    found = kernels(compute)
    assert [kernel.library_call for kernel in found] == [None] * len(found)
    return [kernel.schedule for kernel in found]


def ops(schedule):
    return [term.op.name for term in schedule.nest.terms if isinstance(term, Apply)]


def gathers(schedule):
    return any(isinstance(each, Load) for each in schedule.nest.strided_accesses)


def accumulators(schedule):
    return sum(len(sweep.accumulators) for sweep in schedule.nest.sweeps)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_depthwise_convolution_reads_whole_vectors_both_ways(stride, normal):
    x, weight = normal(2, 26, 26, 32), normal(32, 1, 3, 3)
    seed = channels_last(normal, 2, 32, 26 // stride)

    def both_ways():
        y = nn.conv2d(x.permute(0, 3, 1, 2), weight, stride=stride, padding=1, groups=32)
        return y, jt.grad(y * seed, x)

    multiplying = [each for each in schedules(both_ways) if "mul" in ops(each)]
    assert len(multiplying) >= 2
    assert not any(each.nest.strided_accesses for each in multiplying)


def test_a_custom_convolution_has_no_mask_in_its_loops(normal):
    x, weight, space = normal(1, 24, 16, 16), normal(16, 24, 3, 3), [1, 16, 24, 16, 16, 3, 3]

    def distances():
        windows = x.reindex(space, ["i0", "i2", "i3-1+i5", "i4-1+i6"])
        return [(windows - weight.broadcast(space, [0, 3, 4])).abs().sum([2, 5, 6])]

    _padding, *_, summing = found = schedules(distances)
    assert [each for each in found if accumulators(each)] == [summing]
    assert not any(term.mask for term in summing.nest.terms if isinstance(term, Load | Predicate))


def test_a_row_computes_each_exponential_once(normal):
    x, gate = normal(5, 64), normal(5, 64)

    def gated():
        y = x * nn.silu(gate)
        return [nn.softmax(y / (y * y).mean(-1, keepdims=True).sqrt(), -1)]

    (schedule,) = schedules(gated)
    exponentials = {t for t in schedule.nest.terms if isinstance(t, Apply) and t.op.name == "exp"}
    assert len(exponentials) == 2
    assert exponentials <= set(terms_under(each.term for each in schedule.cached))


def test_a_group_norm_fills_its_vectors_with_the_channels_last(normal):
    x, weight, bias = channels_last(normal, 2, 32, 24), normal(32), normal(32)
    found = schedules(lambda: [nn.group_norm(x, 8, weight, bias)])
    long_loops = [each for each in found if each.nest.reduction_length >= 576 or each is found[-1]]
    assert len(long_loops) == 3
    assert not any(each.has_tail or each.nest.strided_accesses for each in long_loops)


def test_upsampling_keeps_the_channels_last(normal):
    x = channels_last(normal, 2, 16, 8)
    for mode in ("nearest", "bilinear"):
        found = schedules(lambda mode=mode: [nn.interpolate(x, scale_factor=2, mode=mode) * 2])
        assert not found[-1].nest.strided_accesses


def test_a_table_of_sines_is_made_once_for_all_heads(normal):
    x, positions, rates = normal(6, 32, 16), normal(32, 1), normal(16)
    table, product = schedules(lambda: [x * (positions * rates).sin()])
    assert ("sin" in ops(table), "sin" in ops(product)) == (True, False)


def test_the_weight_gradients_of_an_unrolled_loop_are_one_product(normal):
    start, weight = normal(4, 24), normal(24, 24) / 5

    def through_time(steps):
        h = start
        for _ in range(steps):
            h = (h @ weight).tanh()
        return [jt.grad(h, weight)]

    for steps in (6, 70):
        found = kernels(lambda steps=steps: through_time(steps))
        assert steps < sum(isinstance(k.library_call, Gemm) for k in found) <= 2 * steps + 3


def test_a_weights_update_after_flattening_needs_no_transposition(normal):
    x, weight, seed = channels_last(normal, 8, 16, 4), normal(40, 256), normal(8, 40)
    grad = jt.grad(nn.linear(x.flatten(1), weight) * seed, weight).sync()
    assert grad._stored.order == (0, 1)
    np.testing.assert_allclose(grad.numpy(), seed.numpy().T @ x.numpy().reshape(8, -1), atol=1e-5)


@pytest.mark.parametrize("rows", [7, 13, 53])
def test_rows_that_no_block_divides_still_share_their_loads(rows, normal):
    matrix, vector = normal(rows, 4096), normal(4096)
    (schedule,) = schedules(lambda: [matrix @ vector])
    assert schedule.blocked_rows == accumulators(schedule) >= 7


def test_the_gradients_of_a_loops_slices_each_touch_only_their_slice(normal):
    inputs, weight = normal(40, 4, 16), normal(16, 16)

    def through_slices():
        return [jt.grad(sum((row @ weight).tanh() for row in inputs.unbind(0)), inputs)]

    assert all(ops(k.schedule).count("where") <= 1 for k in kernels(through_slices) if k.schedule)


@pytest.mark.parametrize(
    ("channels", "filters", "taps", "groups"),
    [(16, 96, 1, 1), (1152 // LANES, 3 * LANES, 1, 1), (3, 32, 3, 1), (32, 32, 3, 2)],
)
def test_a_small_weight_meets_many_rows_in_one_nest(channels, filters, taps, groups, normal):
    x, bias = channels_last(normal, 1, channels, 37), normal(filters)
    weight = normal(filters, channels // groups, taps, taps)
    found = schedules(lambda: [nn.relu6(nn.conv2d(x, weight, bias, 1, taps // 2, groups=groups))])
    assert "minimum" in ops(found[-1])
    assert not found[-1].float64_sums
    assert accumulators(found[-1]) >= 8
    assert not found[-1].nest.strided_accesses


def test_a_window_has_no_masks_away_from_the_edges(normal):
    x, weight = channels_last(normal, 8, 32, 29), normal(32, 1, 3, 3)
    *_, schedule = schedules(lambda: [nn.conv2d(x, weight, padding=1, groups=32)])
    conditions = {condition for load in schedule.nest.loads for condition in load.mask}
    assert conditions
    assert conditions <= schedule.interior.implied


@pytest.mark.parametrize(("side", "stride"), [(4, 1), (8, 2), (48, 1)])
def test_the_gradients_of_a_wide_depthwise_filter_stay_in_vectors(side, stride, normal):
    x, weight = normal(4, side, side, 32), normal(32, 1, 5, 5)
    seed = channels_last(normal, 4, 32, side // stride)

    def backward():
        y = nn.conv2d(x.permute(0, 3, 1, 2), weight, stride=stride, padding=2, groups=32)
        return jt.grad(y * seed, [x, weight])

    reducing = [each for each in schedules(backward) if accumulators(each)]
    assert not any(each.float64_sums for each in reducing)
    assert not any(gathers(each) for each in reducing if "mul" in ops(each))


def test_a_gathered_table_is_looked_up_once_for_all_windows(normal, rng):
    scores, table, at = normal(8, 16, 16), normal(31), jt.array(rng.integers(0, 31, (16, 16)))
    assert not schedules(lambda: [nn.softmax(scores + table[at], -1)])[-1].nest.strided_accesses


def test_the_gradient_of_upsampling_keeps_the_channels_last(normal):
    x, seed = normal(2, 8, 8, 16), channels_last(normal, 2, 16, 16)

    def backward():
        y = nn.interpolate(x.permute(0, 3, 1, 2), scale_factor=2, mode="bilinear")
        return [jt.grad(y * seed, x)]

    assert not any(map(gathers, schedules(backward)))


@pytest.mark.parametrize(("filters", "groups"), [(3, 1), (64, 16)])
def test_a_convolution_of_few_filters_wastes_no_tile(filters, groups, normal):
    x, weight = channels_last(normal, 2, 64, 24), normal(filters, 64 // groups, 3, 3)
    seed = channels_last(normal, 2, filters, 24)

    def with_gradient():
        y = nn.conv2d(x, weight, padding=1, groups=groups)
        return y, jt.grad(y * seed, weight)

    assert not any(kernel.library_call for kernel in kernels(with_gradient))


def test_work_on_doubles_keeps_its_vectors_in_one_register(normal):
    x = normal(9, 50).float64().sync()
    half = max(LANES // 2, 4)
    (schedule,) = schedules(lambda: [nn.softmax(x, 1)])
    assert schedule.lanes == schedule.step == half


def test_a_scatter_within_rows_takes_one_row_at_a_time(normal):
    x, seed = normal(3, 8, 16, 16), normal(3, 8, 20, 20)
    *_, schedule = schedules(lambda: [jt.grad(nn.pad(x, [2] * 4, "reflect") * seed, x)])
    assert schedule.nest.base
    assert schedule.nest.vector in schedule.nest.inner


def test_an_epilogue_leaves_a_transposition_to_a_nest_of_its_own(normal):
    a, b, other = normal(160, 40), normal(40, 136), normal(136, 160)
    found = kernels(lambda: [(other + (a @ b).transpose()).tanh(), (a @ b * 2).tanh()])
    nests = [each.schedule for each in found if each.schedule]
    assert any(each.epilogue_of for each in nests)
    assert all(set(each.nest.strided_accesses) == set(each.transposed) for each in nests)


@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 1)])
def test_each_split_of_a_sum_has_work_when_its_first_axis_is_short(axes, normal):
    x, scale = normal(3, 2048, 48), normal(3, 1, 1)
    first, *_ = schedules(lambda: [(x * scale).abs().sum(axes)])
    assert first.nest.splits > 3
    assert first.nest.inner[0].extent > first.split_length * (first.nest.splits * 7 // 8 - 1)
    assert not first.nest.strided_accesses


def test_a_loss_after_a_group_norm_reads_whole_vectors(normal):
    x, weight, bias = channels_last(normal, 2, 32, 24), normal(32), normal(32)
    found = schedules(lambda: [nn.group_norm(x, 8, weight, bias).abs().sum()])
    large = [each for each in found if each.nest.points >= x.numel() // 8]
    assert len(large) == 3
    assert not any(each.has_tail or each.nest.strided_accesses for each in large)


def test_a_narrow_pointwise_convolution_keeps_the_channels_first(normal):
    x, weight, skip = normal(3, 20, 24, 24), normal(LANES + 3, 20, 1, 1), normal(3, 1, 24, 24)
    other = normal(3, LANES + 3, 24, 24)
    found = kernels(lambda: [(other + nn.conv2d(x, weight) * skip).tanh()])
    (kernel,) = (each for each in found if each.schedule)
    assert kernel.schedule.epilogue_of
    assert not kernel.schedule.nest.strided_accesses


def test_a_batch_that_is_innermost_in_memory_fills_the_vectors(normal):
    x, weight = normal(8, 20, 6, 8), normal(20, 24, 6, 8)
    (schedule,) = schedules(lambda: [jt.einsum("bixy,ioxy->boxy", x, weight)])
    assert schedule.nest.vector.extent == 48
    assert not schedule.nest.strided_accesses


@pytest.mark.parametrize("filters", [LANES, 2 * LANES])
def test_the_gradient_of_a_few_filters_is_a_tile_that_packs_nothing(filters, normal):
    x, weight = normal(3, 5, 40, 40), normal(filters, 5, 5, 5)
    seed = channels_last(normal, 3, filters, 40)
    found = schedules(lambda: [jt.grad(nn.conv2d(x, weight, padding=2) * seed, weight)])
    (tile,) = (each for each in found if each.is_tile)
    assert accumulators(tile) >= 5
    assert not tile.float64_sums
    assert not tile.nest.strided_accesses
