import re
import sys

import numpy as np
import pytest
import torch
from array_cases import REFUSED, assert_all_equal, both, ramp
from numpy.testing import assert_array_equal
from op_table import OpCase, booleans, check_case, given, integers, normal

import jitloom as jt

S = np.s_
ROWS, COLUMNS = np.array([2, -1, 0, 2]), np.array([[1], [-4]])
MASK = np.array([[1, 0, 0, 1], [0, 0, 0, 0], [1, 1, 0, 1]], bool)
SUBSCRIPTS = {
    "basic": [1, -1, np.int64(2), S[1:], S[:, -3:3], S[1, 2], S[0, 1, 2], S[..., 3], S[...], ()],
    "steps": [S[::-1], S[:, 3:0:-2], S[..., 1::3], S[::2, ::-3, -2::-1], S[-9:9, 9:-9:-1]],
    "new axes": [None, S[:, None, ..., None], S[None, 1, None, 1:2], S[..., None, 0]],
    "empty": [S[2:1], S[:, 9:], S[:, 0:3:-1], [], np.zeros((3, 4), bool)],
    "arrays": [[0, 2], ROWS, S[:, ROWS], S[ROWS, COLUMNS], S[..., COLUMNS], S[1, [0, 3]]],
    "mixed": [S[ROWS, :, COLUMNS], S[::-1, COLUMNS, ROWS], S[None, ROWS, None, ROWS, 1:]],
    "masks": [MASK, S[MASK, 2:], S[:, MASK[0]], S[MASK[:, 0], ..., [0, 4]], [True, False, True]],
}


def with_vars(subscript):
    if isinstance(subscript, tuple):
        return tuple(map(with_vars, subscript))
    return jt.array(subscript) if isinstance(subscript, np.ndarray) else subscript


@pytest.mark.parametrize("family", SUBSCRIPTS)
def test_reads_and_writes_equal_numpy(family, device):
    data, pairs = ramp(3, 4, 5), []
    for subscript in SUBSCRIPTS[family]:
        for ours in (subscript, with_vars(subscript)):
            x, value = jt.array(data), -data[subscript] - 1
            written, added = data.copy(), data.copy()
            written[subscript] = value
            np.add.at(added, subscript, value)
            pairs += [(x[ours], data[subscript]), (x.setitem(ours, value, "add"), added)]
            x[ours] = value
            pairs.append((x, written))
    assert_all_equal(pairs)


def write(subscript):
    def op(x, value):
        x = x.clone()
        x[subscript] = value
        return x

    return op


def write_at(x, positions, value):
    return write(positions)(x, value)


