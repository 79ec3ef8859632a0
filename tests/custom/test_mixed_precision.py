import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import jitloom as jt
from jitloom import nn

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize("narrow", ["float16", "bfloat16"])
def test_a_layer_matches_pytorch_and_gets_float32_gradients(narrow, rng):
    arrays = [rng.standard_normal(shape).astype(np.float32) for shape in ((4, 8), (3, 8), (3,))]
    labels, dtype = np.array([0, 2, 1, 2]), getattr(torch, narrow)
    tensors = [torch.tensor(each, requires_grad=True) for each in arrays]
    x, weight, bias = (each.to(dtype) for each in tensors)
    logits = (x.float() @ weight.float().T + bias.float()).to(dtype)
    want = torch.nn.functional.cross_entropy(logits.float(), torch.tensor(labels))
    want.backward()

    operands = [jt.array(each) for each in arrays]
    with jt.flag_scope(amp_level=4, amp_dtype=narrow):
        scores = nn.linear(*operands)
        loss = nn.cross_entropy_loss(scores, jt.array(labels))
    grads = jt.grad(loss, operands)
    jt.sync([loss, *grads])
    assert [each.dtype for each in (scores, loss, *grads)] == [narrow, *["float32"] * 4]
    assert_allclose(loss.item(), want.item(), rtol=1e-5)
    for got, tensor in zip(grads, tensors, strict=True):
        assert_allclose(got.numpy(), tensor.grad.numpy(), rtol=1e-2, atol=1e-4)


def test_which_ops_change_dtype():
    x, image = jt.ones(2, 2), jt.ones(1, 1, 2, 2)
    half = x.float16()
    with jt.flag_scope(amp_level=5):
        narrow = [x @ x, nn.conv2d(image, image), nn.relu(half), half * 2]
        narrow += [jt.einsum("ij,jk", x, x), nn.tensordot(x, x, 1), nn.bilinear(x, x, x[None])]
        wide = [x + x, half.sum(), half.mean(), half.exp(), half**2, nn.softmax(half, 1)]
        others = [x.float64() @ x.float64(), x.int32() @ x.int32(), x.int32().sum()]
    assert {str(each.dtype) for each in narrow} == {"float16"}
    assert {str(each.dtype) for each in wide} == {"float32"}
    assert [each.dtype for each in others] == ["float64", "int32", "int32"]
    with jt.flag_scope(amp_level=3):
        assert ((x @ x).dtype, half.sum().dtype) == ("float32", "float16")


def test_attention_keeps_a_large_finite_mask_finite():
    x, mask = jt.ones(1, 2, 4), jt.full([2, 2], -1e9)
    with jt.flag_scope(amp_level=4):
        y = jt.attention.scaled_dot_product_attention(x, x, x, mask)
    assert (y.dtype, y.tolist()) == ("float16", x.tolist())


def test_sums_do_not_overflow():
    with jt.flag_scope(amp_level=6):
        assert jt.full([100], 1000, "float16").sum().item() == 100_000


def test_training_keeps_float32_parameters(rng):
    model, x = nn.Linear(4, 1), jt.array(rng.standard_normal((16, 4)))
    optimizer, losses = jt.optim.SGD(model.parameters(), lr=0.1), []
    with jt.flag_scope(auto_mixed_precision_level=4):
        for _ in range(40):
            loss = nn.mse_loss(model(x), x.sum(1, keepdims=True))
            optimizer.step(loss)
            losses.append(loss.item())
    assert model.weight.dtype == "float32"
    assert losses[-1] < losses[0] / 50


def one_weight():
    """Its gradient is `factor`, and passes through float16."""
    weight = jt.zeros(1, 1)
    optimizer = jt.optim.SGD([weight], lr=1)

    def step(factor):
        with jt.flag_scope(amp_level=4):
            y = jt.ones(1, 1) @ weight
        optimizer.step(y.float32() * factor)

    return weight, optimizer, step


@pytest.mark.parametrize("is_converted", [False, True])
def test_small_gradients_survive_and_large_ones_skip_no_step(is_converted):
    weight, optimizer, step = one_weight()
    step, wanted = jt.to_static(step, full_graph=True) if is_converted else step, 0
    for factor in (2**-30, 2**-30, 4, 4, 4, 4, 4):
        step(jt.float32([factor]))
        wanted = np.float32(wanted - factor)
        assert weight.item() == wanted
    assert optimizer.loss_scale["scale"] == 2**13


def test_the_scale_is_saved_and_the_graph_is_freed():
    weight, optimizer, step = one_weight()
    step(4)
    _, resumed, _ = one_weight()
    resumed.load_state_dict(optimizer.state_dict())
    assert resumed.loss_scale["scale"] == 2**15
    with jt.flag_scope(amp_level=4):
        optimizer.backward(loss := weight @ weight)
    assert weight.opt_grad(optimizer).item() == -8
    with pytest.raises(jt.GradientError, match="freed"):
        optimizer.backward(loss)


def test_a_hook_sees_the_true_gradient():
    weight, _, step = one_weight()
    seen = []
    weight.register_hook(lambda grad: seen.append(grad.item()))
    step(0.25)
    assert seen == [0.25]
