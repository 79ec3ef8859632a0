"""Results at the edges: 16-bit rounding, singular points, the ends of ranges, huge arguments."""

import math

import numpy as np
import pytest
from differential import agree, real_torch, with_gradients

import jitloom.torch as torch

F = torch.nn.functional


def evaluated(expression, torch, **names):
    scope = {"torch": torch, "F": torch.nn.functional, "inf": math.inf}
    return eval(expression, scope | names)


SEVERAL_STEPS = [
    "torch.addmm(c, a, b, beta=0.3, alpha=0.7)",
    "torch.addmv(v, a, b[0], alpha=0.7)",
    "torch.baddbmm(c, a[None], b[None], alpha=0.7)",
    "torch.addr(c, v, b[0], beta=0.3)",
    "torch.addbmm(c, a.view(2, 6, 3), b.view(2, 3, 6), alpha=0.7)",
    "F.linear(a, b, v)",
    "F.linear(a, b, c)",
    "F.bilinear(a, b, c.expand(6, 6, 6), v)",
    "F.conv1d(a, b.view(2, 6, 3), v[:2])",
    "F.conv_transpose1d(a, b.view(6, 2, 3), v[:2])",
    "a.add(b, alpha=0.3)",
    "a.addcmul(b, c, value=0.3)",
    "a.addcdiv(b, c, value=0.3)",
    "a.lerp(b, 0.3)",
    "a.lerp(b, c)",
    "a[:3].cross(b[:3], 0)",
    "torch.trapezoid(a, b)",
    "a.logit(0.2)",
    "a.dist(b, 3)",
    "torch.cdist(a, b)",
    "F.pdist(a)",
    "a.nanmean(0)",
    "F.pairwise_distance(a, b)",
    "F.cosine_similarity(a, b)",
    "torch.linalg.vecdot(a, b)",
    "F.triplet_margin_loss(a, b, c, reduction='none')",
    "F.mse_loss(a, b, reduction='none')",
    "F.huber_loss(a, b, 'none', 0.7)",
    "F.smooth_l1_loss(a, b, reduction='none', beta=0.7)",
    "F.elu(a, 0.3)",
    "F.softshrink(a, 0.3)",
    "a.index_add(0, i[0], b, alpha=0.3)",
    "a.scatter_reduce(0, i, b, 'mean')",
    "F.embedding_bag(i, a, mode='sum', per_sample_weights=b)",
]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_16_bit_op_rounds_once(dtype, on_reference, rng):
    narrow = {name: torch.tensor(rng.normal(size=(6, 6))).to(dtype) for name in "abc"}
    narrow["v"] = torch.tensor(rng.normal(size=6)).to(dtype)
    wide = {name: x.float() for name, x in narrow.items()}
    codes = torch.tensor(rng.integers(6, size=(6, 6)))
    for expression in SEVERAL_STEPS:
        found, wanted = (evaluated(expression, torch, i=codes, **x) for x in (narrow, wide))
        assert found.dtype is dtype, expression
        assert found.tolist() == wanted.to(dtype).tolist(), expression


def test_a_float16_product_may_pass_out_of_range_on_its_way(device):
    x, bias = torch.full((8, 32), 50.0).half(), torch.full((8,), -6e4).half()
    assert F.linear(x, x, bias).unique().tolist() == [20000]
    assert F.conv1d(x[..., None], x[..., None], bias).unique().tolist() == [20000]
    assert torch.addmm(bias, x, x.T, beta=0, alpha=0.25).unique().tolist() == [20000]


@pytest.mark.parametrize("dtypes", [["bfloat16"], ["float64"]], ids=str)
def test_the_norm_of_gradients_has_their_dtype(dtypes, on_reference):
    def snippet(torch):
        grads = [torch.full((3,), 2.0, dtype=getattr(torch, name)) for name in dtypes]
        return torch.nn.utils.get_total_norm(grads)

    agree(snippet)


@pytest.mark.parametrize(
    "expression",
    [
        "torch.atan2(x, y)",
        "x.angle()",
        "torch.complex(x, y).angle()",
        "x.hypot(y + inf)",
        "torch.complex(x, y).sgn()",
        "torch.complex(x, y).abs()",
        "(x + inf) ** 0",
        "torch.complex(x[1:], y[1:]).sqrt()",
        "torch.special.entr(x.abs().detach() + x * 0 + y)",
        "torch.cdist(x.view(2, 3), y.view(2, 3), inf)",
    ],
)
def test_gradients_at_singular_points(expression, on_reference):
    points = np.float32([[0, 0, 0, -1, 1, 2], [0, 1, -1, 0, 0, 2]])

    def snippet(torch):
        return with_gradients(torch, lambda x, y: evaluated(expression, torch, x=x, y=y), *points)

    agree(snippet)


