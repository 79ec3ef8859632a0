from functools import partial

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from layer_table import check_sizes_generalise
from op_table import OpCase, check_case, integers, normal, positive

import jitloom as jt
from jitloom import nn


def row(mode, widths, *shape, dtype="float32", order=1, **settings):
    ours, theirs = (partial(lambda f, x: f(x, widths, mode, **settings), s.pad) for s in (nn, F))
    return OpCase(
        f"{mode} {widths} {shape}", ours, theirs, [normal(*shape, dtype=dtype)], order, dtype
    )


def layer(name, *args, shape=(2, 2, 4, 5)):
    return OpCase(name, getattr(nn, name)(*args), getattr(torch.nn, name)(*args), [normal(*shape)])


def windows(name, inputs, *args, **settings):
    ours, theirs = (
        partial(lambda f, x: f(x, *args, **settings), getattr(s, name)) for s in (nn, F)
    )
    return OpCase(f"{name} {inputs}", ours, theirs, [normal(*inputs)], order=2)


CASES = [
    row("constant", (1, 2, 0, 1), 2, 3, 4, value=-1.5, order=2),
    row("constant", (-1, 2, 1, -2), 4, 5, dtype="float16"),
    row("constant", (1, 1), 0, 3),
    row("constant", (2, 0), 2, 0, value=3),
    row("reflect", (3, 2, 1, 2), 1, 2, 3, 4, order=2),
    row("reflect", (2, -1), 1, 2, 5, dtype="float64"),
    row("replicate", (5, 1, 0, 2, 1, 1), 1, 1, 2, 1, 3),
    row("replicate", (-1, 2), 1, 2, 4),
    row("circular", (2, 4, 1, 0), 1, 2, 3, 4),
    row("circular", (-1, 2), 1, 2, 5),
    OpCase(
        "integers",
        lambda x: nn.pad(x, [1, 0], value=7),
        lambda x: F.pad(x, [1, 0], value=7),
        [integers(0, 5, 3)],
        dtype="int32",
    ),
    OpCase(
        "after arithmetic",
        lambda a, b: nn.pad(a / b, (2, 1)).reshape(-1),
        lambda a, b: F.pad(a / b, (2, 1)).flatten(),
        [normal(2, 3), positive(2, 3)],
    ),
    layer("ZeroPad2d", (1, 0, 2, 1)),
    layer("ConstantPad2d", 1, 2.5),
    layer("ReflectionPad2d", 2),
    layer("ReplicationPad2d", (0, 1, 2, 3)),
    layer("PixelShuffle", 2, shape=(2, 8, 2, 3)),
    windows("unfold", (2, 2, 5, 6), (2, 3), dilation=(2, 1), padding=1, stride=(1, 2)),
    windows("unfold", (0, 2, 3, 3), 2),
    windows("fold", (2, 12, 15), (5, 6), (2, 3), dilation=(2, 1), padding=1, stride=(1, 2)),
]

BAD_CALLS = [
    (lambda: nn.ZeroPad2d(-4)(jt.ones(1, 1, 3, 3)), jt.ShapeError, "cannot pad"),
    (lambda: nn.ZeroPad2d((1, 2, 3)), jt.ShapeError, "one padding or 4"),
    (lambda: nn.ReflectionPad2d(3)(jt.ones(1, 1, 3, 3)), jt.ShapeError, "narrower"),
    (lambda: nn.pad(jt.ones(3), (1, 1, 1, 1)), jt.ShapeError, "cannot pad"),
    (lambda: nn.pad(jt.ones(3), (1,)), jt.ShapeError, "two widths"),
    (lambda: nn.pad(jt.ones(0), (1, 1), "replicate"), jt.ShapeError, "cannot pad"),
    (lambda: nn.pad(jt.ones(3), (1, 1), "mirror"), ValueError, "mirror"),
    (lambda: nn.pad(jt.ones(3), (1, 1), "reflect", 2), ValueError, "no use"),
    (lambda: nn.PixelShuffle(2)(jt.ones(1, 6, 2, 2)), jt.ShapeError, "divides"),
    (lambda: nn.unfold(jt.ones(2, 3, 3), 2), jt.ShapeError, "unfold"),
    (lambda: nn.fold(jt.ones(1, 4, 5), 3, 2), jt.ShapeError, r"channels \* 4, 4"),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_gradients(case, device, rng):
    check_case(case, rng)


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS)
def test_bad_arguments_are_refused_at_the_call(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_padding_shares_a_trace_between_sizes_and_widths(mode, device, rng):
    ours, theirs = (partial(lambda f, x: f(x, (x.shape[1], 1), mode), s.pad) for s in (nn, F))
    check_sizes_generalise(ours, theirs, [(1, 2, 5), (1, 3, 7), (1, 4, 10)], rng)
