"""Products beyond matrices, sparse arrays, point clouds, and Jittor's older names."""

import itertools

import numpy as np
import pytest
import torch
from array_cases import REFUSED, assert_all_equal
from layer_table import check_sizes_generalise, layer_case
from op_table import OpCase, check_case, given, integers, normal, uniform
from torch.nn import functional

import jitloom as jt
from jitloom import loss3d, nn, sparse

PLACES = given([[0, 2, 2, 0], [1, 0, 3, 1]], "int32")  # the last repeats the first


def dense(indices, values, shape=(3, 4)):
    return values.new_zeros(shape).index_put(tuple(indices), values, accumulate=True)


def gaps(a, b):
    return (a[:, :, None] - b[:, None]).square().sum(-1)


def chamfer(a, b):
    return gaps(a, b).min(2).values.sqrt()


COMPILED = [
    OpCase("kron", nn.kron, torch.kron, [normal(2, 3), normal(2, 2, 2)]),
    layer_case(
        "Bilinear",
        lambda: nn.Bilinear(3, 4, 2),
        torch.nn.Bilinear(3, 4, 2),
        [normal(2, 5, 3), normal(2, 5, 4)],
    ),
    OpCase(
        "histc",
        lambda x: (jt.histc(x, 5, -1, 1.5), jt.histc(x, 3)),
        lambda x: (torch.histc(x, 5, -1, 1.5), torch.histc(x, 3)),
        [normal(7, 9)],
        order=0,
    ),
    OpCase(
        "knn",
        lambda a, b: jt.knn(a, b, 2),
        lambda a, b: gaps(a, b).topk(2, largest=False),
        [normal(2, 4, 3), normal(2, 5, 3)],
    ),
    OpCase(
        "chamfer_loss",
        loss3d.ChamferLoss(bidirectional=True),
        lambda a, b: chamfer(a, b).mean() + chamfer(b, a).mean(),
        [normal(2, 4, 3), normal(2, 5, 3)],
    ),
    OpCase(
        "spmm",
        lambda i, v, y: sparse.spmm(sparse.sparse_array(i, v, (3, 4)), y),
        lambda i, v, y: dense(i, v) @ y,
        [PLACES, normal(4), normal(4, 5)],
        order=2,
    ),
]
UNCOMPILED = [
    OpCase("kron of nothing", nn.kron, torch.kron, [normal(0, 3), normal(1)]),
    *(
        OpCase(
            f"tensordot {dims}",
            lambda a, b, d=dims: nn.tensordot(a, b, d),
            lambda a, b, d=dims: torch.tensordot(a, b, d),
            [normal(2, 3, 4), normal(3, 4, 1)],
        )
        for dims in (0, 2, ([-1, 1], [1, 0]), ([0], [2]))
    ),
    OpCase(
        "histc of equals",
        lambda x: jt.histc(x, 4),
        lambda x: torch.histc(x, 4),
        [given([2, 2])],
        order=0,
    ),
    OpCase(
        "histc of infinities",
        lambda x: jt.histc(x, 2),
        lambda x: torch.histc(x[:3], 2),
        [given([0, 1, 4, np.inf, np.nan])],
        order=0,
    ),
    OpCase(
        "histc at the edges",
        lambda x: jt.histc(x, 2, 0, 2),
        lambda x: torch.histc(x, 2, 0, 2),
        [given([0, 1, 2, 3, np.nan, -np.inf])],
        order=0,
    ),
    OpCase(
        "chamfer_loss by channels",
        lambda a, b: loss3d.chamfer_loss(a, b, None, "BCN"),
        lambda a, b: chamfer(a.mT, b.mT),
        [normal(2, 2, 4), normal(2, 2, 1)],
    ),
    OpCase(
        "to_dense",
        lambda i, v: sparse.sparse_array(i, v, (3, 4)).t().to_dense(),
        lambda i, v: dense(i, v).T,
        [PLACES, normal(4)],
    ),
    OpCase(
        "spmm of no values",
        lambda i, v, y: sparse.sparse_array(i, v, (3, 4)) @ y,
        lambda i, v, y: dense(i, v) @ y,
        [integers(0, 1, 2, 0), normal(0), normal(4, 2)],
    ),
    OpCase(
        "DepthwiseConv",
        nn.DepthwiseConv(2, 1),
        lambda x, w: functional.conv2d(x, w, None, 2, 1, 1, 3),
        [normal(2, 3, 5, 5), normal(6, 1, 3, 3)],
    ),
    OpCase(
        "UpsamplingNearest2d",
        nn.UpsamplingNearest2d(2),
        torch.nn.UpsamplingNearest2d(None, 2),
        [normal(1, 2, 3, 2)],
    ),
    OpCase(
        "UpsamplingBilinear2d",
        nn.UpsamplingBilinear2d(2),
        torch.nn.Upsample(None, 2, "bilinear"),
        [normal(1, 2, 3, 2)],
    ),
    OpCase("numpy_cumsum", jt.numpy_cumsum, lambda x: x.cumsum(-1), [normal(2, 3)]),
    OpCase(
        "numpy_cumprod",
        lambda x: jt.misc.numpy_cumprod(x, 0),
        lambda x: x.cumprod(0),
        [uniform(1, 2, 3, 2)],
    ),
    OpCase("Var.stack", lambda x: x.stack(1), lambda x: torch.stack(list(x), 1), [normal(2, 3)]),
    OpCase("slice_var", lambda x: x.slice_var((1, slice(2))), lambda x: x[1, :2], [normal(2, 3)]),
]


