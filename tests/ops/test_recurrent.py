from functools import partial

import numpy as np
import pytest
import torch
from layer_table import layer_case
from op_table import check_case, normal

import jitloom as jt
from jitloom import nn


def row(name, kind, shapes, *, order=1, dtype="float32", **settings):
    def call(layer, x, *state):
        return layer(x, state[0] if len(state) == 1 else state or None)

    ours, theirs = (partial(getattr(side, kind), 3, 4, **settings) for side in (nn, torch.nn))
    inputs = [normal(*shape, dtype=dtype) for shape in shapes]
    return layer_case(name, ours, theirs(), inputs, call=call, order=order, dtype=dtype)


CASES = [
    row("RNNCell", "RNNCell", [(2, 3), (2, 4)], nonlinearity="relu"),
    row("GRUCell", "GRUCell", [(2, 3), (2, 4)], order=2),
    row("LSTMCell", "LSTMCell", [(2, 3), (2, 4), (2, 4)], order=2),
    row("LSTMCell from zeros", "LSTMCell", [(3,)], bias=False, dtype="float16"),
    row("RNN", "RNN", [(3, 2, 3)], num_layers=2, dtype="float64"),
    row("GRU", "GRU", [(2, 3, 3), (2, 2, 4)], batch_first=True, bidirectional=True),
    row("GRU unbatched", "GRU", [(1, 3), (1, 4)], bias=False),
    row("GRU empty", "GRU", [(2, 0, 3)]),
    row(
        "LSTM",
        "LSTM",
        [(2, 2, 3), (4, 2, 2), (4, 2, 4)],
        num_layers=2,
        bidirectional=True,
        proj_size=2,
    ),
]

BAD_CALLS = [
    (lambda: nn.RNN(3, 4, nonlinearity="gelu"), ValueError, "gelu"),
    (lambda: nn.LSTM(3, 4, proj_size=4), jt.ShapeError, "proj_size"),
    (lambda: nn.GRU(3, 4, 0), ValueError, "layer"),
    (lambda: nn.GRU(3, 4)(jt.ones(2, 2, 5)), jt.ShapeError, "extent 3"),
    (lambda: nn.GRU(3, 4)(jt.ones(0, 2, 3)), jt.ShapeError, "no time steps"),
    (lambda: nn.GRU(3, 4)(jt.ones(5, 2, 3), jt.ones(1, 1, 4)), jt.ShapeError, "state"),
    (lambda: nn.LSTMCell(3, 4)(jt.ones(2, 3), jt.ones(2, 4)), jt.ShapeError, "state"),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_gradients(case, device, rng):
    check_case(case, rng)


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS)
def test_bad_arguments_are_refused_at_the_call(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_dropout_applies_between_layers_and_only_in_training(device):
    layer, x = nn.RNN(3, 4, 2, dropout=1), jt.randn(1, 2, 3)
    trained, evaluated = layer(x)[1], layer.eval()(x)[1]
    jt.sync([trained, evaluated])
    trained, evaluated = trained.numpy(), evaluated.numpy()
    from_zeros = np.tanh(layer.bias_ih_l1.numpy() + layer.bias_hh_l1.numpy())
    np.testing.assert_allclose(trained[0], evaluated[0], atol=1e-6)
    np.testing.assert_allclose(trained[1], [from_zeros] * 2, atol=1e-6)
    assert not np.allclose(trained[1], evaluated[1])


def test_many_lengths_share_plans_and_keep_their_values(rng):
    theirs, ours = torch.nn.LSTM(3, 4, bidirectional=True), nn.LSTM(3, 4, bidirectional=True)
    ours.load_parameters(theirs.state_dict())
    plans = []
    for length in (2, 8, 3, 4, 5, 6, 7):  # 8 is met exactly, and is also what the last four become
        array = rng.standard_normal((length, 2, 3)).astype(np.float32)
        tensor = torch.tensor(array, requires_grad=True)
        want, (_, cell) = theirs(tensor)
        (want.sum() + cell.sum()).backward()
        with jt.flag_scope(device="reference"):
            x, before = jt.array(array), jt.stats()
            got, (_, cell) = ours(x)
            grad = jt.grad(got.sum() + cell.sum(), x)
            jt.sync([got, grad])
        plans.append((jt.stats() - before).plans)
        np.testing.assert_allclose(got.numpy(), want.detach(), atol=1e-5)
        np.testing.assert_allclose(grad.numpy(), tensor.grad, atol=1e-5)
    assert plans[-2:] == [0, 0]
