"""Generated kernels against the reference device, at sizes that the op tables do not reach."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
from cuda_kernels import assert_nvrtc_compiles, planning_only, run_emulated
from op_table import TOLERANCES
from random_programs import compare_with_reference

import jitloom as jt
from jitloom import nn, torch
from jitloom._engine.compiler.loop_passes import simt_schedule
from jitloom._engine.runtime.executable import OBSERVERS
from jitloom._engine.runtime.flush import clear_plans
from jitloom.quantization import quantize

FLOATS = ("float32", "float64", "float16", "bfloat16")
INTEGERS = ("int8", "uint8", "int16", "int32", "int64")


class Data:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def normal(self, *shape, dtype="float32"):
        return jt.array(self.rng.standard_normal(shape), dtype)

    def whole(self, low, high, *shape, dtype="int32"):
        return jt.array(self.rng.integers(low, high, shape), dtype)


def elementwise(data, length, dtype):
    x, y = (data.normal(length, dtype=dtype) for _ in range(2))
    return [(x * y + 1).tanh(), x > y, (x * 0 + 7).cast("int8"), x[1:] + y[:-1]]


def broadcasts(data, rows, columns, dtype):
    x, bias = data.normal(rows, columns, dtype=dtype), data.normal(columns, dtype=dtype)
    return [x + bias, x.transpose() * 2, nn.pad(x, (4, 4, 1, 0)) + 1, x[:, ::-1] - x[:, :1]]


def reductions(data, shape, axes, dtype="float32"):
    x = data.normal(*shape, dtype=dtype)
    return [x.mean(axes), x.max(axes), (x > 0).sum(axes), (x > 3).any(axes)]


def rows(data, count, length, dtype="float32"):
    x = data.normal(count, length, dtype=dtype)
    y, z = nn.softmax(x, 1), nn.layer_norm(x, (length,))
    return [y * length, z, jt.grad(z * x.detach().sin(), x), *x.argmax(1)]


def class_sums(data):
    """They are siblings, and so share a kernel."""
    x, labels = data.normal(512, 8, dtype="float64"), data.whole(0, 30, 512, 1)
    return [(x * (labels == c)).sum(0) for c in range(30)]


def batch_norm(data, shape):
    x = data.normal(*shape)
    y = nn.BatchNorm(shape[1])(x)
    return [y, jt.grad(y * x.detach().sin(), x)]


def scatters(data, dtype):
    """Small whole numbers, whose sums are exact in any order."""
    positions = data.whole(0, 37, 3000)
    x = data.whole(-1 if dtype != "uint8" else 0, 2, 3000, 3, dtype=dtype)
    scatter = partial(
        x.reindex_reduce, shape=[37, 3], indexes=["@e0(i0)", "i1"], extras=[positions]
    )
    return [scatter("add"), scatter("maximum"), scatter("minimum"), (x + 1)[positions]]


def embedding(data, dtype):
    table = data.normal(50, 64, dtype=dtype)
    y = nn.embedding(data.whole(0, 50, 8, 40), table)
    return [y, jt.grad(y * y, table)]


def sorts(data, count, length, dtype):
    x = data.whole(-40, 40, count, length, dtype=dtype)
    if dtype in FLOATS:
        x = x / (x % 7).abs().minimum(1)  # infinities and NaN
    return [*x.argsort(1), *x.argsort(1, descending=True)]


def scans(data, count, length, dtype):
    x = data.whole(-1, 2, count, length, dtype=dtype)
    return [x.cumsum(1), x.cumsum(0), (x.abs() * 2 - 1).cumprod(1), x.nonzero()]


def long_sorts(data, count, length, dtype):
    """Keys that differ in every byte, with ties, both zeros, infinities and NaNs of both signs."""
    bits = data.rng.integers(256, size=(count, length // 2, 8), dtype=np.uint8).view(dtype)
    x = data.rng.permuted(np.tile(bits[..., 0], 2), axis=1)
    if dtype in FLOATS:
        x[:, 5:11] = 0.0, -0.0, np.inf, -np.inf, 0.0, -np.nan
    x = jt.array(x, dtype)
    return [x.argsort(1)[0], x.argsort(1, descending=True)[0]]


def long_scans(data, count, length, dtype):
    x = data.whole(-1000, 1001, count, length, dtype=dtype)
    peaks = torch.cummax(torch.from_dlpack(x.numpy()), 1).values.as_var()
    return [x.cumsum(1), ((x > 0) * 2 - 1).cast(dtype).cumprod(1), peaks]


def products(data, dtype):
    a, b = data.normal(3, 20, 24, dtype=dtype), data.normal(3, 24, 16, dtype=dtype)
    results = [a @ b, a @ a.transpose(1, 2), a.transpose(1, 2) @ a, a[:, 1:, 3:] @ b[0, 3:, 1:]]
    return [*results, *jt.grad(results[0], [a, b])]


def convolutions(data, dtype):
    x, w = data.normal(2, 8, 11, 10, dtype=dtype), data.normal(12, 4, 3, 2, dtype=dtype)
    y = nn.conv2d(x, w, None, (2, 1), (1, 2), (1, 2), groups=2)
    return [y, *jt.grad(y * y, [x, w])]


def overlapping_windows(data):
    """cuDNN has no convolution over four axes."""
    x, w = data.normal(2, 3, 4, 3, 2, 3), data.normal(3, 4, 2, 2, 2, 2)
    w[0, 0, 0, 0, 0, 0] = np.inf
    space = [2, 3, 4, 4, 3, 2, 3, 2, 2, 2, 2]
    products = x.broadcast(space, [2, 7, 8, 9, 10]) * w.broadcast(space, [0, 3, 4, 5, 6])
    at = ["i0", "i2", "i3+i7", "i4+i8", "i5+i9", "i6+i10"]
    y = products.reindex_reduce("add", [2, 4, 5, 4, 3, 4], at)
    kernels = jt.explain(y, device="cuda").kernels
    assert [type(each.library_call).__name__ for each in kernels if each.library_call] == ["Gemm"]
    return [y]


def read_from_copies(data):
    x = data.normal(2, 24, 24, 32).permute(0, 3, 1, 2)
    depthwise = nn.conv2d(x, data.normal(32, 1, 3, 3), stride=2, padding=1, groups=32)
    space = [1, 8, 4, 16, 16, 3, 3]
    windows = data.normal(1, 4, 16, 16).reindex(space, ["i0", "i2", "i3-1+i5", "i4-1+i6"])
    distances = (windows - data.normal(8, 4, 3, 3).broadcast(space, [0, 3, 4])).abs()
    normed = nn.group_norm(x, 8, data.normal(32), data.normal(32))
    return [depthwise, jt.grad(depthwise.sin(), x), distances.mean([2, 5, 6]), normed]


def split_k(data):
    product = data.normal(1 << 15, 3).transpose() @ data.normal(1 << 15, 5)
    calls = [kernel.library_call for kernel in jt.explain(product, device="cuda").kernels]
    assert [call.batch for call in calls if call] == [32]
    return [product / 256]


def random_numbers(data):
    jt.seed(3)
    return [jt.rand(5000), jt.randn(70, 90), jt.randint(0, 1000, (4099,))]


def loops(data):
    xs, weight, start = data.normal(5, 3, 4), data.normal(4, 4), data.normal(3, 4)

    def step(h, x):
        inner, _ = jt.scan(lambda y, _: (y.sin() + x, None), (h @ weight).tanh(), None, 2)
        return inner, inner.cumsum(1).max(0)

    last, ys = jt.scan(step, start, xs)
    return [last, ys, *jt.grad(ys.sqr().sum(), [xs, weight, start])]


def per_sample(data):
    table, weight = data.normal(9, 4), data.normal(3, 4, 2)

    def loss(codes):
        return nn.conv1d(table[codes].transpose()[None], weight).sin().sum()

    grads = jt.vmap(lambda codes: jt.grad(loss(codes), [table, weight]))(data.whole(0, 9, 3, 5))
    return [*grads, jt.hessian(lambda x: (table @ x).logsumexp(0))(data.normal(4))]


def sparse_updates(data):
    tables = []
    for optimizer in (torch.optim.SGD, torch.optim.SparseAdam):
        table = torch.tensor(data.rng.standard_normal((500, 6)), dtype=torch.float32)
        step = optimizer([table.requires_grad_()], 0.1).step
        for _ in range(2):
            table.grad, codes = None, torch.tensor(data.rng.integers(0, 9, (3, 4)) * 60)
            torch.nn.functional.embedding(codes, table, sparse=True).sin().sum().backward()
            step()
        tables.append(table.detach().as_var())
    return tables


def regions(data):
    xs, weight, outputs = data.normal(200, 3), data.normal(3), [jt.zeros(3)]
    for t in range(200):
        outputs.append((outputs[-1] * weight + xs[t]).tanh())
    results, runs = [y := jt.stack(outputs), *jt.grad(y, [xs, weight])], []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(OBSERVERS, "of_runs", [lambda run: nullcontext(runs.append(run))])
        jt.sync(results)
    assert len(runs) > 2 * len({run.plan for run in runs})
    return results


def spectra(data):
    x = data.normal(3, 6, 70)
    spectrum = jt.fft.rfft2(x)
    back = jt.fft.irfft(spectrum * spectrum)
    return [spectrum.real, spectrum.imag, back, jt.grad(back.sin(), x)]


def matrices(data):
    a, b = (torch.tensor(data.rng.standard_normal((20, 4, n))).requires_grad_() for n in (4, 2))
    square, linalg = a @ a.mT + torch.eye(4), torch.linalg
    solved = linalg.solve_triangular(linalg.cholesky(square), b, upper=False)
    results = [solved, linalg.inv(square), linalg.det(square), linalg.solve(square, b)]
    results += torch.autograd.grad(solved.sum() + results[1].sum(), [a, b])
    return [each.as_var() for each in results]


def blocked_attention(data):
    operands = [data.normal(1, 512, 4, dtype="bfloat16") for _ in range(3)]
    y = jt.attention.scaled_dot_product_attention(*operands, is_causal=True)
    return [y, *jt.grad(y * y, operands)]


def quantized(data, scheme, weight_only):
    jt.seed(2)
    model = quantize(nn.Sequential(nn.Linear(128, 48)), scheme, weight_only=weight_only)
    return [model(data.normal(rows, 128)) for rows in (1, 20)]


def each_of(program, *arguments):
    return [(program, *each) for each in arguments]


GROUPS = {
    "copies and split-K": [(read_from_copies,), (overlapping_windows,), (split_k,)],
    "elementwise": [
        *each_of(elementwise, *[(8203, dtype) for dtype in FLOATS]),
        *each_of(broadcasts, (130, 64, "float32"), (67, 126, "float16"), (100, 88, "bfloat16")),
        (random_numbers,),
    ],
    "sizes that change": [
        *each_of(elementwise, *[(n, "float32") for n in (5000, 6001, 7002, 3)]),
        *each_of(reductions, *[((n,), [0]) for n in (10, 70_001, 33, 5000)]),
        *each_of(long_scans, *[(1, n, "int32") for n in (50, 60, 17_000)]),
        *each_of(long_sorts, *[(1, n, "int16") for n in (50, 60, 4200)]),
        *each_of(rows, (5, 64), (7, 132), (3, 4100), (2, 7)),
    ],
    "reductions along rows": each_of(
        reductions,
        ((301, 3), [1]),
        ((35, 64), [1]),
        ((19, 100), [1]),
        ((5, 1000), [1]),
        ((3, 9001), [1]),
        ((140_000,), [0]),
        ((2, 50_003), [1]),
        ((9, 2048), [1], "float16"),
        ((4, 40_000), [1], "bfloat16"),
        ((6, 700), [1], "float64"),
    ),
    "reductions down columns": each_of(
        reductions,
        ((12, 300), [0]),
        ((200, 33), [0]),
        ((3001, 20), [0]),
        ((40, 4096), [0]),
        ((16, 5, 30, 30), [0, 2, 3]),
        ((1030, 24), [0], "float16"),
        ((90, 50), [0], "float64"),
    ),
    "many reductions in a kernel": [(class_sums,)],
    "dependent reductions": [
        *each_of(rows, (33, 10), (9, 768), (2, 5001), (6, 512, "float16"), (6, 96, "bfloat16")),
        *each_of(batch_norm, ((8, 6, 20, 20),), ((700, 12),)),
    ],
    "scatters": [
        *each_of(scatters, *[(dtype,) for dtype in FLOATS + INTEGERS]),
        *each_of(embedding, ("float32",), ("float16",), ("bfloat16",)),
    ],
    "sorts and scans": [
        *each_of(sorts, (5, 100, "float32"), (2, 1000, "int64"), (1, 4096, "float16")),
        *each_of(scans, (5, 100, "float32"), (2, 3000, "int32"), (2, 9000, "float64")),
        (scans, 3, 60, "bfloat16"),
    ],
    "long rows": [
        *each_of(long_sorts, (2, 4100, "float32"), (1, 4130, "int64"), (1, 5000, "int8")),
        *each_of(long_scans, (2, 17_001, "float32"), (1, 20_480, "int32")),
    ],
    "loops and transforms": [(loops,), (per_sample,), (sparse_updates,), (regions,)],
    "spectra, matrices and attention": [(spectra,), (matrices,), (blocked_attention,)],
    "quantised products": each_of(quantized, ("int8", False), ("int8", True), ("int4", True)),
    "libraries": [(program, dtype) for program in (products, convolutions) for dtype in FLOATS],
}


def compare(program, *arguments):
    results = program(Data(), *arguments)
    jt.sync(results)
    with jt.flag_scope(device="reference"):
        expected = [each.numpy() for each in program(Data(), *arguments)]
    for number, (result, want) in enumerate(zip(results, expected, strict=True)):
        got = result.numpy()
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if result.dtype.is_float():
            got, want = got.astype(np.float64), want.astype(np.float64)
            tolerance = TOLERANCES[str(result.dtype)]
            least = tolerance * np.abs(want[np.isfinite(want)]).max(initial=0)
            np.testing.assert_allclose(got, want, tolerance, least, err_msg=f"result {number}")
        else:
            np.testing.assert_array_equal(got, want, err_msg=f"result {number}")


def compare_at_fixed_sizes(program, *arguments):
    clear_plans()  # or an earlier case of the same structure would make the sizes symbolic
    compare(program, *arguments)


@pytest.fixture(scope="module", params=GROUPS)
def outcome(request):
    cases = GROUPS[request.param]
    check = compare if request.param == "sizes that change" else compare_at_fixed_sizes
    return run_emulated({f"{c[0].__name__}{c[1:]}": partial(check, *c) for c in cases})


def test_kernels_match_the_reference(outcome):
    outcome.raise_failures()


def test_kernels_compile(outcome):
    assert_nvrtc_compiles(outcome.sources, optimised=False)


KINDS = {
    "elementwise": {
        "4 lanes": lambda s: s.lanes == 4,
        "8 lanes": lambda s: s.lanes == 8,
        "a tail": lambda s: s.has_tail,
    },
    "reductions along rows": {
        "part of a warp": lambda s: s.group_is_adjacent and 1 < s.group < 32,
        "a warp": lambda s: s.group_is_adjacent and s.group == 32,
        "a block": lambda s: s.group_is_adjacent and s.group == 1024,
        "a split": lambda s: s.nest.split,
    },
    "reductions down columns": {
        "a strided group": lambda s: s.group > 1 and not s.group_is_adjacent,
        "a split": lambda s: s.nest.split,
    },
    "scatters": {
        "an atomic sum": lambda s: s.is_atomic and s.nest.stores[0].combine == "add",
        "a compare-and-swap": lambda s: s.is_atomic and s.nest.stores[0].combine == "maximum",
    },
}


def schedules_of(results):
    return [kernel.schedule for kernel in jt.explain(*results).kernels if kernel.schedule]


@pytest.mark.parametrize("group", KINDS)
def test_the_sizes_reach_each_kind_of_kernel(group):
    schedules = []
    with planning_only():
        for program, *arguments in GROUPS[group]:
            clear_plans()
            schedules += schedules_of(program(Data(), *arguments))
    assert [kind for kind, test in KINDS[group].items() if not any(map(test, schedules))] == []


def random_programs(seeds, size_seeds=1):
    return {
        f"program {seed}, sizes {sizes}": partial(compare_with_reference, "cuda", seed, sizes)
        for seed in seeds
        for sizes in range(size_seeds)
    }


@pytest.mark.parametrize("first", range(0, 60, 20))
def test_random_programs(first):
    run_emulated(random_programs(range(first, first + 20))).raise_failures()


def test_random_programs_as_sizes_change():
    run_emulated(random_programs(range(1000, 1008), size_seeds=4)).raise_failures()


def test_random_programs_with_64_bit_indices(monkeypatch):
    monkeypatch.setattr(simt_schedule, "_has_32_bit_indices", lambda nest: False)
    run_emulated(random_programs(range(60, 70))).raise_failures()
    with planning_only():
        assert [each.index_bits for each in schedules_of([jt.ones(3)])] == [64]


def test_arrays_of_billions_of_elements_get_64_bit_indices():
    with planning_only() as sources:
        x = jt.ones(1 << 16, 3 << 14).sync()
        results = [x.transpose() + 1, x.sum(1), nn.softmax(x, 1)]
        assert {each.index_bits for each in schedules_of(results)} == {64}
        jt.sync(results)
    assert_nvrtc_compiles(sources)


@pytest.mark.slow
def test_sixty_sums_down_columns_fit_in_shared_memory():
    with planning_only() as sources:
        x, labels = jt.ones(8192, 256).sync(), jt.zeros((8192, 1), "int32").sync()
        jt.sync([(x * (labels == c)).sum(0) for c in range(60)])
    assert_nvrtc_compiles(sources, optimised=False)


@pytest.mark.parametrize("op", [lambda x: x.argsort(0)[0], lambda x: x.cumsum(0)])
def test_a_long_row_is_shared_among_many_blocks(op):
    with planning_only() as sources:
        y = op(jt.ones(1 << 24).sync())
        calls = [each.library_call for each in jt.explain(y).kernels if each.library_call]
        y.sync()
    assert all(call.blocks > 1000 or call.sizes[0] <= 4096 for call in calls)
    assert max(call.blocks for call in calls) > 1000
    assert_nvrtc_compiles(sources)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("length", "dropout"), [(64, 0), (64, 0.1), (2048, 0)])
def test_every_product_of_16_bit_attention_is_on_tensor_cores(dtype, length, dropout):
    with planning_only():
        operands = [jt.ones((2, 2, length, 16), dtype).sync() for _ in range(3)]
        y = jt.attention.scaled_dot_product_attention(*operands, dropout_p=dropout, is_causal=True)
        kernels = jt.explain(y, *jt.grad(y * y, operands)).kernels
    factors = [each.library_call.operand_type.name for each in kernels if each.library_call]
    assert len(factors) >= 6
    assert set(factors) == {dtype}
