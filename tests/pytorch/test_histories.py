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