@pytest.mark.parametrize(
    "expression",
    [
        "torch.arange(0.5, 3.1, 1.5, dtype=torch.int64)",
        "torch.arange(0.5, 3.1, 1.5, dtype=torch.int32)",
        "torch.linspace(4.3, -3, 9, dtype=torch.int64)",
        "torch.logspace(1.5, 2, 3, dtype=torch.int64)",
        "torch.addmm(n, n, n, beta=2.5, alpha=0.6)",
        "torch.addr(n > 0, n[0] > 0, n[1] > 2, beta=True)",
        "F.avg_pool1d(n, 2), F.avg_pool2d(n[None], 2, 1, 1, count_include_pad=False)",
        "torch.einsum('ij->i', n.byte()), torch.unravel_index(n[2].byte(), (3, 3))",
        "n.char().scatter_reduce(0, n * 0, n.char(), 'mean')",
        "torch.tensor(True).sum_to_size(()), torch.linalg.vander(n[0, 0], N=2)",
    ],
)
def test_integers_stay_integers(expression, on_reference):
    agree(lambda torch: evaluated(expression, torch, n=torch.arange(-4, 5).view(3, 3) * 3 // 2))


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        ("float16", -3, -2),
        ("bfloat16", 0, 0.7),
        ("float32", 2**22, 2**22 + 2),
        ("float64", 2**52, 2**52 + 4),
    ],
)
def test_uniform_draws_stay_below_their_bound(dtype, low, high, device):
    draws = torch.empty(20_000, dtype=getattr(torch, dtype)).uniform_(low, high)
    assert draws.min() == low
    assert draws.max() < high


def test_each_float_of_a_coarse_range_is_drawn_as_often(on_reference):
    draws = torch.empty(40_000, dtype=torch.bfloat16).uniform_(128, 132)
    np.testing.assert_allclose(draws.unique(return_counts=True)[1].numpy(), [10_000] * 4, 0.05)


def test_random_integers_stay_in_range_in_a_float_that_skips_some(on_reference):
    draws = torch.randint(-1001, 1000, (20_000,), dtype=torch.bfloat16).float()
    assert (draws.min().item(), draws.max().item()) == (-1000, 996)


@pytest.mark.parametrize("shape", [9999.0, 1e4, 1e7, 1e16, 1e300])
def test_the_incomplete_gamma_function_of_a_huge_shape(shape, on_reference):
    def snippet(torch):
        a = torch.tensor(shape, dtype=torch.float64)
        x = a + a.new_tensor([-3, -0.01, 0, 1, 4]) * a.sqrt()
        return torch.igamma(a, x), torch.igammac(a, x), torch.igamma(a, a.new_tensor([0.1, 3]) * a)

    agree(snippet, tolerance=1e-7)


def test_a_gamma_sample_of_a_huge_shape_has_a_gradient(on_reference):
    shapes = torch.tensor([1e4, 1e20], dtype=torch.float64, requires_grad=True)
    drawn = torch.distributions.Gamma(shapes, 1.0).rsample()
    drawn.sum().backward()
    np.testing.assert_allclose(shapes.grad.numpy(), (drawn / shapes).sqrt().tolist(), 1e-3)


def test_the_svd_of_a_matrix_with_an_infinity_ends(on_reference):
    matrices = torch.tensor([[[math.inf, 1, 1], [1, 1, 2], [1, 1, 1]], np.eye(3).tolist()])
    for result in torch.linalg.svd(matrices).U, torch.linalg.pinv(matrices):
        assert result.isnan().flatten(1).all(1).tolist() == [True, False]


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((1, 1, 2, 5), {"scale_factor": 2.1}),
        ((1, 1, 70, 5), {"scale_factor": 2.1}),
        ((1, 1, 9), {"scale_factor": 1.1}),
        ((1, 1, 14), {"size": 46}),
        ((1, 1, 2), {"size": 82}),
        ((1, 1, 2, 2), {"size": (3, 41), "mode": "nearest-exact"}),
    ],
    ids=str,
)
def test_the_nearest_pixel_is_pytorchs(shape, settings, device):
    pixels = np.arange(math.prod(shape), dtype="f4").reshape(shape)
    wanted = real_torch.nn.functional.interpolate(real_torch.tensor(pixels), **settings)
    assert F.interpolate(torch.tensor(pixels), **settings).tolist() == wanted.tolist()


@pytest.mark.parametrize(
    "expression",
    [
        "torch.einsum('iji->ji', x)",
        "torch.einsum('iii->i', x)",
        "torch.einsum('...ji', x)",
        "torch.einsum('ijk->ijk', x)",
        "torch.einsum('iij->j', x)",
        "x.sum_to_size(2, 2, 2)",
        "x.sum_to_size(2, 1, 2)",
    ],
)
def test_a_result_shares_its_operands_elements_where_pytorchs_does(expression, on_reference):
    def snippet(torch):
        x = torch.arange(8.0).view(2, 2, 2)
        return evaluated(expression, torch, x=x).mul_(-1), x

    agree(snippet)


@pytest.mark.parametrize(
    "expression",
    [
        "torch.istft(z, 3, 1, window=z[1], center=False, return_complex=True)",
        "torch.linalg.pinv(z, hermitian=True)",
    ],
)
def test_a_complex_operand_is_conjugated_as_in_pytorch(expression, on_reference, rng):
    z = rng.normal(size=(3, 3)) + 1j * rng.normal(size=(3, 3))
    agree(lambda torch: evaluated(expression, torch, z=torch.tensor(z)))


def test_the_parts_of_a_complex_tensor_can_be_assigned(on_reference):
    def snippet(torch):
        z, x = torch.tensor([1 + 2j, 3j]), torch.zeros(2)
        first = z[:1]
        z.imag, x.real = 7, torch.ones(1)
        z.real *= 2
        return z, first, x

    agree(snippet)
