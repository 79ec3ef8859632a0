"""The dtype that each function gives under autocast, beside PyTorch's lists for both devices."""

import contextlib
import inspect
import re
from pathlib import Path

import pytest
from differential import agree, real_torch
from torch._subclasses import FakeTensorMode

import jitloom as jt
import jitloom.torch as torch
from jitloom.torch._ops.autocast import policy_of
from jitloom.torch._tensor import devices

pytestmark = pytest.mark.usefixtures("on_reference")

CALLS = """
    a @ b; a.mm(b); a.mv(v); v.dot(v); a.addmm(a, b); v.addmv(a, v); torch.addr(a, v, v);
    a.baddbmm(batch, batch); F.linear(a, b, v); F.conv1d(batch, b.unsqueeze(2)); F.prelu(a, v);
    F.scaled_dot_product_attention(batch, batch, batch); torch.einsum('ij,jk', a, b);
    torch.einsum('ij,ij->ij', a, b); torch.einsum('ij->i', a); torch.tensordot(a, a, 1);
    torch.tensordot(a, a); a.inner(a); v.inner(v); a.matrix_power(1); a.matrix_power(2);
    a.clone().addmm_(a, a); torch.mm(a, a, out=a.clone()); a.clone().exp_();
    a.double() @ a.double(); a.exp(); a.log(); a.rsqrt(); a.sqrt(); a ** 2; 2 ** a; a.square();
    a.tanh(); a.arccos(); a + b; a.sum(); a.sum(dtype=torch.float16); a.mean(); a.prod(); a.max();
    a.var(); a.cumsum(0); a.norm(); a.trace(); a.softmax(0); F.log_softmax(a, 0); a.logsumexp(0);
    F.softplus(a); F.normalize(a); F.layer_norm(a, [2]); F.group_norm(a, 1); F.mse_loss(a, b);
    F.cross_entropy(a, labels); F.binary_cross_entropy_with_logits(a, b); torch.cdist(a, b);
    torch.cat([a, b]); F.pad(batch, (1, 1), 'reflect'); F.pad(a, (1, 1)); F.interpolate(batch, 3);
    F.interpolate(batch, 1, mode='area'); F.max_pool1d(a, 2); F.max_pool3d(a.view(1, 1, 2, 2), 1);
    a.atan2(scalar); a.addcmul(a, scalar); a.addcdiv(a, scalar); torch.stack([a, b]);
    torch.native_layer_norm(a, [2], None, None, 0.1)[1]
"""


BY_ANOTHER = {"cat", "stack", "lu_solve", "grid_sampler", "grid_sampler_2d", "grid_sampler_3d"}
"""These only promote, or call a function that has their policy."""


def listed_policies(device):
    """Each op that PyTorch's dispatcher autocasts and that is a function here, and its policy."""
    names = real_torch._C._dispatch_get_registrations_for_dispatch_key(f"Autocast{device.upper()}")
    homes = ("linalg_", torch.linalg), ("fft_", torch.fft), ("", torch), ("", torch.nn.functional)
    for name in {re.split(r"::|\.", each)[1] for each in names} - BY_ANOTHER:
        for prefix, home in homes:
            function = getattr(home, name.removeprefix(prefix), None)
            if name.startswith(prefix) and inspect.isfunction(function):
                yield name, getattr(policy_of(function), device, None)


def test_every_op_that_pytorch_lists_has_its_policy():
    on_cpu, on_cuda = list(listed_policies("cpu")), list(listed_policies("cuda"))
    assert min(len(on_cpu), len(on_cuda)) > 90
    assert [name for name, cast in on_cpu + on_cuda if cast in (None, "off")] == []
    header = Path(real_torch.__file__).with_name("include") / "ATen" / "autocast_mode.h"
    casts = {"LOWER": ("lower", "fused"), "FP32": ("float32",), "PROMOTE": ("promote",)}
    lists = re.findall(rf"AT_FORALL_({'|'.join(casts)})\w*\(_\)((?:.*\\\n)+.*)", header.read_text())
    expected = {name: casts[kind] for kind, body in lists for name in re.findall(r"_\((\w+)", body)}
    expected["norm"] = expected["binary_cross_entropy"] = casts["FP32"]  # PyTorch refuses the last
    assert [name for name, cast in on_cuda if cast not in expected[name]] == []


