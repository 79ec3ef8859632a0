"""The CPU's fused attention against the reference device, which runs the graph as it is written."""

import math

import numpy as np
import pytest
from processes import run

import jitloom as jt
from jitloom import torch
from jitloom._engine.counters import COUNTERS
from jitloom._engine.runtime.flush import clear_plans
from jitloom.torch.nn.functional import dropout
from jitloom.torch.nn.functional import scaled_dot_product_attention as builtin

BOTH = ["attention", "attention_gradient"]
QUERIES, KEYS = 83, 139


def fused_calls(*results):
    calls = (repr(kernel.library_call) for kernel in jt.explain(*results).kernels)
    return [call for call in calls if call in BOTH]


def compare(function, arrays, *, calls=BOTH, wanted=3):
    """The first array is the result's gradient, and the `wanted` ones after it get gradients."""
    found = []
    for device in ("cpu", "reference"):
        with jt.flag_scope(device=device), np.errstate(all="ignore"):
            torch.manual_seed(0)
            seed, *inputs = map(torch.tensor, arrays)
            leaves = [x.requires_grad_() for x in inputs[:wanted]]
            results = [function(*inputs)]
            results += torch.autograd.grad(results[0], leaves, seed) if wanted else ()
            if device == "cpu":
                assert fused_calls(*results) == calls
            jt.sync_all()
            found.append([x.detach().numpy() for x in results])
    for got, want in zip(*found, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=2e-5)
    return found[0]


def operands(rng, queries=QUERIES, keys=KEYS, batch=(2, 3), width=20, value_width=7):
    sizes = (queries, value_width), (queries, width), (keys, width), (keys, value_width)
    return [rng.standard_normal((*batch, *size), np.float32) for size in sizes]


def seen_keys(rng):
    """Ragged edges, whole tiles that are hidden, and in the second sample rows that see nothing."""
    seen = (rng.random((2, 1, QUERIES, KEYS)) < 0.8) & np.tri(QUERIES, KEYS, 3, dtype=bool)
    seen[..., 0] = True
    seen[1, :, 60:70] = False
    return seen


def scores(q, k):
    return q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1])


def filled(q, k, v, seen):
    return scores(q, k).masked_fill(~seen, -math.inf).softmax(-1) @ v


def filled_and_multiplied(q, k, v, seen):
    return scores(q, k).masked_fill(~seen, -math.inf).softmax(-1).mul(seen) @ v


def added(q, k, v, seen):
    return (scores(q, k) + (1 - seen.float()) * torch.finfo(torch.float32).min).softmax(-1) @ v


def capped_in_a_window(q, k, v, _):
    distance = torch.arange(QUERIES)[:, None] - torch.arange(KEYS)
    slopes = torch.tensor([0.1, 0.2, 0.3])[:, None, None]
    logits = (scores(q, k) / 2).tanh() * 2 - slopes * distance
    return torch.where((distance >= 0) & (distance < 9), logits, -1e9).softmax(-1) @ v


def in_other_layouts(q, k, v, seen):
    """Heads join the batch, the keys come first, and no width is contiguous."""
    q, k, v = (x.flatten(0, 1).transpose(1, 2).contiguous() for x in (q, k, v))
    logits = torch.einsum("bdk,bdq->bkq", k, q).view(2, 3, KEYS, QUERIES) * 0.2
    weights = dropout((logits + seen.transpose(2, 3)).flatten(0, 1).softmax(1), 0.3)
    return torch.bmm(v, weights).view(2, 3, -1, QUERIES).transpose(2, 3)


def grouped_with_dropout(q, k, v, seen):
    return builtin(q, k[:, :1], v[:, :1], seen, dropout_p=0.2, enable_gqa=True)


FORMS = [
    builtin,
    filled,
    filled_and_multiplied,
    added,
    capped_in_a_window,
    in_other_layouts,
    grouped_with_dropout,
]


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.__name__)
def test_built_in_and_written_out_attention_is_fused(form, rng):
    compare(form, [*operands(rng), seen_keys(rng)])


