from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from layer_table import check_sizes_generalise, layer_case
from op_table import OpCase, booleans, check_case, given, normal

import jitloom as jt
from jitloom import nn
from jitloom._engine.backends import device_named
from jitloom._engine.ops import attention as maths
from jitloom._engine.runtime.flush import clear_plans


def row(
    name,
    *extra,
    shapes=((2, 3, 4, 5), (2, 3, 6, 5), (2, 3, 6, 2)),
    dtype="float32",
    order=1,
    **settings,
):
    def theirs(*args):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return F.scaled_dot_product_attention(*args, **settings)

    ours = partial(jt.attention.scaled_dot_product_attention, **settings)
    inputs = [normal(*shape, dtype=dtype) for shape in shapes]
    return OpCase(name, ours, theirs, [*inputs, *extra], order, dtype)


def heads(name, inputs, call=None, **settings):
    ours, theirs = (partial(s.MultiheadAttention, 6, 2, **settings) for s in (nn, torch.nn))
    return layer_case(name, ours, theirs(), inputs, call=call)


def masked(layer, q, k, v, padding, mask):
    return layer(q, k, v, key_padding_mask=padding, attn_mask=mask, average_attn_weights=False)


CASES = [
    row("plain", order=2),
    row("causal and scaled", is_causal=True, scale=0.3),
    row("added mask", normal(3, 1, 6)),
    row("a query that sees nothing", given(np.tril(np.ones((4, 6)), -1), "bool")),
    row("shared keys", shapes=((2, 3, 1, 4), (2, 1, 5, 4), (2, 1, 5, 4)), dtype="float64"),
    row("float16", dtype="float16", is_causal=True),
    row("empty", shapes=((0, 2, 3),) * 3),
    heads("heads", [normal(4, 2, 6), normal(5, 2, 6), normal(5, 2, 6)]),
    heads(
        "unbatched", [normal(3, 6)], lambda layer, x: layer(x, x, x, need_weights=False), bias=False
    ),
    heads(
        "masks and extra keys",
        [normal(2, 3, 6), normal(2, 4, 5), normal(2, 4, 7), booleans(2, 4), booleans(4, 3, 4)],
        masked,
        batch_first=True,
        kdim=5,
        vdim=7,
        add_bias_kv=True,
        add_zero_attn=True,
    ),
]

X = partial(jt.ones, 3, 2, 4)
attend = nn.scaled_dot_product_attention
BAD_CALLS = [
    (lambda: attend(X(), jt.ones(3, 2, 5), X()), jt.ShapeError, "width"),
    (lambda: attend(X(), X(), jt.ones(3, 5, 4)), jt.ShapeError, "2 keys"),
    (lambda: attend(X(), X(), X(), jt.ones(2, 3)), jt.ShapeError, "mask"),
    (lambda: attend(X(), X(), X(), jt.ones(2, 2).int32()), jt.DTypeError, "Booleans"),
    (lambda: attend(X(), X(), X(), dropout_p=2), ValueError, "probability"),
    (lambda: nn.MultiheadAttention(5, 2), jt.ShapeError, "2 heads"),
    (
        lambda: nn.MultiheadAttention(4, 2)(X(), X(), jt.ones(4, 2, 4)),
        jt.ShapeError,
        "cannot match",
    ),
    (
        lambda: nn.MultiheadAttention(4, 2)(X(), X(), X(), jt.ones(3, 2)),
        jt.ShapeError,
        "key_padding_mask",
    ),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_gradients(case, device, rng):
    check_case(case, rng)


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS)
def test_bad_arguments_are_refused_at_the_call(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_heads_hide_later_keys_when_causal_and_drop_only_in_training(device):
    layer, x = nn.MultiheadAttention(4, 1, dropout=0.5), jt.randn(16, 4)
    dropped = layer(x, x, x, is_causal=True)[1]
    whole = layer.eval()(x, x, x, is_causal=True)[1]
    jt.sync([dropped, whole])
    dropped, whole = dropped.numpy(), whole.numpy()
    np.testing.assert_array_equal(whole > 0, np.tri(16))
    np.testing.assert_allclose(dropped[dropped > 0], 2 * whole[dropped > 0], rtol=1e-5)
    assert 40 < (dropped > 0).sum() < 96


def test_attention_shares_a_trace_between_lengths(device, rng):
    ours, theirs = (
        partial(lambda f, x: f(x, x, x, is_causal=True), s.scaled_dot_product_attention)
        for s in (nn, F)
    )
    check_sizes_generalise(ours, theirs, [(2, 3, 4), (2, 5, 4), (2, 7, 4)], rng)


@pytest.mark.parametrize(
    ("causal", "mask", "fused"),
    [
        (True, None, False),
        (False, None, False),
        (False, "padding", False),
        (True, "bias", False),
        (True, "bias", True),
    ],
)
def test_long_attention_in_blocks_and_with_recomputed_weights(
    causal, mask, fused, device, rng, monkeypatch
):
    monkeypatch.setattr(device_named(device), "fuses_attention", fused)
    monkeypatch.setattr(maths, "MIN_BLOCKED_QUERIES", 9)
    monkeypatch.setattr(maths, "MIN_RECOMPUTED_LENGTH", 15)
    for length in (19,) if mask else (13, 19, 22):
        arrays = [rng.standard_normal((2, 3, length, 7), np.float32) for _ in range(4)]
        arrays += [rng.standard_normal((3, length, length), np.float32)] * (mask == "bias")
        (seed, *ours), (their_seed, *theirs) = map(jt.array, arrays), map(torch.tensor, arrays)
        theirs = [each.requires_grad_() for each in theirs]
        seen = torch.ones(length, length, dtype=torch.bool).tril(0 if causal else length)
        masks = ours[3:]
        if mask == "padding":
            padding = rng.random((2, 1, 1, length)) < 0.7
            seen, masks = seen & torch.tensor(padding), [jt.array(padding)]
        added = torch.where(seen, theirs[3] if mask == "bias" else 0.0, -torch.inf)
        got = nn.scaled_dot_product_attention(*ours[:3], *masks, is_causal=causal)
        want = torch.nn.functional.scaled_dot_product_attention(*theirs[:3], added)
        results = [got, *jt.grad(got * seed, ours)]
        jt.sync(results)
        expected = [want, *torch.autograd.grad(want, theirs, their_seed)]
        for a, b in zip(results, expected, strict=True):
            np.testing.assert_allclose(a.numpy(), b.detach().numpy(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_memory_of_long_attention_grows_as_its_length_does(dtype):
    def temporary_bytes(length):
        clear_plans()
        x, seen = jt.rand(1, length, 8, dtype=dtype).sync(), (jt.rand(1, length) < 0.9).sync()
        y = nn.scaled_dot_product_attention(x, x, x, seen)
        return jt.explain(jt.grad(y.sqr(), x)).temporary_bytes

    assert temporary_bytes(4096) < 2.2 * temporary_bytes(2048)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_long_attention_keeps_the_weights_of_one_layer_at_a_time(dtype):
    def temporary_bytes(layers):
        x = start = jt.rand(1, 2048, 8, dtype=dtype).sync()
        for _ in range(layers):
            x = nn.scaled_dot_product_attention(x, x, x)
        return jt.explain(jt.grad(x.sqr(), start)).temporary_bytes

    assert temporary_bytes(6) < temporary_bytes(2) + 4 * 2048**2 // 8
