import numpy as np
import pytest
import torch
from array_cases import REFUSED, assert_all_equal, both
from op_table import OpCase, booleans, check_case, given, integers, normal

import jitloom as jt
import jitloom.torch
from jitloom._engine.backends.cpu import device as cpu_device
from jitloom._engine.ops.reductions import cummin_or_cummax
from jitloom._engine.runtime.flush import clear_plans
from jitloom._jittor.var import record_all

NAN, INF = np.nan, np.inf
WITH_ZEROS = given([[2, 0, 3, 4, 5], [2, 0, 3, 0, 5], [0, 0, 0, 2, 3], [1, 2, -3, 4, 0]])

CASES = [
    both("sort", lambda x: [*x.sort(), *x.sort(0, descending=True)], [normal(4, 37)]),
    OpCase(
        "sort ties and NaN",
        lambda x: [*x.sort(), *x.sort(descending=True)],
        lambda x: [*x.sort(stable=True), *x.sort(stable=True, descending=True)],
        [given([1, NAN, -INF, 1, 0, NAN, INF, -0.0, 1])],
    ),
    OpCase(
        "argsort",
        lambda x: x.argsort(1, dtype="int64"),
        lambda x: x.sort(1)[::-1],
        [normal(2, 5, 3)],
        dtype="int64",
    ),
    both("sort little", lambda x: [*x.sort(0), *x.sort(1), *x[:0].sort()], [normal(1, 3)]),
    both("topk", lambda x: [*x.topk(3), *x.topk(1, 0, largest=False), *x.topk(0)], [normal(4, 9)]),
    both("topk twice", lambda x: x.topk(2)[0] ** 3, [normal(5)], order=2),
    both("kthvalue", lambda x: [*x.kthvalue(2), *x.kthvalue(4, 0, keepdim=True)], [normal(4, 5)]),
    OpCase(
        "median",
        lambda x: [x.median(), x.median(1), x.median(2, keepdims=True)],
        lambda x: [x.median(), x.median(1)[0], x.median(2, keepdim=True)[0]],
        [normal(2, 4, 5)],
    ),
    both("median of NaN", lambda x: x.median(), [given([1, NAN, 2])], order=0),
    OpCase(
        "cumsum",
        lambda x: [x.cumsum(), x.cumsum(0) ** 2, x[:0].cumsum()],
        lambda x: [x.cumsum(-1), x.cumsum(0) ** 2, x[:0]],
        [normal(3, 20)],
        order=2,
    ),
    both("cumsum of a mask", lambda x: x.cumsum(0), [booleans(300)], dtype="int32"),
    both("cumprod", lambda x: [x.cumprod(0), x.cumprod(-1)], [normal(3, 6)], order=2),
    OpCase(
        "cumprod at zeros",
        jt.cumprod,
        lambda x: torch.stack(
            [
                x[:, 0],
                x[:, 0] * x[:, 1],
                x[:, 0] * x[:, 1] * x[:, 2],
                x[:, 0] * x[:, 1] * x[:, 2] * x[:, 3],
                x[:, 0] * x[:, 1] * x[:, 2] * x[:, 3] * x[:, 4],
            ],
            1,
        ),
        [WITH_ZEROS],
        order=2,
    ),
    both("cumprod of integers", lambda x: x.cumprod(0), [integers(-3, 4, 9)], dtype="int32"),
    OpCase(
        "searchsorted",
        lambda s, v: [jt.searchsorted(k.sort()[0], v, r) for r in (0, 1) for k in (s, s[0])],
        lambda s, v: [
            torch.searchsorted(k.sort()[0], v, right=r) for r in (False, True) for k in (s, s[0])
        ],
        [integers(0, 9, 2, 8), integers(-1, 11, 2, 13)],
        dtype="int32",
    ),
    OpCase(
        "isin",
        lambda x, y: [jt.isin(x, y), jt.isin(x, y, invert=True), jt.isin(x, y[:0])],
        lambda x, y: [torch.isin(x, y), torch.isin(x, y, invert=True), torch.isin(x, y[:0])],
        [given([[1, NAN, 3], [7, 0, 9]]), given([[NAN, 9], [1, 1]])],
        order=0,
    ),
    both(
        "unique",
        lambda x: x.unique(return_inverse=True, return_counts=True),
        [integers(-4, 5, 5, 6)],
    ),
    both(
        "unique floats",
        lambda x: x.unique(return_counts=True),
        [given([2, -0.0, 0, 2, -INF])],
        order=0,
    ),
    both(
        "unique rows",
        lambda x: x.unique(return_inverse=True, return_counts=True, dim=0),
        [integers(0, 2, 20, 3)],
    ),
    both("unique columns", lambda x: x.unique(dim=1), [integers(0, 2, 2, 9, 1)]),
    both("unique of little", lambda x: [x.unique(), x[:0].unique()], [integers(0, 9, 1)]),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_gradients(case, device, rng):
    check_case(case, rng)


def test_every_kind_of_dtype_sorts(device):
    pairs = []
    for dtype, values in {
        "bool": [1, 0, 1, 0],
        "int8": [5, -128, 127, 0],
        "uint8": [200, 3, 255, 0],
        "uint32": [1 << 31, 1, 7],
        "int64": [(1 << 60) + 1, 1 << 60, -1],
        "uint64": [1 << 63, 1],
        "float16": [0.5, -2, 9],
        "float64": [1 + 1e-15, 1, -1],
    }.items():
        data = np.array(values, dtype)
        pairs.append((jt.array(data, dtype).sort()[0], np.sort(data)))
    assert_all_equal(pairs)


@pytest.mark.parametrize("largest", [True, False])
def test_topk_of_a_long_axis_is_the_start_of_a_stable_sort(largest, device, rng):
    pairs = []
    for length, k in ((700, 5), (1030, 7), (1300, 3)):
        rows = np.stack(
            [
                rng.standard_normal(length),
                rng.integers(0, 200, length),
                np.full(length, -INF),
                np.where(rng.random(length) < 0.01, NAN, 1),
                np.arange(length),
                np.r_[np.full(length - 2, NAN), INF, 0],
                np.r_[np.zeros(length - 1), -1],
            ]
        ).astype(np.float32)
        for data in (rows, rng.integers(0, 256, (2, length), np.uint8)):
            want = torch.tensor(data).sort(stable=True, descending=largest)[1][:, :k]
            pairs.append((jt.array(data.T).topk(k, 0, largest)[1], want.numpy().T))
    assert_all_equal(pairs)


def test_searching_follows_changing_lengths(device, rng):
    values = np.array([-9, 0.1, 9, NAN], np.float32)
    for length in (0, 1, 4, 5, 7, 8):
        table = np.sort(rng.standard_normal(length).astype(np.float32))
        assert_all_equal([(jt.searchsorted(table, values), np.searchsorted(table, values))])


def test_nms_keeps_the_best_of_overlapping_boxes():
    boxes = [
        [0, 0, 9, 9, 0.8],
        [0, 0, 9, 4, 0.9],  # half of the first, when corners count as pixels
        [0, 5, 9, 9, 0.7],  # overlaps only the first
        [50, 50, 60, 60, 0.95],
    ]
    assert jt.nms(boxes, 0.49).tolist() == [3, 1, 2]
    assert jt.nms(boxes, 0.5).tolist() == [3, 1, 0, 2]
    assert jt.nms(np.zeros((0, 5)), 0.5).shape == [0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x.sort(2), "axis 2"),
        (lambda x: x.argsort(dtype="bool"), "positions"),
        (lambda x: jt.zeros(300).argsort(dtype="uint8"), "positions below 300"),
        (lambda x: x.topk(5), "cannot take 5"),
        (lambda x: x.kthvalue(0), "rank 0"),
        (lambda x: x[:0].median(), "no element"),
        (lambda x: x.cumsum(-3), "axis -3"),
        (lambda x: x.unique(dim=2), "axis 2"),
        (lambda x: jt.searchsorted(x, x[:2]), "each row"),
        (lambda x: jt.nms(x, 0.5), "score"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(REFUSED, match=message):
        call(jt.zeros(3, 4))


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "int64", "uint32"])
def test_any_slice_of_a_sort_is_that_of_the_whole(dtype, device, rng):
    array = (rng.standard_normal((3, 301)) * 40).astype(np.int64).astype(dtype)
    if array.dtype.kind == "f":
        array[:, ::7] = rng.choice([np.nan, -np.nan, np.inf, -np.inf, -0.0, 1e-40], (3, 43))
    array[2] = np.sort(array[2])
    order = np.argsort(array, axis=1, kind="stable")
    for places in (np.s_[:, :20], np.s_[:, 150:151], np.s_[:, 290:], np.s_[:, 200:40:-9]):
        got = jt.argsort(jt.array(array, dtype), 1)[0][places]
        np.testing.assert_array_equal(got.numpy(), order[places])


