"""`grad_fn`, and what a backward pass makes of tensors that have changed since they were saved."""

import ctypes
import importlib

import numpy as np
import pytest
from differential import agree, real_torch
from processes import run

import jitloom.torch as torch

pytestmark = pytest.mark.usefixtures("on_reference")


def checkpoint(torch, *args):
    module = importlib.import_module(f"{torch.__name__}.utils.checkpoint")
    return module.checkpoint(*args, use_reentrant=False)


def test_grad_fn_leads_to_the_leaves():
    def snippet(torch):
        class Scaling(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.factor = 3
                return x * 3

        w = torch.ones(2, requires_grad=True)
        scaled = Scaling.apply(w)
        node = (scaled * scaled).grad_fn
        (first, _), (second, _) = node.next_functions
        ((leaf, _),) = first.next_functions
        names = [(type(each).__name__, each.name()) for each in (node, first, leaf)]
        return names, first is second is scaled.grad_fn, first.factor, leaf.variable is w

    agree(snippet)


def test_a_hook_on_a_node_is_refused():
    with pytest.raises(AttributeError, match=r"does not have MulBackward0\.register_hook"):
        (torch.ones(1, requires_grad=True) * 2).grad_fn.register_hook(print)


@pytest.mark.parametrize("changed", [0, 1])
def test_the_arguments_of_a_checkpoint_must_not_change(changed):
    def snippet(torch):
        args = torch.ones(2, requires_grad=True) * 2, torch.ones(2)
        y = checkpoint(torch, lambda x, scale: (x * scale).sin(), *args)
        args[changed].add_(1)
        y.sum().backward()

    agree(snippet, raises=True)


def test_a_checkpoint_keeps_a_subclass():
    def snippet(torch):
        class Image(torch.Tensor): ...

        x = torch.ones(2, requires_grad=True)
        y = checkpoint(torch, torch.sin, x.as_subclass(Image))
        y.sum().backward()
        return type(y).__name__, x.grad

    agree(snippet)


THROUGH_DATA = [
    "y = x * w; w.data.mul_(3)",
    "y = x * w; w.data = w.data * 3",
    "y = x * w; w.data.mul_(3); w.data[0] = 1",
    "y = x @ w.t(); w.data.add_(1)",
    "y = x @ w.t(); w.data = w.data + 1",
    "y = F.linear(x, w); w.data.add_(1)",
    "y = F.linear(x, w); w.data = w.data + 1",
    "y = F.conv1d(x[None], w[..., None]); w.data.clamp_(0, 1)",
    "y = x.mv(u); u.data = u.data.flip(0)",
    "y = x * u; u.data.zero_()",
    "y = x * u.clone(); u.data.zero_()",
    "y = x * w.clone(); w.data.zero_()",
    "w.data.mul_(2); y = x * w",
    "y = x.sin(); x.data.add_(1)",
    "y = x.exp(); x.data.add_(1)",
    "y = x.sigmoid(); y.data.round_()",
    "y = x.relu(); y.data = -y.data",
    "y = x @ w; y.data.masked_fill_(y > 0, -9); y = y.softmax(1)",
    "y = F.layer_norm(x, [2], u); u.data.add_(1)",
    "y = F.cross_entropy(x, torch.tensor([0, 1])); x.data.zero_()",
]


BEHIND_AUTOGRAD = [
    "y = x * b[:2]; a[0] = 7",
    "y = x @ b.t(); a *= 2",
    "y = x @ b.t(); a *= 2; del a; b.tolist()",
    "y = F.linear(b, w); a[...] = 0",
    "y = x * w; w.detach().numpy()[0] = 7",
    "y = x @ w.t(); poke(w, 7)",
    "y = x * u; poke(u, 7)",
    "y = x * u; c = u.clone(); u.numpy()[0] = 7",
    "y = x.tanh(); y.detach().numpy()[0] = 0.5",
    "y = (x * 1).sigmoid_(); y.detach().numpy()[0] = 0.5",
    "y = x * b[0]; torch.from_numpy(a).add_(1)",
    "y = torch.compile(lambda x, b: x @ b.t(), backend='eager')(x, b); a *= 2",
    # These change nothing that is saved.
    "y = x * b[:2].clone(); a[...] = 0",
    "y = x * b[:2].double().float(); a[...] = 0",
    "y = x + b[:2]; a[...] = 0",
    "c = u.clone(); y = x * u; c.numpy()[0] = 7",
    "y = x * u.detach(); u.data = u + 1",
    "y = torch.cdist(x, b[:2]); a[2] = 0",
    "y = torch.cdist(x, b.clone()); a[...] = 0",
    "y = F.layer_norm(x, [2]); x.detach().numpy(), x.data_ptr()",
    "y = F.l1_loss(x, b[:2]); a[...] = 0",
    "y = F.mse_loss(x, w, weight=b[:2].abs()); x.data.add_(1)",
    "y = F.poisson_nll_loss(x, b[:2]); x.data.add_(1)",
    "y = F.poisson_nll_loss(x.abs(), w, log_input=False); x.detach().numpy()",
    "y = x.median(0).values; x.data.neg_()",
    "y = x.abs() ** 0.5; y.add_(1)",
    "y = x[k.clone()]; i[...] = 0",
    "y = torch.compile(lambda x, b: x @ b.t(), backend='eager')(x, b.clone()); a *= 2",
]
REFUSED = [
    "y = F.layer_norm(x, [2]); x.data.mul_(2)",
    "y = x.norm(); y.data.add_(1)",
    "y = x[k]; i[...] = 0",
    "m = u > 1; y = x[m]; m.numpy()[:] = True, False",
    "y = F.cross_entropy(x, k); i[...] = 0",
    "y, j = x.max(0); j.numpy()[:] = 0",
    "y = torch.cdist(x, b); a[0] = 0",
    "y = F.poisson_nll_loss(x, w); x.data.add_(1)",
    "y = F.poisson_nll_loss(b[:2], w, full=True); a[0] = 0",
    "y = F.mse_loss(x, w, weight=b[:2]); a[0] = 0",
    *(f"y = {f}(x, w); w.data.add_(1)" for f in ("torch.cdist", "torch.dist", "torch.hypot")),
    *(f"y = {f}(x, w); w.data.add_(1)" for f in ("torch.logaddexp", "F.cosine_similarity")),
    *(f"y = {f}(w); poke(w, 7)" for f in ("F.pdist", "torch.pinverse", "torch.prod")),
    *(f"y = {f}(x); y.data.add_(1)" for f in ("torch.prod", "torch.median", "torch.inverse")),
    *(
        f"y = {f}(x.abs(), w); y.data.add_(1)"
        for f in ("torch.pow", "torch.copysign", "torch.ldexp")
    ),
]


def poke(x, number):
    ctypes.c_float.from_address(x.data_ptr()).value = number


def gradients_after(torch, source, flushes=False, **others):
    x = torch.tensor([[0.5, -1.0], [2.0, 0.25]], requires_grad=True)
    w = torch.tensor([[1.5, 2.0], [-3.0, 0.5]], requires_grad=True)
    names = {"x": x, "w": w, "u": torch.tensor([1.0, 2.0]), "F": torch.nn.functional}
    a, i = np.float32([[1, 2], [3, -4], [5, 6]]), np.array([1, 0])
    names |= {"a": a, "b": torch.from_numpy(a), "i": i, "k": torch.from_numpy(i), "poke": poke}
    for statement in source.split("; "):
        exec(statement, {"torch": torch, **others}, names)
        if flushes and "y" in names:
            names["y"].tolist()
    y = names["y"]
    y.backward(torch.arange(1.0, y.numel() + 1).view(y.shape))
    return x.grad, w.grad


@pytest.mark.parametrize("flushes", [False, True])
@pytest.mark.parametrize("source", THROUGH_DATA + BEHIND_AUTOGRAD)
def test_a_gradient_follows_writes_that_autograd_does_not_count(source, flushes):
    agree(lambda torch: gradients_after(torch, source, flushes))


@pytest.mark.parametrize("source", REFUSED)
def test_what_could_not_follow_such_a_write_is_refused(source):
    plain, changed = (gradients_after(real_torch, s) for s in (source.rpartition("; ")[0], source))
    assert str(plain) != str(changed)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradients_after(torch, source)


COMPOSED = {
    "cdist": lambda torch, x, w: torch.cdist(x, w),
    "cdist of views": lambda torch, x, w: torch.cdist(x.t(), w.t()).sum() * 2,
    "dist": lambda torch, x, w: torch.dist(x, w),
    "pdist": lambda torch, x, w: torch.nn.functional.pdist(w) + x,
    "cosine_similarity": lambda torch, x, w: torch.nn.functional.cosine_similarity(x, w),
    "hypot": lambda torch, x, w: torch.hypot(x, w),
    "vander": lambda torch, x, w: torch.linalg.vander(w.flatten()) * x[0, 0],
    "poisson_nll_loss": lambda torch, x, w: torch.nn.functional.poisson_nll_loss(w, x),
}


@pytest.mark.parametrize("name", COMPOSED)
@pytest.mark.parametrize("write", ["w.data.add_(1)", "w.detach().numpy()[0] = 7"])
def test_a_compiled_function_saves_what_the_plain_one_does(name, write):
    def gradients(torch, function, source):
        return gradients_after(torch, source, f=lambda x, w: function(torch, x, w))

    plain, compiled = COMPOSED[name], torch.compile(COMPOSED[name], fullgraph=True)
    for _ in range(2):  # the capture, and a replay
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            gradients(torch, compiled, f"y = f(x, w); {write}")
        source = f"y = f(x, w.clone()); {write}"
        agree(lambda each, s=source: gradients(each, compiled if each is torch else plain, s))


def test_a_write_between_the_passes_of_one_compiled_function_is_refused():
    @torch.compile
    def step(x, w):
        y = torch.cdist(x, w).sum()
        w.data.add_(1)
        y.backward()

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        step(torch.eye(2, requires_grad=True), torch.ones(2, 2))


def test_a_write_by_another_process_is_followed_or_refused():
    found = run("""
import jitloom.torch as torch

x, w = torch.ones(1, 2, requires_grad=True), torch.full((1, 2), 2.0).share_memory_()
product, distance = (x * w).sum(), torch.cdist(x, w).sum()
writer = torch.multiprocessing.get_context("fork").Process(target=w.fill_, args=(7,))
writer.start()
writer.join()
product.backward()
try:
    distance.backward()
except RuntimeError as error:
    print(x.grad.tolist(), "modified by an inplace operation" in str(error))
""")
    assert found == "[[7.0, 7.0]] True"


def test_a_buffer_may_be_refilled_after_each_backward_pass():
    def snippet(torch):
        buffer, w = np.zeros((2, 2), "f"), torch.ones(2, requires_grad=True)
        batch = torch.from_numpy(buffer)
        for step in range(3):
            buffer[...] = [[step, 1], [2, -step]]
            torch.cdist(batch, w[None]).sum().backward()
        return w.grad

    agree(snippet)


def test_inference_mode_marks_its_tensors_and_records_nothing():
    def snippet(torch):
        w, plain = torch.ones(2, requires_grad=True), torch.ones(2)
        with torch.inference_mode():
            made = w * 2
            inside = [w[0], plain.add_(1), w.detach(), w.clone(), torch.from_numpy(plain.numpy())]
            with torch.enable_grad():
                unrecorded = w * 2
            with torch.inference_mode(False):
                recorded = w * 2
            slope = torch.func.grad(lambda x: (x * x).sum())(plain)
        outside = [made, made[0], made.detach(), made.clone(), made + 1, recorded]
        return [x.is_inference() for x in inside + outside], unrecorded, recorded, slope

    agree(snippet)


def test_a_compiled_write_through_data_is_followed_too():
    def scaled(x, w):
        y = x * w
        w.data.mul_(3)
        return y

    for function in (scaled, torch.compile(scaled, fullgraph=True)):
        x, w = (torch.ones(1, requires_grad=True) for _ in range(2))
        function(x, w).backward()
        assert x.grad.item() == 3
        x.grad = None
        torch.compile(lambda x, w: scaled(x, w).backward())(x, w)
        assert x.grad.item() == 9


def test_a_batch_norm_may_run_twice_before_its_gradient():
    def snippet(torch):
        layer, x = torch.nn.BatchNorm1d(1), torch.tensor([[1.0], [2.0], [6.0]], requires_grad=True)
        (layer(x)[0] + layer(x * x)[1]).backward()
        return x.grad, layer.weight.grad, layer.running_mean

    agree(snippet)