def written_out_in_16_bits(q, k, v, seen):
    logits = scores(q, k) + (~seen).to(q.dtype) * torch.finfo(torch.float16).min
    return dropout(logits.softmax(-1, dtype=torch.float32).to(q.dtype), 0.1) @ v


@pytest.mark.parametrize(
    ("form", "dtype", "widths"),
    [
        (builtin, torch.bfloat16, (20, 70)),
        (builtin, torch.bfloat16, (20, 7)),
        (builtin, torch.float16, (20, 70)),
        (filled, torch.bfloat16, (20, 70)),
        (written_out_in_16_bits, torch.bfloat16, (20, 70)),
        (in_other_layouts, torch.bfloat16, (20, 70)),
        (grouped_with_dropout, torch.bfloat16, (20, 70)),
    ],
    ids=lambda each: getattr(each, "__name__", str(each)),
)
def test_16_bit_attention_is_fused_and_as_near_to_float32(form, dtype, widths, rng):
    arrays, seen = operands(rng, width=widths[0], value_width=widths[1]), seen_keys(rng)
    seen[..., 0] = True

    def results(device, computed_in):
        with jt.flag_scope(device=device):
            torch.manual_seed(0)
            seed, *leaves = (torch.tensor(x).to(dtype).to(computed_in) for x in arrays)
            jt.sync_all()
            found = [form(*(x.requires_grad_() for x in leaves), torch.tensor(seen))]
            found += torch.autograd.grad(found[0], leaves, seed)
            assert device != "cpu" or fused_calls(*found) == BOTH
            jt.sync_all()
            return [x.detach().float().numpy() for x in found]

    runs = ("cpu", dtype), ("reference", dtype), ("reference", torch.float32)
    for fused, unfused, exact in zip(*(results(*each) for each in runs), strict=True):
        assert np.linalg.norm(fused - exact) < 1.2 * np.linalg.norm(unfused - exact)


def test_float32_attention_keeps_a_rounding_of_its_weights(rng):
    q, k, v = map(torch.tensor, operands(rng)[1:])
    assert fused_calls(scores(q, k).softmax(-1).half().float() @ v) == []


def test_bfloat16_attention_as_lengths_and_widths_become_symbols(rng):
    clear_plans()
    for length, width in [(20, 16), (65, 34), (129, 6), (40, 130)]:
        packed, found = rng.standard_normal((2, length, 3, 2, width + 1), np.float32), []
        for device, dtype in ("cpu", torch.bfloat16), ("reference", torch.float32):
            with jt.flag_scope(device=device):
                x = torch.tensor(packed).bfloat16().to(dtype).requires_grad_()
                jt.sync_all()
                y = builtin(*x[..., 1:].permute(2, 0, 3, 1, 4), is_causal=True)
                found.append(torch.autograd.grad(y.square().sum(), x)[0].float().numpy())
        assert np.linalg.norm(found[0] - found[1]) < 0.01 * np.linalg.norm(found[1])


@pytest.mark.parametrize("operand", range(3))
@pytest.mark.parametrize("column", [0, 1])
def test_a_masked_bfloat16_infinity_spreads_as_it_would_unfused(operand, column, rng):
    arrays, found = operands(rng, value_width=70)[1:], []
    arrays[operand][0, 0, -1, column] = math.inf
    for device in ("cpu", "reference"):
        with jt.flag_scope(device=device), np.errstate(all="ignore"):
            q, k, v = (torch.tensor(x).bfloat16() for x in arrays)
            found.append(builtin(q, k, v, is_causal=True).isfinite().numpy())
    np.testing.assert_array_equal(*found)