def test_only_the_part_of_a_sort_that_is_read_is_sorted(monkeypatch):
    launched = []
    launch = cpu_device.sort_launch
    monkeypatch.setattr(cpu_device, "sort_launch", lambda *a: launched.append(a[1]) or launch(*a))
    clear_plans()
    jt.explain(jt.kthvalue(jt.zeros(90, 3).sync(), 31, 0)[0])
    assert [(each.first, each.last) for each in launched] == [(30, 30)]


def keys_of(kind, shape, rng):
    wide = rng.integers(-(1 << 63), 1 << 63, shape)
    if kind == "few integers":
        return wide % 37
    if kind == "close integers":  # they tie in the bits that fit beside a position
        return wide >> 60 << 60 | wide % 50
    floats = rng.standard_normal(shape)
    floats[..., ::11] = rng.choice([NAN, INF, -0.0, 0.0, 1, 1 + 2e-16], floats[..., ::11].shape)
    return wide if kind == "int64" else floats.astype(kind)


@pytest.mark.parametrize("kind", ["float32", "float64", "int64", "few integers", "close integers"])
def test_each_method_of_sorting_is_stable(kind, rng):
    for shape in (13, 77), (5, 2), (2, 3000), (2, 30), (1, 70_001):
        array = keys_of(kind, shape, rng)
        x, order = jt.array(array, array.dtype), np.argsort(array, axis=1, kind="stable")
        np.testing.assert_array_equal(x.argsort(1)[0].numpy(), order)
    np.testing.assert_array_equal(x.argsort(1)[0][:, 9000:9900].numpy(), order[:, 9000:9900])


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_scan_has_the_bits_of_a_loop_in_any_layout(axis, device, rng):
    array = rng.integers(-99, 99, (19, 29, 21)).astype("float32") * 2.0**20 + 1
    array[3, 5, 7] = NAN
    x, array = jt.array(array).transpose(2, 0, 1), array.transpose(2, 0, 1)
    np.testing.assert_array_equal(x.cumsum(axis).numpy(), array.cumsum(axis, float).astype("f"))
    expected = torch.tensor(array).cummax(axis)
    found = record_all(cummin_or_cummax, x, axis=axis, largest=True)
    for got, wanted in zip(found, expected, strict=True):
        np.testing.assert_array_equal(got.numpy(), wanted.numpy())


def test_a_scan_reads_its_operand_where_it_lies():
    x = jt.rand(40, 50).sync()
    assert [len(jt.explain(x.cumsum(axis), device="cpu").kernels) for axis in (0, 1)] == [1, 1]


def counted(library, keys, weights):
    keys, weights = library.tensor(keys), library.tensor(weights)
    return (
        *(keys.bincount(), keys.bincount(weights, 50), keys[:0].bincount(minlength=2)),
        *(keys.byte()[:9].bincount(), weights.histc(7, -2, 5), keys[:40].view(4, 10).mode(1)[0]),
        library.repeat_interleave(keys[:40] % 3),
        (keys[1:].view(7, 100, 100) < 3).nonzero(),
        *keys.unique(return_inverse=True, return_counts=True),
    )


def test_many_keys_are_counted_in_parts(device, rng):
    arrays = rng.integers(0, 37, 70_001), rng.integers(-9, 9, 70_001).astype("float32")
    for got, wanted in zip(counted(jitloom.torch, *arrays), counted(torch, *arrays), strict=True):
        np.testing.assert_array_equal(got.numpy(), wanted.numpy(), strict=True)
