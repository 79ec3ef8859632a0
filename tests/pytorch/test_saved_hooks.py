"""`saved_tensors_hooks`: the backward pass reads what the hooks give back, and nothing else."""

import threading
import weakref

import numpy as np
import pytest
from differential import agree

import jitloom.torch as ours

pytestmark = pytest.mark.usefixtures("on_reference")


def leaf(torch, *shape):
    values = np.cos(np.arange(np.prod(shape), dtype="float32")).reshape(shape)
    return torch.tensor(values, requires_grad=True)


def through_numpy(torch):
    return torch.autograd.graph.saved_tensors_hooks(
        lambda x: x.numpy(force=True).copy(), torch.from_numpy
    )


def cube(torch):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            y = x**3
            ctx.save_for_backward(x, None, y)
            return y

        @staticmethod
        def backward(ctx, grad):
            x, _, y = ctx.saved_tensors
            return grad * 3 * y / x

    return Cube.apply


PROGRAMS = [
    "(x @ w).tanh() * x",
    "F.layer_norm(x, (3,), w[0], w[1]).softmax(1) * x",
    "x.max(1).values * x.sort(0).values.exp()",
    "F.embedding(torch.tensor([2, 0, 2]), w).square()",
    "x.clone().sin_().mul_(w)",
    "cube(torch)(x * 2) * w",
    "(x * 1j + w).exp().abs()",
]


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("hooks", [through_numpy, lambda torch: torch.autograd.graph.save_on_cpu()])
def test_first_and_second_derivatives(program, hooks):
    def snippet(torch):
        x, w = leaf(torch, 3, 3), leaf(torch, 3, 3)
        names = {"torch": torch, "F": torch.nn.functional, "cube": cube, "x": x, "w": w}
        with hooks(torch):
            loss = eval(program, names).sum() + (x * w).sum()
            first = torch.autograd.grad(loss, (x, w), create_graph=True)
        return first, torch.autograd.grad(sum(g.square().sum() for g in first), (x, w))

    agree(snippet, tolerance=1e-4)


@pytest.mark.parametrize("program", ["x * w", "x.exp()", "cube(torch)(x)"])
def test_the_gradient_reads_what_the_innermost_hook_gives(program):
    def snippet(torch):
        x, hooks = leaf(torch, 4), torch.autograd.graph.saved_tensors_hooks
        with hooks(None.__eq__, None.__eq__), hooks(lambda x: x + 2, lambda x: x * 5):
            y = eval(program, {"torch": torch, "cube": cube, "x": x, "w": leaf(torch, 4)})
        (y * x).sum().backward()
        return x.grad

    agree(snippet)


def test_a_parameter_comes_as_itself_and_the_backward_pass_frees_what_was_packed():
    class Box:
        def __init__(self, x):
            self.x = x
            boxes.append(weakref.ref(self))

    boxes, w = [], ours.nn.Parameter(ours.ones(2))
    with ours.autograd.graph.saved_tensors_hooks(Box, lambda box: box.x):
        loss = (w * w.exp()).sum()
    assert [box().x is w for box in boxes] == [False, True, False]
    loss.backward()
    assert [box() for box in boxes] == [None] * 3


def test_hooks_are_the_threads_own():
    seen, x = [], leaf(ours, 2)
    with ours.autograd.graph.saved_tensors_hooks(seen.append, seen.append):
        thread = threading.Thread(target=lambda: x.exp().sum().backward())
        thread.start()
        thread.join()
    assert not seen
    assert ours.allclose(x.grad, x.exp())


def test_a_compiled_function_does_not_skip_them():
    compiled, x = ours.compile(lambda x: x.exp()), leaf(ours, 2)
    compiled(x), compiled(x)
    hooks = ours.autograd.graph.saved_tensors_hooks(ours.zeros_like, lambda x: x)
    with hooks:
        compiled(x).sum().backward()
    assert x.grad.tolist() == [0, 0]


@pytest.mark.parametrize(
    ("unpack", "error"), [(len, TypeError), (ours.sum, RuntimeError), (ours.signbit, RuntimeError)]
)
def test_unpacking_must_give_what_was_saved(unpack, error):
    with ours.autograd.graph.saved_tensors_hooks(lambda x: x, unpack):
        loss = leaf(ours, 2).exp().sum()
    with pytest.raises(error, match="An unpack hook must give"):
        loss.backward()
