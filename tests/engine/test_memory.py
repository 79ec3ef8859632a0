"""Memory stays flat, and a buffer is overwritten only when nothing can reach it."""

import gc
import weakref

import numpy as np
import pytest
from library_calls import library_calls
from processes import run

import jitloom as jt
from jitloom import nn
from jitloom._engine.backends import device_named
from jitloom._engine.backends.memory import Block, Pool
from jitloom._engine.runtime import flush, regions
from jitloom._engine.tensor import flushing
from jitloom._engine.tensor.tape import ancestry


def footprint(device):
    jt.clean_graph()  # or the count would depend on how long ago the history was pruned
    gc.collect()
    pool = device_named(device).pool
    return len(gc.get_objects()), pool.used_bytes + pool.idle_bytes


@pytest.mark.parametrize("adds_before_step", [False, True])
def test_memory_is_flat_over_2000_steps(adds_before_step, rng, device):
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm(16), nn.ReLU(), nn.Linear(16, 3))
    optimizer = nn.Adam(model.parameters(), 1e-3)
    x, labels = jt.array(rng.standard_normal((8, 8))), jt.array(rng.integers(0, 3, 8))
    total, marks, history = jt.zeros(1), [], []
    for step in range(2001):
        loss = nn.cross_entropy_loss(model(x), labels)
        if adds_before_step:
            total += loss
        optimizer.step(loss)
        if not adds_before_step:
            total += loss
        if step % 20 == 0:
            history.append(len(ancestry([total._grad_fn])))
        if step in (100, 2000):
            marks.append(footprint(device))
    objects, nbytes = np.diff(marks, axis=0)[0]
    assert objects < 500
    assert nbytes < 32 * 1024
    assert max(history[50:]) < 1.25 * max(history[:50])
    assert 0 < total.item() < 2000


def test_an_update_by_hand_does_not_keep_earlier_steps_alive(rng, device):
    weight, alive = jt.array(rng.standard_normal((4, 4))), []
    for step in range(40):
        loss = (jt.array(rng.standard_normal((8, 4))) @ weight).tanh().sum()
        grad = jt.grad(loss, weight)
        weight -= grad * 0.01
        loss.sync()
        if step in (10, 39):
            alive.append(jt.liveness_info())
    assert alive[0] == alive[1]


def test_a_loop_that_never_reads_keeps_a_bounded_graph(device):
    with jt.no_grad():
        x = jt.array([0.0, 1.0])
        for _ in range(20_000):
            x = x + 1
        assert sum(len(kernel.ops) for kernel in jt.explain(x).kernels) <= 4096
    assert x.tolist() == [20_000, 20_001]


def test_the_pieces_of_a_loop_that_never_reads_share_a_plan(monkeypatch):
    monkeypatch.setattr(flushing, "BUDGET", 100)
    jt.sync_all()
    x, counts = jt.array([0.0, 1.0]), []
    for step in range(400):
        x = ((x + 1).abs() * 0.5).tanh().sin().exp() - 1
        if step in (100, 399):
            counts.append(jt.stats())
    spent = counts[1] - counts[0]
    assert (spent.plans, spent.flushes > 10) == (0, True)


def test_a_long_chain_and_its_gradient(device):
    x = y = jt.array([1.0, 2.0])
    for _ in range(10_000):
        y = y * 1.0 + 1
    assert (y.tolist(), jt.grad(y, x).tolist()) == ([10_001, 10_002], [1, 1])


def test_a_long_graph_that_cannot_be_divided_is_flushed_whole(monkeypatch, device):
    monkeypatch.setattr(regions, "MAX_CALLS", 8)
    monkeypatch.setattr(flush, "MIN_CALLS", 8)
    x = jt.array(np.arange(20))
    assert jt.concat([x[n] for n in reversed(range(20))]).tolist() == list(range(20))[::-1]


def test_an_optimiser_updates_in_place(rng, device):
    layer = nn.Linear(64, 64, bias=False)
    optimizer = nn.Adam(layer.parameters(), 1e-3)
    x = jt.array(rng.standard_normal((32, 64)))

    def addresses():
        group = optimizer.param_groups[0]
        return {group[key][0]._stored.memory.address for key in ("params", "m", "values")}

    optimizer.step(layer(x).sqr().sum())
    before = addresses()
    optimizer.step(layer(x).sqr().sum())
    assert addresses() == before


@pytest.mark.parametrize(
    "keep", [lambda p: p.clone(), lambda p: p.detach(), lambda p: p.reshape(-1), lambda p: p + 0]
)
def test_an_old_value_that_is_still_reachable_survives_the_update(keep, device):
    weight = jt.array(np.arange(64, dtype=np.float32).reshape(8, 8))
    kept = keep(weight)
    nn.SGD([weight], 1.0).step(weight.sum())
    np.testing.assert_array_equal(kept.numpy().ravel(), np.arange(64))
    np.testing.assert_array_equal(weight.numpy().ravel(), np.arange(64) - 1)


def test_an_input_that_only_the_tape_reaches_survives_a_flush(device):
    scale = jt.array([2.0] * 4)
    y = (jt.array([1.0, 2.0, 3.0, 4.0]).stop_grad() + 1) * scale
    y.sync()
    assert jt.grad(y, scale).tolist() == [2, 3, 4, 5]


def test_an_input_that_only_an_unread_output_needs_survives_a_flush(device):
    values, positions = jt.array([[3.0], [1.0]]).stop_grad().argmax(1)[::-1]
    doubled = values * 2
    del values
    assert (doubled.tolist(), positions.tolist()) == ([6, 2], [0, 0])