@pytest.fixture
def uncompiled():
    with jt.flag_scope(device="reference"):
        yield


@pytest.mark.parametrize("case", COMPILED, ids=str)
def test_values_and_gradients(case, device, rng):
    check_case(case, rng)


@pytest.mark.parametrize("case", UNCOMPILED, ids=str)
def test_semantics(case, uncompiled, rng):
    check_case(case, rng)


def test_clouds_of_any_size_share_a_trace(uncompiled, rng):
    check_sizes_generalise(
        lambda x: loss3d.chamfer_loss(x, x * 2 + 1),
        lambda x: chamfer(x, x * 2 + 1).mean()[None],
        [(2, 5, 3), (4, 7, 3), (5, 9, 3)],
        rng,
    )


def test_the_earth_movers_distance_finds_a_shuffled_cloud(device, rng):
    cloud = np.array([list(itertools.product((0, 1), repeat=3))], np.float32)
    shifts = rng.uniform(-0.05, 0.05, cloud.shape).astype(np.float32)
    points, others = jt.array(cloud + shifts), jt.array(cloud[:, rng.permutation(8)])
    cost = loss3d.EarthMoverDistance()(points, others, "sum")
    np.testing.assert_allclose(jt.grad(cost, points).numpy(), 2 * shifts, atol=1e-3)
    np.testing.assert_allclose(cost.item(), np.square(shifts).sum(), 1e-2)


def test_the_earth_movers_layer_takes_settings_at_either_end(uncompiled):
    points, others = jt.zeros(2, 1, 3), jt.ones(2, 1, 3)
    layer = loss3d.EarthMoverDistance("none", dims="BCN")
    assert layer(points, others).tolist() == pytest.approx([3, 3], 1e-3)
    assert layer(points, others, "sum").item() == pytest.approx(6, 1e-3)
    assert layer(points, others, reduction="mean").item() == pytest.approx(3, 1e-3)


def test_the_earth_movers_distance_lets_no_point_take_more_than_its_share(uncompiled):
    points, others = jt.array([[[0.0], [0.1]]]), jt.array([[[0.0], [1.0]]])
    assert loss3d.earth_mover_distance(points, others).item() == pytest.approx(0.9**2, 1e-3)
    assert loss3d.earth_mover_distance(points[:, :1], others).item() == pytest.approx(1, 1e-3)


