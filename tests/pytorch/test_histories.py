"""What a history shows of itself, and what it makes of tensors that are changed later."""

import importlib

import pytest
from differential import agree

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


def gradients_after(torch, source, flushes=False):
    x = torch.tensor([[0.5, -1.0], [2.0, 0.25]], requires_grad=True)
    w = torch.tensor([[1.5, 2.0], [-3.0, 0.5]], requires_grad=True)
    names = {"x": x, "w": w, "u": torch.tensor([1.0, 2.0]), "F": torch.nn.functional}
    for statement in source.split("; "):
        exec(statement, {"torch": torch}, names)
        if flushes and "y" in names:
            names["y"].tolist()
    y = names["y"]
    y.backward(torch.arange(1.0, y.numel() + 1).view(y.shape))
    return x.grad, w.grad


@pytest.mark.parametrize("flushes", [False, True])
@pytest.mark.parametrize("source", THROUGH_DATA)
def test_a_gradient_follows_writes_through_data(source, flushes):
    agree(lambda torch: gradients_after(torch, source, flushes))


@pytest.mark.parametrize(
    "source", ["y = F.layer_norm(x, [2]); x.data.mul_(2)", "y = x.norm(); y.data.add_(1)"]
)
def test_what_could_not_follow_such_a_write_is_refused(source):
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradients_after(torch, source)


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