def test_activations_that_were_recomputed_once_are_saved_from_then_on(rng):
    x, a, b = (jt.array(rng.standard_normal((24, 24))) for _ in range(3))

    def matmuls_in_backward():
        loss = ((x @ a).tanh() @ b).sum().sync()
        grad = jt.grad(loss, b)
        count = library_calls(grad)["Gemm"]
        grad.sync()
        return count

    assert [matmuls_in_backward() for _ in range(3)] == [2, 1, 1]


def test_gradients_that_are_read_one_by_one_do_not_each_repeat_the_model(rng):
    model = nn.Sequential(*[each for _ in range(5) for each in (nn.Linear(24, 24), nn.Tanh())])
    x = jt.array(rng.standard_normal((24, 24), np.float32))
    jt.sync(model.parameters())

    def matmuls():
        count = 0
        for grad in jt.grad(model(x).sum(), model.parameters()):
            count += library_calls(grad)["Gemm"]
            grad.sync()
        return count

    first, second = matmuls(), matmuls()
    assert (first <= 2 * second, second) == (True, 5 + 4 + 5)


def test_an_impossible_allocation_raises_and_leaves_the_process_usable(device):
    with pytest.raises(jt.OutOfMemoryError, match="cannot allocate"):
        jt.ones(1 << 30, 1 << 25).sync()
    assert jt.ones(3).sum().item() == 3


def test_changing_sizes_reuse_the_idle_blocks(rng):
    acquired = []
    pool = Pool(
        "test", lambda size: acquired.append(size) or Block(len(acquired), size, None), 1 << 40
    )
    for _ in range(200):
        size = int(rng.integers(3 << 20, 6 << 20))
        held = [pool.allocate(size) for _ in range(4)]
        assert all(size <= each.block.capacity <= 2.25 * size for each in held)
        del held
    assert len(acquired) < 60


def test_the_cycle_collector_waits_for_the_end_of_a_models_call():
    usual, started = gc.get_threshold(), []

    def chain(x):
        gc.callbacks.append(lambda phase, _: started.append(phase))
        y = x
        for _ in range(1000):
            y = y * 0.5 + x
        gc.callbacks.pop()
        return y

    with jt.flag_scope(device="reference"):
        x = jt.ones(3).sync()
        y = jt.nn.Sequential(chain)(x)
        assert (started, gc.get_threshold()) == ([], usual)
        with pytest.raises(ZeroDivisionError):
            jt.nn.Sequential(lambda _: 1 / 0)(x)
        jt.grad(y, x)
        assert gc.get_threshold() == usual


LONG_STEPS = """
import gc, weakref, numpy as np, jitloom as jt
jt.flags.device = "reference"
def step():
    y = x = jt.ones(3)
    for _ in range(1500):
        y = y * 0.5 + x
    jt.grad(y, x)
    x.sum().item()
full = lambda: gc.get_stats()[-1]["collections"]
"""


def test_long_graphs_start_no_full_collection_while_memory_is_steady():
    code = "[step() for _ in range(8)]; n = full(); [step() for _ in range(8)]; print(full() - n)"
    assert int(run(LONG_STEPS + code)) == 0


def test_aged_cycles_that_hold_memory_are_still_collected():
    code = """
class Cycle:
    def __init__(self):
        self.itself, self.array = self, np.ones(1 << 23)
alive = weakref.WeakSet()
for _ in range(12):
    alive.add(cycle := Cycle())
    step()
print(len(alive))
"""
    assert int(run(LONG_STEPS + code)) < 7


def test_what_the_program_has_frozen_stays_frozen():
    code = "gc.freeze(); [step() for _ in range(4)]; print(gc.get_freeze_count())"
    assert int(run(LONG_STEPS + code)) > 10_000


def test_a_threshold_that_the_program_sets_meanwhile_stands():
    usual = gc.get_threshold()
    try:
        jt.nn.Sequential(lambda _: gc.set_threshold(1234))(None)
        assert gc.get_threshold() == (1234, *usual[1:])
    finally:
        gc.set_threshold(*usual)


def test_recording_leaves_the_cycle_collectors_settings_alone():
    usual = gc.get_threshold()
    with jt.flag_scope(device="reference"):
        y = sum(jt.ones(3) for _ in range(400))
        assert (gc.get_threshold(), gc.isenabled()) == (usual, True)
        y.sync()
    assert (gc.get_threshold(), gc.isenabled()) == (usual, True)


@pytest.mark.parametrize("source", ["uploads", "adopted", "results of reads", "replays"])
def test_pending_work_keeps_few_of_the_arrays_that_a_loop_has_dropped(source):
    array, row, total = np.ones((1024, 1024), "f"), jt.ones(1024).sync(), jt.zeros(1)
    outer = jt.to_static(lambda x: x[:, None] * x[None], full_graph=True)
    jt.sync_all()
    memories, most = weakref.WeakSet(), 0
    with jt.no_grad():
        for _ in range(60):
            if source == "uploads":
                batch = jt.array(array)
            elif source == "adopted":
                batch = jt.reuse_np_array(array.copy())
            else:
                batch = outer(row) if source == "replays" else outer.__wrapped__(row).sync()
            total += batch.mean()
            memories.add(batch._stored.memory)
            most = max(most, len(memories))
    assert total.item() == 60
    assert most <= 4


def test_arrays_that_the_program_holds_are_no_reason_to_flush():
    before = jt.stats().flushes
    batches = [(x := jt.array(np.ones(1 << 20, "f")), x.sum()) for _ in range(30)]
    assert jt.stats().flushes == before
    assert batches[-1][1].item() == 1 << 20
