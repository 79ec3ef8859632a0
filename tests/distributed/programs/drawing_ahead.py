"""However a program draws its uneven batches, it trains as one process does, or raises."""

from itertools import product

import numpy as np
import pytest

import jitloom as jt
from jitloom import nn
from jitloom.distributed import DistributedError

SAMPLES = np.random.default_rng(0).standard_normal((9, 3)).astype(np.float32) * 3 + 1


def data(batch_size=4, **settings):
    return jt.dataset.VarDataset(SAMPLES, SAMPLES[:, :1]).set_attrs(
        batch_size=batch_size, **settings
    )


def prefetched(batches):
    batches = iter(batches)
    current = next(batches)
    for following in batches:
        yield current
        current = following
    yield current


def beside_another_loop(batches):
    for batch, _ in zip(batches, data(3), strict=True):
        yield batch


def as_arrays():
    return (x for x, _ in data(2, keep_numpy_array=True))


def copied_out():
    return (x.numpy() for x, _ in data(2))


def transformed():
    return ((x * 2).tolist() for x, _ in data(2))


def resized():
    return (np.tile(x.numpy(), (5, 1)) for x, _ in data(2))


def with_stated_weights(batches):
    copies = [(x.numpy(), y.numpy(), jt.mpi.batch_weight(x)) for x, y in batches]
    for x, y, weight in copies:
        with jt.mpi.batch_weight_scope(weight):
            yield np.tile(x, (5, 1)), np.tile(y, (5, 1))


def trained(batches, mode):
    model = nn.Sequential(nn.BatchNorm(3), nn.Linear(3, 1))
    model[1].load_parameters({"weight": np.float32([[1, -2, 3]]), "bias": np.float32([1])})
    optimizer = nn.SGD(model.parameters(), lr=0.01)

    def step(x, y):
        loss = nn.mse_loss(model(x * 0.5), y)
        if mode == "peeking":
            loss.item()
        optimizer.backward(loss)
        if mode != "accumulating":
            optimizer.step()

    run = jt.to_static(step, full_graph=True) if mode == "static" else step
    for x, y in batches:
        run(*(each if isinstance(each, jt.Var) else jt.array(each) for each in (x, y)))
    if mode == "accumulating":
        optimizer.step()
    return np.concatenate([each.numpy().ravel() for each in model.state_dict().values()])


def as_in_one_process(draw, mode, **settings):
    with jt.single_process_scope():
        expected = trained(draw(data(**settings)), "lazy" if mode == "static" else mode)
    got = trained(draw(data(**settings)), mode)
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5, err_msg=f"{draw} {mode}")


with jt.flag_scope(device="reference"):
    for mode in ("lazy", "peeking", "accumulating", "static"):
        for draw in (list, prefetched, beside_another_loop, lambda batches: [*batches][::-1] * 2):
            as_in_one_process(draw, mode)
        as_in_one_process(with_stated_weights, mode)
    as_in_one_process(iter, "lazy", keep_numpy_array=True)
    as_in_one_process(lambda batches: ((x.numpy(), y.numpy()) for x, y in batches), "lazy")

    first, second = (next(iter(data(size)))[0] for size in (3, 4))
    assert jt.mpi.batch_weight(first * 2) == [4 / 3, 2 / 3][jt.rank]
    assert jt.mpi.batch_weight(second * 2) == 1
    with pytest.raises(DistributedError, match="No one weight fits"):
        jt.mpi.batch_weight(first.mean() + second.mean())
    for draw, source in product((list, prefetched), (as_arrays, copied_out, transformed, resized)):
        # NumPy's arrays leave no trace, and each rank has one sample of both kinds of batch.
        weight, batches = jt.ones(3), iter(draw(source()))
        optimizer = nn.SGD([weight], 0.1)
        with pytest.raises(DistributedError, match="No one weight fits"):
            [optimizer.backward(jt.array(x) * weight) for x in batches]
print("finished")
