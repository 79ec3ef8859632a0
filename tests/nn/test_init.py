from functools import partial

import numpy as np
import pytest
import torch

import jitloom as jt
from jitloom import init, nn

SHAPE = (100, 40, 5)


def kaiming(name, **settings):
    return partial(getattr(init, name), **settings), partial(
        getattr(torch.nn.init, name), **settings
    )


def truncated(*settings):
    return lambda x: init.trunc_normal_(x, *settings), lambda x: torch.nn.init.trunc_normal_(
        x, *settings
    )


DISTRIBUTIONS = {
    "uniform": (lambda x: init.uniform_(x, -1, 3), lambda x: x.uniform_(-1, 3)),
    "gauss": (lambda x: init.gauss_(x, 1, 2), lambda x: x.normal_(1, 2)),
    "invariant": (init.invariant_uniform_, partial(torch.nn.init.kaiming_uniform_, a=5**0.5)),
    "relu invariant": (
        partial(init.relu_invariant_gauss_, mode="fan_out"),
        partial(torch.nn.init.kaiming_normal_, mode="fan_out"),
    ),
    "xavier uniform": (
        partial(init.xavier_uniform_, gain=2),
        partial(torch.nn.init.xavier_uniform_, gain=2),
    ),
    "xavier gauss": (init.xavier_gauss_, torch.nn.init.xavier_normal_),
    "kaiming uniform": kaiming("kaiming_uniform_", a=0.7),
    "kaiming normal": kaiming("kaiming_normal_", mode="fan_out", nonlinearity="tanh"),
    "truncated": truncated(0.5, 2, -1, 2),
    "barely truncated": truncated(0, 0.02),
    "truncated to a tail": truncated(1, 1, 4, 9),
}


@pytest.mark.filterwarnings("ignore:mean is more than 2 std")
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_distributions_match_pytorchs(name, device):
    ours, theirs = DISTRIBUTIONS[name]
    x = jt.zeros(SHAPE)
    assert ours(x) is x
    torch.manual_seed(0)
    got, want = (
        np.sort(x.numpy().ravel()),
        np.sort(theirs(torch.empty(SHAPE).double()).numpy().ravel()),
    )
    ranks = np.searchsorted(want, got) - np.arange(got.size)
    assert np.abs(ranks).max() / got.size < 0.025  # Kolmogorov-Smirnov, at about 1e-5
    assert np.isfinite(got).all()


def test_refilling_keeps_dtype_and_whether_the_var_is_stopped(device):
    live, frozen = jt.ones(2, 3).half(), jt.ones(2).stop_grad()
    with jt.no_grad():
        init.eye_(live)
        init.constant_(frozen, 3)
    assert (live.dtype, live.requires_grad, frozen.requires_grad) == ("float16", True, False)
    assert (live.tolist(), frozen.tolist()) == ([[1, 0, 0], [0, 1, 0]], [3, 3])
    assert init.zero_(frozen).tolist() == [0, 0]
    assert init.eye(2, "int32").tolist() == [[1, 0], [0, 1]]


def test_layers_start_uniform_by_fan_in(device):
    for layer, fan in (nn.Linear(50, 99), 50), (nn.Conv(8, 200, 3, groups=2), 36):
        for parameter in layer.parameters():
            assert 0.9 < np.abs(parameter.numpy()).max() * fan**0.5 <= 1 + 1e-6


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: init.constant_(None, 0), TypeError, "NoneType"),
        (lambda: init.xavier_uniform_(jt.ones(3)), ValueError, "two axes"),
        (lambda: init.kaiming_normal_(jt.ones(3, 3), mode="fan"), ValueError, "fan_in"),
        (lambda: init.calculate_gain("gelu"), ValueError, "gelu"),
        (lambda: init.gauss((2,), std=-1), ValueError, "negative"),
        (lambda: init.eye_(jt.ones(3)), ValueError, "matrix"),
        (lambda: init.trunc_normal_(jt.ones(3), a=1, b=0), ValueError, "a < b"),
        (lambda: init.trunc_normal_(jt.ones(3), 50), ValueError, "too far"),
    ],
)
def test_bad_arguments_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