@pytest.mark.parametrize("form", [builtin, added], ids=lambda form: form.__name__)
@pytest.mark.parametrize("poison", [math.inf, math.nan, 1e30])
@pytest.mark.parametrize("operand", range(4))
def test_a_hidden_tile_is_skipped_only_where_that_changes_nothing(form, operand, poison, rng):
    arrays = operands(rng)
    arrays[operand][0, 1, -1, 2] = poison  # no query sees the last key
    if math.isfinite(poison) and operand < 2:
        arrays[operand][0, 1, -1, 2] = 8
    compare(form, [*arrays, seen_keys(rng)])


def test_a_score_that_outweighs_a_finite_mask_is_not_skipped(rng):
    arrays, bias = operands(rng), np.where(np.tri(QUERIES, KEYS), 0, -200).astype(np.float32)
    arrays[1][0, 0, 0], arrays[2][0, 0, -1] = 8, 8
    result, *_ = compare(builtin, [*arrays, bias], calls=BOTH[:1], wanted=0)
    np.testing.assert_allclose(result[0, 0, 0], arrays[3][0, 0, -1], rtol=1e-5)


@pytest.mark.parametrize(
    ("change", "skips"),
    [
        (lambda x, seen: x.masked_fill(~seen, -math.inf), True),
        (lambda x, seen: x.tanh() + seen.float().log(), True),
        (lambda x, seen: x.sin() + seen.float().log(), False),  # its extremes lie anywhere
        (lambda x, seen: x, False),
    ],
)
def test_tiles_are_tested_for_skipping_where_a_mask_can_be_bounded(change, skips, rng):
    _, q, k, v = map(torch.tensor, operands(rng))
    y = change(scores(q, k), torch.tensor(seen_keys(rng))).softmax(-1) @ v
    (call,) = (each for each in jt.explain(y).kernels if each.library_call)
    assert call.source.count("f32_t *restrict tiles") == 1 + skips  # the logits, and their ceiling


def test_lengths_share_a_plan(rng):
    clear_plans()
    plans = []
    for queries, keys in [(70, 75), (81, 99), (129, 66), (200, 321)]:
        arrays = operands(rng, queries, keys, batch=(2,), width=72, value_width=16)
        before = COUNTERS.plans
        compare(lambda q, k, v: builtin(q, k, v, is_causal=True), arrays)
        plans.append(COUNTERS.plans - before)
    assert plans[1] > 0
    assert plans[2:] == [0, 0]


def test_weights_that_something_else_reads_are_not_fused(rng):
    def with_entropy(q, k, v):
        weights = scores(q, k).softmax(-1)
        return weights @ v - (weights * weights.log()).sum(-1, keepdim=True)

    compare(with_entropy, operands(rng, 16, 16), calls=[], wanted=0)


def test_one_query_is_not_fused(rng):
    compare(builtin, operands(rng, 1, 16), calls=[], wanted=0)


def test_the_memory_of_written_out_attention_grows_as_its_length_does():
    def temporary_bytes(length):
        clear_plans()
        x = torch.tensor(np.ones((16, length, 16), np.float32), requires_grad=True)
        y = filled(x, x, x, torch.ones(length, length, dtype=torch.bool).tril())
        return jt.explain(*torch.autograd.grad(y.square().sum(), x)).temporary_bytes

    assert temporary_bytes(4096) < 2.1 * temporary_bytes(2048)


ONE_HEAD = """
import zlib, numpy as np, jitloom as jt
q, k, v = map(jt.array, np.random.default_rng(0).standard_normal((3, 600, 16), np.float32))
y = jt.nn.scaled_dot_product_attention(q, k, v, is_causal=True)
results = [y, *jt.grad(y.sqr(), [q, k, v])]
jt.sync(results)
print([zlib.crc32(x.numpy().tobytes()) for x in results])
"""


def test_any_number_of_threads_gives_the_same_bits():
    assert run(ONE_HEAD, OMP_NUM_THREADS="1") == run(ONE_HEAD, OMP_NUM_THREADS="3")