POSITIONS = given([[2, 0, 1], [1, 3, 0]], "int32")
TORCH_REDUCTIONS = ("sum", "prod", "amax", "amin")
CASES = [
    both("slices", lambda x: [x[1], x[:, 1::2], x[None, ..., -1]], [normal(3, 4, 2)], order=2),
    OpCase("backward", lambda x: x[::-2], lambda x: x.flip(0)[::2], [normal(5, 2)]),
    both(
        "lookups",
        lambda x, i, j: [x[i] ** 2, x[i, 1:, j], x[1, :, j]],
        [normal(3, 4, 5), integers(-3, 3, 2, 6), integers(-5, 5, 6, dtype="int64")],
        order=2,
    ),
    both("mask", lambda x, m: x[m], [normal(3, 4, 2), booleans(3, 4)]),
    both("write a slice", write(S[1:, ::2]), [normal(3, 5), normal(3)]),
    both("write a row", write(2), [normal(3, 5), normal(1, 5)]),
    both("write by index", write_at, [normal(4, 3), given([3, -4], "int32"), normal(2, 3)]),
    both("fill by mask", write_at, [normal(4, 3), booleans(4), normal(1)]),
    both("masked_fill", lambda x, m: x.masked_fill(m, -np.inf).exp(), [normal(2, 3), booleans(3)]),
    both("gather", lambda x, i: x.gather(1, i), [normal(3, 4), POSITIONS]),
    both("index_select", lambda x, i: x.index_select(-1, i), [normal(3, 4), integers(0, 4, 7)]),
    both("scatter", lambda x, i, s: x.scatter(1, i, s), [normal(3, 4), POSITIONS, normal(2, 3)]),
    OpCase(
        "scatter a column",
        lambda x, i, s: x.scatter(1, i, s),
        lambda x, i, s: x.scatter(1, i, s[:2].expand(2, 3)),
        [normal(3, 4), POSITIONS, normal(5, 1)],
    ),
    both("scatter a number", lambda x, i: x.scatter(-1, i, 1.5), [normal(2, 4), POSITIONS]),
    OpCase(
        "scatter and reduce",
        lambda x, i, s: [x.scatter(0, i, s, op) for op in ("add", "multiply", "max", "min")],
        lambda x, i, s: [x.scatter_reduce(0, i, s, op) for op in TORCH_REDUCTIONS],
        [normal(3, 4), integers(0, 3, 5, 4), normal(5, 4)],
    ),
    OpCase(
        "concat",
        lambda *x: [jt.concat(x, 1) ** 2, jt.cat(x[:1], -1)],
        lambda *x: [torch.cat(x, 1) ** 2, x[0]],
        [normal(2, 3, 2), normal(2, 0, 2), normal(2, 1, 2), normal(2, 19, 2)],
        order=2,
    ),
    OpCase(
        "concat promotes",
        lambda *x: jt.concat(x),
        lambda *x: torch.cat(x),
        [integers(0, 9, 2, 2), normal(0), normal(1, 2), booleans(1, 2)],
        dtype="float32",
    ),
    OpCase(
        "stack",
        lambda *x: [jt.stack(x, d) for d in (0, -1)],
        lambda *x: [torch.stack(x, d) for d in (0, -1)],
        [normal(2, 3)] * 11,
    ),
    both(
        "split",
        lambda x: [*x.split(2), *x.split([1, 0, 2], 1), *x.chunk(4), *x.unbind(-1)],
        [normal(5, 3)],
    ),
    both(
        "index_add_",
        lambda x, i, v: x.clone().index_add_(1, i, v),
        [normal(2, 3), integers(0, 3, 5), normal(2, 5)],
    ),
    both(
        "index_fill_",
        lambda x, i: x.clone().index_fill_(-1, i, 4),
        [normal(2, 5), integers(0, 5, 2)],
    ),
    OpCase("where", jt.where, torch.where, [booleans(2, 1), normal(3), normal(2, 3)]),
    OpCase(
        "nonzero",
        lambda x: [x.nonzero(), *jt.where(x), (x * 0).nonzero()],
        lambda x: [x.nonzero(), *torch.where(x), (x * 0).nonzero()],
        [integers(-1, 2, 3, 4, 5)],
        dtype="int32",
    ),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_gradients(case, device, rng):
    check_case(case, rng)


def test_chained_integer_subscripts_write_through(device):
    x, want = jt.zeros(2, 2, 3), np.zeros((2, 2, 3))
    for array in (want, x):
        array[0][1][2] = 1
        array[1][-1][:2] += 2
        first, second = array[0], array[1]
        first[0, 0] = 3
        second[0][1] = 4
        first[0, 1] = 5
    assert_array_equal(x.numpy(), want)
    assert_array_equal(first.numpy(), want[0])


def test_an_element_of_a_vector_writes_through(device):
    x = jt.zeros(2, 3)
    x[1][2][0] = 7
    assert x.tolist() == [[0, 0, 0], [0, 0, 7]]


def test_other_selections_are_values(device):
    x = jt.zeros(2, 2)
    x[0:1][0] = 1
    row = x[0]
    row += 1
    row[0] = 2
    stale = x[1]
    x += 5
    stale[0] = 3
    assert x.tolist() == [[5, 5], [5, 5]]
    assert (row.tolist(), stale.tolist()) == ([2, 1], [3, 0])


def test_a_write_leaves_earlier_results_alone(device):
    x = jt.array(ramp(2, 2))
    earlier = x[:]
    x[0] = x[1]
    assert (earlier.tolist(), x.tolist()) == ([[0, 1], [2, 3]], [[2, 3], [2, 3]])


def test_an_integer_does_not_part_index_arrays_from_their_place():
    assert jt.zeros(2, 3, 4)[0, :, [1, 2]].shape == torch.zeros(2, 3, 4)[0, :, [1, 2]].shape


def test_iteration_follows_axis_0(device):
    assert [row.tolist() for row in jt.array(ramp(2, 2))] == [[0, 1], [2, 3]]
    assert [each.shape for each in jt.zeros(2)] == [[1], [1]]


def test_vars_may_be_slice_bounds_and_list_items(device):
    x, one = jt.array(ramp(4)), jt.array(1)
    assert (x[one : one + 2].tolist(), x[[one, one]].tolist()) == ([1, 2], [1, 1])


def test_a_write_keeps_the_dtype_and_all_the_digits(device):
    whole, wide = jt.zeros(2, dtype="int64"), jt.zeros(2, dtype="float64")
    whole[0], whole[1:] = 2.75, np.array([1 << 40])
    wide[0], wide[1:] = 0.1, [0.2]
    assert (whole.tolist(), wide.tolist()) == ([2, 1 << 40], [0.1, 0.2])
    with pytest.raises(OverflowError, match="300"):
        jt.zeros(2, dtype="uint8")[0] = 300


@pytest.mark.parametrize(
    ("subscript", "message"),
    [
        (3, "index 3 is out of range for axis 0 of size 3"),
        (S[:, -5], "index -5 is out of range for axis 1 of size 4"),
        (S[None, :, [0, 4]], "index 4 is out of range for axis 1"),
        (S[0, 0, 0], "too many"),
        (S[..., 0, ...], "one ellipsis"),
        (1.0, "must be integers"),
        ("a", "must be integers"),
        ([True, False], "mask of shape"),
        (S[[0, 1], [0, 1, 2]], "do not broadcast"),
    ],
)
def test_a_bad_subscript_raises_at_the_call(subscript, message):
    x = jt.zeros(3, 4)
    with pytest.raises(IndexError, match=f"{message}.*{re.escape(__file__)}"):
        x[subscript]
    with pytest.raises(IndexError, match=message):
        x[subscript] = 1


@pytest.mark.parametrize("position", [3, -4])
@pytest.mark.parametrize(
    "use",
    [
        lambda x, i: (x[i], sys._getframe().f_lineno),
        lambda x, i: (x.setitem(i, 1), sys._getframe().f_lineno),
        lambda x, i: (x.gather(0, i), sys._getframe().f_lineno),
        lambda x, i: (x.scatter(0, i, 1, "add"), sys._getframe().f_lineno),
    ],
)
def test_an_index_var_out_of_range_names_its_line_and_harms_nothing(use, position, device):
    x = jt.array(ramp(3)) + 1
    bad, line = use(x, jt.array([0, 1]) * position)
    with pytest.raises(IndexError, match=f"index {position} .* size 3.*test_indexing.py:{line}"):
        bad.numpy()
    assert x.tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x.setitem(0, jt.ones(2)), "cannot be written"),
        (lambda x: x.setitem(0, jt.ones(2, 4)), "cannot be written"),
        (lambda x: x.setitem(0, 1, "mean"), "cannot reduce"),
        (lambda x: x[x], "integers or booleans"),
        (lambda x: x[:0][jt.array([0])], "size 0"),
        (lambda x: x.gather(0, jt.zeros(1, 5).int()), "no larger"),
        (lambda x: x.gather(0, x), "integers"),
        (lambda x: x.scatter(0, x.int(), x[:2]), "cannot be written"),
        (lambda x: jt.concat([x, x[0]]), "differ only"),
        (lambda x: jt.concat([x, x[:2]], 1), "differ only"),
        (lambda x: jt.concat([]), "at least one"),
        (lambda x: jt.concat(x), "list of Vars"),
        (lambda x: jt.stack([x, x[:2]]), "equal shapes"),
        (lambda x: x.split([1, 1]), "cannot cut"),
        (lambda x: x.split(0), "cannot cut"),
        (lambda x: x.chunk(2, 2), "axis 2"),
        (lambda x: jt.where(x, x), "both x and y"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(REFUSED, match=message):
        call(jt.zeros(3, 4))


def test_moving_subscripts_and_a_growing_cache_stop_compiling(device):
    data = ramp(40, 6)
    x, written, joined = jt.array(data), jt.zeros(40, 6), jt.zeros(0, 6)
    for step in range(30):
        if step == 8:
            before = jt.stats()
        written[step] = x[step]
        joined = jt.concat([joined, x[step : step + 1]])
        total = written[: step + 1].sum() + joined.sum()
        assert total.item() == 2 * data[: step + 1].sum()
    after = jt.stats()
    assert (after.traces, after.plans) == (before.traces, before.plans)