def dtypes(torch, first, device=None):
    def made(dtype, *shape):
        return torch.full(shape, 0.5, dtype=getattr(torch, dtype), device=device)

    names = {"a": made(first, 2, 2), "b": made("float32", 2, 2), "v": made(first, 2)}
    names |= {"batch": made(first, 1, 2, 2), "labels": made("int64", 2), "scalar": made("float32")}
    names |= {"torch": torch, "F": torch.nn.functional}
    return {call.strip(): str(eval(call.strip(), names).dtype) for call in CALLS.split(";")}


@pytest.mark.parametrize("first", ["float32", "bfloat16"])
def test_the_lists_for_the_cpu(first):
    def snippet(torch):
        with torch.autocast("cpu"):
            return dtypes(torch, first)

    assert snippet(torch) == snippet(real_torch)


@pytest.fixture
def as_if_on_a_gpu(monkeypatch):
    monkeypatch.setattr(devices, "current", lambda: devices.GPU)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)


@pytest.mark.parametrize("first", ["float32", "float16"])
@pytest.mark.usefixtures("as_if_on_a_gpu")
def test_the_lists_for_cuda(first):
    with FakeTensorMode(), contextlib.ExitStack() as stack:
        stack.callback(real_torch.set_autocast_enabled, "cuda", False)
        real_torch.set_autocast_enabled("cuda", True)
        theirs = dtypes(real_torch, first, "cuda")
    with torch.autocast("cuda"):
        assert dtypes(torch, first) == theirs


@pytest.mark.usefixtures("as_if_on_a_gpu")
def test_a_region_holds_for_its_own_device_only():
    there, here = torch.ones(2, 2), torch.ones(2, 2, device="cpu")
    with torch.autocast("cpu"):
        assert ((there @ there).dtype, (here @ here).dtype) == (torch.float32, torch.bfloat16)
    with torch.autocast("cuda"):
        assert ((there @ there).dtype, (here @ here).dtype) == (torch.float16, torch.float32)


@pytest.mark.parametrize("call", ["x.pinverse()", "x.cholesky_solve(x)", "x.qr().R", "x.svd().S"])
def test_a_lazy_method_has_the_policy_of_its_function(call):
    def snippet(torch):
        with torch.autocast("cpu"):
            return eval(call, {"x": torch.eye(2, dtype=torch.bfloat16)}).dtype

    assert snippet(torch) is torch.float32


def test_gradients_pass_back_through_the_casts():
    def snippet(torch):
        w = torch.tensor([[1.0, 0.5], [-2.0, 0.25]], requires_grad=True)
        with torch.autocast("cpu"):
            y = torch.addmm(w[0], w, w).softmax(1)
            loss = torch.nn.functional.mse_loss(y, torch.zeros(2, 2)) + torch.linalg.inv(y).mean()
        loss.backward()
        return y, loss, w.grad

    agree(snippet, tolerance=5e-2)


def test_a_compiled_function_tells_the_front_ends_apart():
    def function(x):
        return torch.nn.functional.softplus(x @ x), torch.addmm(x, x, x).prod()

    compiled, x = torch.compile(function, fullgraph=True), torch.ones(2, 2)
    blocks = torch.autocast("cpu"), jt.flag_scope(amp_level=4, amp_dtype="bfloat16")
    for block in (*blocks, contextlib.nullcontext()):
        with block:
            torch.testing.assert_close(compiled(x), function(x))


@pytest.mark.parametrize("name", ["RNN", "GRU", "RNNCell", "GRUCell", "LSTMCell", "Linear"])
def test_layers_on_the_cpu(name):
    def snippet(torch):
        with torch.autocast("cpu"):
            result = getattr(torch.nn, name)(2, 2)(torch.ones(3, 2))
        return (result[0] if isinstance(result, tuple) else result).dtype

    agree(snippet)