def test_the_reductions_by_name(uncompiled, rng):
    array, pairs = rng.integers(0, 8, (3, 5), np.int32), []
    kinds = [f"{kind}_{op}" for kind in ("logical", "bitwise") for op in ("and", "or", "xor")]
    for name in ["add", "multiply", "maximum", "minimum", *kinds]:
        wanted = getattr(np, name).reduce(array, 1, keepdims=True)
        pairs.append((getattr(jt, f"reduce_{name}")(array, 1, True), wanted))
        pairs.append((getattr(jt.array(array), f"reduce_{name}")(dims=[1]), wanted[:, 0]))
    assert_all_equal(pairs)


def test_candidate_keeps_the_rows_that_pass(device):
    x = jt.array([[1, 1], [0, 5], [2, 3], [4, 2], [3, 3]])
    assert x.candidate("@x(j, 0) > @x(i, 0) or @x(j, 1) > @x(i, 1)").tolist() == [0, 2, 4]
    assert jt.candidate(x[:0], "true", "int64").shape == [0]


def test_new_and_its_kin(uncompiled):
    x = jt.ones(2, 3, dtype="int16")
    made = [x.new(4), x.new(4, 2), x.new([7, 8]), jt.new(x)]
    assert [(each.dtype, each.shape) for each in made] == [
        ("int16", shape) for shape in ([4], [4, 2], [2], [0])
    ]
    assert_all_equal([(x.index_var(1), [[0, 1, 2]] * 2), (jt.index_var(x)[0], [[0] * 3, [1] * 3])])
    assert (jt.reuse_np_array(np.ones(2)).dtype, x.float_auto().dtype) == ("float64", "float32")
    assert isinstance(jt.finfo("float16"), jt.Finfo)
    assert nn.skip_init(nn.Linear, 2, 3, bias=False).weight.shape == [3, 2]


def test_location(device):
    x = jt.rand(2) + 1
    assert x.location() == "none"
    assert x.sync().location() == ("device" if device == "cuda" else "cpu")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.tensordot(jt.ones(2), jt.ones(2)), "over 2 axes"),
        (lambda: nn.tensordot(jt.ones(2), jt.ones(3), 1), "cannot pair"),
        (lambda: nn.tensordot(jt.ones(2, 2), jt.ones(2), ([0, 1], [0])), "cannot pair"),
        (lambda: nn.Bilinear(2, 3, 4)(jt.ones(1, 2), jt.ones(1, 2)), "bilinear has a weight"),
        (lambda: jt.histc(jt.ones(2), 0), "one bin"),
        (lambda: jt.histc(jt.ones(2), 2, 1, 0), "min <= max"),
        (lambda: jt.knn(jt.ones(1, 2, 3), jt.ones(1, 2, 3), 3), "cannot find 3"),
        (lambda: jt.knn(jt.ones(1, 2, 3), jt.ones(1, 2, 2), 1), "two clouds"),
        (lambda: loss3d.chamfer_loss(jt.ones(1, 2, 3), jt.ones(1, 2, 3), "max"), "reduction"),
        (lambda: loss3d.chamfer_loss(jt.ones(1, 2, 3), jt.ones(1, 2, 3), dims="NBC"), "dims"),
        (lambda: sparse.sparse_array([[0.5]], [1], [2]), "integer indices"),
        (lambda: sparse.sparse_array([[0]], [1], [2, 2]), r"indices of \[2, n\]"),
        (lambda: sparse.sparse_array([[0]], [1], [2]).t(), "two axes"),
        (lambda: sparse.sparse_array([[0], [0]], [1], [2, 2]) @ jt.ones(3, 2), "cannot multiply"),
        (lambda: (sparse.sparse_array([[2], [0]], [1], [2, 2]) @ jt.ones(2, 2)).sync(), "index 2"),
        (lambda: sparse.spmm(jt.ones(2, 2), jt.ones(2, 2)), "SparseVar"),
    ],
)
def test_bad_arguments(call, message, uncompiled):
    with pytest.raises(REFUSED, match=message):
        call()
