"""`torch.library` and `torch.ops`."""

import numpy as np
import pytest
from differential import agree, with_gradients

import jitloom.torch

pytestmark = pytest.mark.usefixtures("on_reference")

X = np.random.default_rng(0).normal(size=(3, 4))


def test_a_schema_gives_names_and_defaults_and_an_implicit_kernel_its_gradient():
    def snippet(torch):
        library = torch.library.Library("schemas", "DEF")
        library.define("power(Tensor x, int[] n=[2, 3], *, float alpha=1) -> Tensor")
        library.define("power.twice(Tensor x) -> Tensor")
        library.impl("power", lambda x, n=(2, 3), alpha=1: x ** n[0] * n[1] * alpha)
        torch.library.impl(library, "power.twice", "CPU")(lambda x: x * 2)
        power = torch.ops.schemas.power

        def function(x):
            return power.default(x), power(x, n=[3, 1], alpha=0.5)

        return with_gradients(torch, function, X), power.twice(torch.ones(2))

    agree(snippet)


def test_the_kernel_follows_the_device_and_the_gradient_sees_keywords():
    def snippet(torch):
        def setup_context(ctx, inputs, keyword_only_inputs, output):
            ctx.factor = keyword_only_inputs["by"]

        torch.library.define("kernels::scale", "(Tensor x, *, float by) -> Tensor")
        torch.library.impl("kernels::scale", "cpu", lambda x, by: x * by)
        torch.library.impl("kernels::scale", "cuda", lambda x, by: x * 0)
        torch.library.register_fake("kernels::scale", lambda x, by: x.new_empty(7))
        torch.library.register_autograd(
            "kernels::scale", lambda ctx, grad: grad * -ctx.factor, setup_context=setup_context
        )
        scale = torch.ops.kernels.scale
        on_meta = scale(torch.ones(2, device="meta"), by=3.0)
        return with_gradients(torch, lambda x: scale(x, by=3.0), X), on_meta.shape

    agree(snippet)


def test_an_autocast_kernel_can_call_its_op_again():
    def snippet(torch):
        def in_float32(x):
            keys = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
            with torch._C._ExcludeDispatchKeyGuard(keys):
                return torch.ops.casts.gram(x.float())

        library = torch.library.Library("casts", "DEF")
        library.define("gram(Tensor x) -> Tensor")
        library.impl("gram", lambda x: x @ x.T, "CPU")
        library.impl("gram", in_float32, "AutocastCPU")
        x = torch.ones(2, 2, dtype=torch.bfloat16)
        with torch.autocast("cpu"):
            inside = torch.ops.casts.gram(x), x.float() @ x.float()
        return inside, torch.ops.casts.gram(x)

    agree(snippet)


def test_an_op_without_a_kernel_or_a_gradient_raises():
    torch = jitloom.torch
    torch.library.define("lacking::op", "(Tensor x) -> Tensor")
    x = torch.ones(2, requires_grad=True)
    with pytest.raises(NotImplementedError, match=r"torch\.ops\.lacking\.op for CPU"):
        torch.ops.lacking.op(x)
    torch.library.impl("lacking::op", "default", torch.sin)
    with pytest.raises(RuntimeError, match="lacking::op has no gradient"):
        torch.ops.lacking.op(x).sum().backward()
    assert not hasattr(torch.ops.lacking, "other")


def test_a_binary_cannot_be_loaded(tmp_path):
    with pytest.raises(OSError, match=r"cannot load .*_C\.so"):
        jitloom.torch.ops.load_library(tmp_path / "_C.so")
