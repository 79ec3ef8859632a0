import numpy as np
import pytest
import torch
from array_cases import REFUSED, assert_all_equal, both, ramp
from op_table import OpCase, check_case, given, integers, normal

import jitloom as jt

CASES = [
    both(
        "reshape",
        lambda x: [x.reshape(4, -1), x.view([-1]), x.view_as(x.transpose(0, 1))],
        [normal(2, 3, 4)],
    ),
    both("reshape nothing", lambda x: [x.reshape(0, 5), x.flatten(), x.t()], [normal(3, 0)]),
    both(
        "flatten",
        lambda x: [x.flatten(), x.flatten(1), x.flatten(1, 1), x.flatten(-3, -2)],
        [normal(2, 3, 4)],
    ),
    both(
        "squeeze",
        lambda x: [x.squeeze(), x.squeeze(-1), x.unsqueeze(-1), x.unsqueeze(1)],
        [normal(1, 3, 1)],
    ),
    both("squeeze one element", lambda x: [x.squeeze(), x.squeeze(0)], [normal(1)]),
    OpCase(
        "transpose",
        lambda x: [x.transpose(), x.permute(0, 1), x.permute(1, -1, 0), x.t()],
        lambda x: [x.permute(2, 1, 0), x.transpose(0, 1), x.permute(1, 2, 0), x.mT],
        [normal(2, 3, 4)],
    ),
    OpCase(
        "broadcast",
        lambda x: [x.broadcast([2, 3, 4]), x.broadcast([3, 5, 1], [1]), x.broadcast([1, 2])],
        lambda x: [x.expand(2, 3, 4), x[:, None].expand(3, 5, 1), x.expand(3, 2)],
        [normal(3, 1)],
        order=2,
    ),
    both(
        "expand",
        lambda x, y: [x.expand(2, -1, 4), x.expand([3, 0]), x.expand_as(y)],
        [normal(3, 1), normal(2, 3, 2)],
    ),
    both("flip", lambda x: [x.flip(0), x.flip([-1, 1])], [normal(2, 3, 9)]),
    both(
        "roll",
        lambda x: [x.roll(2, 1), x.roll((-1, 23), (0, 1)), x.roll(0, 0), x[:0].roll(1, 0)],
        [normal(3, 19)],
    ),
    OpCase("roll the first axes", lambda x: x.roll(1), lambda x: x.roll(1, 0), [normal(3, 2)]),
    both("repeat", lambda x: [x.repeat(2, 3), x.repeat([2, 1, 2]), x.repeat(0, 1)], [normal(2, 3)]),
    OpCase("repeat the last axis", lambda x: x.repeat(2), lambda x: x.repeat(1, 2), [normal(2, 3)]),
    both(
        "repeat_interleave",
        lambda x, n: [x.repeat_interleave(*args) for args in ((2,), (3, 0), (n, 1))],
        [normal(2, 4), given([2, 0, 3, 1], "int32")],
    ),
    OpCase(
        "meshgrid",
        jt.meshgrid,
        lambda *x: torch.meshgrid(*x, indexing="ij"),
        [normal(2), normal(1), normal(3)],
    ),
    both(
        "triangles",
        lambda x: [f(k) for k in (-4, -2, 0, 1, 2) for f in (x.tril, x.triu)],
        [normal(2, 4, 3)],
    ),
    both(
        "diag",
        lambda v, m: [x.diag(k) for k in (-2, 0, 1, 5) for x in (v, m)],
        [normal(3), normal(3, 4)],
    ),
    both("diagonal", lambda x: [x.diagonal(), x.diagonal(1, -1, 0)], [normal(3, 4, 2)]),
    both(
        "integers",
        lambda x: [x.flip(1).tril().repeat(1, 2).roll(1, 1)],
        [integers(-9, 9, 3, 3, dtype="int8")],
        dtype="int8",
    ),
    OpCase(
        "reindex",
        lambda x: x.reindex([3, 4], ["i0", "i1*2-1"], 7, ["i0==1"]),
        lambda x: torch.nn.functional.pad(x[:, 1::2], (1, 1), value=7).index_fill(
            0, torch.tensor(1), 7
        ),
        [normal(3, 5)],
        order=2,
    ),
    OpCase(
        "reindex by Vars",
        lambda x, i, j: x.reindex([i, j]),
        lambda x, i, j: x[i, j],
        [normal(3, 4), integers(0, 3, 5), integers(0, 4, 5)],
    ),
    OpCase(
        "reindex_reduce",
        lambda x: [x.reindex_reduce(op, [2, 3], ["i0/2", "i1"]) for op in ("add", "maximum")],
        lambda x: [x.view(2, 2, 3).sum(1), x.view(2, 2, 3).amax(1)],
        [normal(4, 3)],
    ),
    OpCase(
        "reindex_reduce by extras",
        lambda x, i: x.reindex_reduce("add", [3], ["@e0(i0)"], extras=[i]),
        lambda x, i: x.new_zeros(3).index_add(0, i, x),
        [normal(9), integers(0, 3, 9)],
    ),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_gradients(case, device, rng):
    check_case(case, rng)


def test_one_trace_serves_many_sizes(device):
    pairs = []
    for n in range(2, 8):
        data = ramp(n, n + 3)
        x = jt.array(data)
        pairs = [
            (x.roll(n - 3, 1), np.roll(data, n - 3, 1)),
            (x.triu(n - 4).flip(0), np.triu(data, n - 4)[::-1]),
            (x.diag(4 - n), np.diag(data, 4 - n)),
            (x.repeat(n, 2), np.tile(data, (n, 2))),
        ]
        assert_all_equal(pairs)


def test_triangles_replace_what_is_not_finite(device):
    assert jt.full((2, 2), -np.inf).triu(1).tolist() == [[0, -np.inf], [0, 0]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x.reshape(5, -1), "cannot turn"),
        (lambda x: x.reshape(2.0, 6), "integers"),
        (lambda x: x.squeeze(0), "extent 1"),
        (lambda x: x.unsqueeze(3), "axis 3"),
        (lambda x: x.flatten(1, 0), "backward"),
        (lambda x: x.permute([0, 0]), "twice"),
        (lambda x: x.expand(2, 4), "broadcast"),
        (lambda x: x.expand(-1, 3, 4), "negative"),
        (lambda x: x.flip(2), "axis 2"),
        (lambda x: x.roll((1, 1), 0), "an axis for each"),
        (lambda x: x.repeat(-1, 1), "negative"),
        (lambda x: x.repeat_interleave([1, 2], 0), "3 whole counts"),
        (lambda x: x.repeat_interleave([1, -1, 1], 0), "at least 0"),
        (lambda x: x[0].tril(), "matrices"),
        (lambda x: x[None].diag(), "a vector or a matrix"),
        (lambda x: jt.meshgrid(x, x), "vectors"),
        (lambda x: x.reindex([2], ["i0"]), "one index string for each axis"),
        (lambda x: x.reindex([2], ["i0", "i0 +"]), "reindex"),
        (lambda x: x.reindex_reduce("mean", [2], ["i0"]), "cannot reduce"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(REFUSED, match=message):
        call(jt.zeros(3, 4))
