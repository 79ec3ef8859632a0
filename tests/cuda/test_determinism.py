"""What PyTorch's switches for determinism and TensorFloat-32 do on a GPU."""

from functools import partial

import numpy as np
import pytest
from cuda_kernels import assert_nvrtc_compiles, planning_only
from numpy.testing import assert_array_equal

import jitloom as jt
import jitloom.torch as torch
from jitloom import nn
from jitloom._engine.backends.cuda import cudnn
from jitloom._engine.runtime.flush import clear_plans


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("deterministic", "emulated_gpu")
def test_a_scatter_takes_its_elements_in_order(rng):
    values = (rng.standard_normal((600, 5)) * 10.0 ** rng.integers(-3, 4, (600, 5))).astype("f")
    rows = rng.integers(7, size=600)
    added, written = np.zeros((2, 7, 5), np.float32)
    for row, value in zip(rows, values, strict=True):
        added[row] += value
        written[row] = value
    x, at = jt.array(values), jt.array(rows)
    assert_array_equal(
        x.reindex_reduce("add", [7, 5], ["@e0(i0)", "i1"], extras=[at]).numpy(), added
    )
    target = jt.zeros(7, 5)
    target[at] = x
    assert_array_equal(target.numpy(), written)


@pytest.mark.parametrize("is_asked", [False, True])
def test_no_atomic_is_left_once_determinism_is_asked_for(is_asked, request):
    if is_asked:
        request.getfixturevalue("deterministic")
    with planning_only() as sources:
        table, rows = jt.rand(50, 64), jt.randint(0, 50, (8, 40))
        grads = [jt.grad(y, table) for y in (nn.embedding(rows, table).sqr(), table[rows, rows])]
        schedules = [kernel.schedule for kernel in jt.explain(*grads).kernels]
        jt.sync(grads)
    assert any(each.is_atomic for each in schedules) != is_asked
    assert any(each.is_ordered for each in schedules) == is_asked
    assert_nvrtc_compiles(sources, optimised=False)


@pytest.mark.parametrize(("is_asked", "sort"), [(False, "atomic"), (True, "direct")])
def test_cudnn_stays_deterministic_whatever_the_workspace(
    is_asked, sort, emulated_gpu, monkeypatch
):
    monkeypatch.setattr(cudnn, "MAX_WORKSPACE_BYTES", 0)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", is_asked)
    cudnn._prepare.cache_clear()
    clear_plans()
    x, weight = jt.rand(2, 4, 9, 9), jt.rand(6, 4, 3, 3)
    jt.grad(nn.conv2d(x, weight).sqr(), weight).numpy()
    cudnn._prepare.cache_clear()
    clear_plans()
    assert ("BackwardFilter", sort) in emulated_gpu.cudnn.algorithms_run


def rounded(module):
    """Which of a product, a convolution, a pointwise one and a transposed one are in TF32.

    Their gradients must agree.
    """
    is_jittor, found = module is jt, []
    layers = nn if is_jittor else torch.nn.functional
    for op, shape in (
        (module.matmul, (4, 4)),
        (layers.conv2d, (4, 4, 2, 2)),
        (layers.conv2d, (4, 4, 1, 1)),
        (layers.conv_transpose2d, (4, 4, 2, 2)),
    ):
        make = jt.array if is_jittor else partial(torch.tensor, requires_grad=True)
        x, weight = (make(np.full(each, 1 + 2**-13, "f")) for each in ((4, 4, 4, 4), shape))
        y = op(x, weight)
        loss = (y * make(np.ones(y.shape, "f"))).sum()
        results = y, *(jt if is_jittor else torch.autograd).grad(loss, [x, weight])
        (is_whole,) = {each.max().item() % 1 == 0 for each in results}
        found.append(is_whole)
    return found


def test_only_pytorchs_convolutions_start_in_tf32(emulated_gpu):
    with jt.flag_scope(cuda_allow_tf32=1):
        assert rounded(jt) == [True] * 4
    assert torch.backends.cudnn.allow_tf32
    assert (rounded(torch), rounded(jt)) == ([False, True, True, True], [False] * 4)


def test_each_switch_for_tf32_rounds_only_its_own_ops(emulated_gpu, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert rounded(torch) == [True, False, False, False]


def test_a_precision_that_is_taken_back_leaves_the_default(monkeypatch):
    monkeypatch.setattr("jitloom.torch.backends._settings._REQUESTED", {})
    backends, seen = torch.backends, []
    for precision in ("ieee", "none"):
        backends.fp32_precision = precision
        seen.append(backends.cudnn.conv.fp32_precision)
    assert seen == ["ieee", "tf32"]
