import contextlib
import importlib

import numpy as np
import pytest
from differential import agree

import jitloom as jt
import jitloom.torch

pytestmark = pytest.mark.usefixtures("on_reference")


def leaf(torch, *values):
    return torch.tensor(values or (0.5, -1.0, 2.0), requires_grad=True)


def gradients_accumulate_in_place(torch):
    x, unused = leaf(torch), leaf(torch)
    shared = x.view(3, 1) + 1  # which saves nothing, so it may be crossed again
    shared.exp().sum().backward()
    first = x.grad
    (shared * shared).backward(torch.ones(3, 1))
    x.backward(torch.ones(3))
    return first is x.grad, x.grad, unused.grad, x.is_leaf, shared.is_leaf, x.grad_fn


def chosen_inputs_and_several_outputs(torch):
    x, y = leaf(torch), leaf(torch, 1.0, 2.0, 3.0)
    middle = x * y
    torch.autograd.backward([middle.sum(), middle.sin()], [None, y.detach()], True, inputs=[x])
    before = y.grad
    grads = torch.autograd.grad(middle.exp().sum(), (middle, y, leaf(torch)), allow_unused=True)
    return x.grad, before, grads, y.grad


def higher_orders(torch):
    x = leaf(torch)
    (first,) = torch.autograd.grad((x.tanh() * x[0]).sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(first.square().sum(), x, create_graph=True)
    second.sum().backward()
    y = leaf(torch)
    y.pow(3).sum().backward(create_graph=True)
    return first, second, x.grad, torch.autograd.grad(y.grad.sum(), y)


def hooks_and_retained_gradients(torch):
    x, log = leaf(torch), []
    x.register_hook(lambda grad: grad * 10)
    x.register_hook(lambda grad: log.append(grad.clone()))
    x.register_hook(lambda grad: grad * 0).remove()
    x.register_post_accumulate_grad_hook(lambda same: log.append(same.grad.clone()))
    for _ in range(2):
        y = x * 2
        early = y.sum()
        y.retain_grad()
        y.register_hook(lambda grad: grad + 1)
        (y.square().sum() + early).backward()
    z = x * 3
    z.retain_grad()
    z.mul_(2)
    z.sum().backward()
    return x.grad, y.grad, y.retains_grad, z.grad, log


def grad_modes(torch):
    x = leaf(torch)

    @torch.no_grad()
    def generate():
        yield x * 2
        with torch.enable_grad():
            yield x * 2

    seen = [(each, torch.is_grad_enabled()) for each in generate()]
    with torch.set_grad_enabled(False):
        seen += [x + 1, torch.ones(1, requires_grad=True)]
    torch.set_grad_enabled(False)
    seen.append(x + 1)
    torch.set_grad_enabled(True)
    with torch.inference_mode():
        seen += [x + 1, torch.is_inference_mode_enabled()]
    seen += [torch.no_grad(lambda: x + 1)(), torch.set_grad_enabled(False)(lambda: x + 1)(), x + 1]
    return seen, torch.ones(2).long().float(), (x * 1).detach_(), x.requires_grad_(False) * 2


def writes_that_autograd_allows(torch):
    x = leaf(torch)
    y = x / 2
    y += x
    y.relu_()
    z = y.clone()
    product = z * z
    y = y.clone().mul_(x)
    head = y[:2].mul_(x[1:])
    y.add_(1)
    loss = product.sum() + y.sum()
    x.requires_grad_(False).requires_grad_(True)
    loss.backward()
    return x.grad, head


def functions_with_their_own_gradient(torch):
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, bias, factor):
            ctx.factor, result, order = factor, (x * factor + bias).exp(), x.argsort()
            ctx.save_for_backward(result)
            ctx.mark_non_differentiable(order)
            return result, order, x * 0, ctx.needs_input_grad

        @staticmethod
        def backward(ctx, grad, _order, zeros, _flags):
            (result,) = ctx.saved_tensors
            return grad * result * ctx.factor + zeros, grad * result, None

    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda x: x.view_as(x))
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = staticmethod(lambda ctx, grad: -grad)

    class InPlace(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x)
            return x.round_()

        backward = staticmethod(lambda ctx, grad: grad * 7)

    x, bias = leaf(torch), leaf(torch, 0.25)
    results = Scaled.apply(Reversed.apply(x), bias, 0.5)
    (first,) = torch.autograd.grad(results[0].sum(), x, create_graph=True)
    y = x * 1
    is_same = InPlace.apply(y) is y
    results[0].data.add_(0)
    (first.sum() + y.sum()).backward()
    return results, first, x.grad, bias.grad, is_same, y


def derivatives_of_functions(torch):
    functional, x, v = torch.autograd.functional, leaf(torch).detach(), torch.ones(3)

    def f(a, b=2):
        return (a * b).cumprod(0)

    return (
        functional.jacobian(f, (x, v)),
        functional.hessian(lambda a: f(a).sum(), x),
        functional.vjp(f, x, v),
        functional.jvp(f, x, v),
        torch.autograd.gradcheck(f, x.double().requires_grad_()),
    )


def checkpoints(torch):
    module = importlib.import_module(f"{torch.__name__}.utils.checkpoint")
    x, w, calls = leaf(torch), leaf(torch, 1.0, 2.0, 3.0), []
    derived = w * 2
    w.register_hook(lambda grad: grad * 2)

    def block(a, scale=1):
        calls.append(None)
        return {"y": (a * w + derived).sin() * scale, "n": a.argmax()}

    result = module.checkpoint(block, x * 2, use_reentrant=False, scale=3)
    layers = [torch.sin, lambda a: a * w, torch.tanh, torch.exp]
    module.checkpoint_sequential(layers, 2, result["y"], use_reentrant=False).sum().backward()
    return result, x.grad, w.grad, len(calls)


def a_checkpoint_returns_to_autocast_and_its_own_context(torch):
    module = importlib.import_module(f"{torch.__name__}.utils.checkpoint")
    w, seen = torch.eye(3, requires_grad=True), []

    @contextlib.contextmanager
    def noting(run):
        seen.append(run)
        yield

    def block(a):
        with torch.autocast("cpu", enabled=False):
            a = a @ w
        seen.append(torch.is_autocast_enabled("cpu"))
        return a @ w

    with torch.autocast("cpu"):
        y = module.checkpoint(
            block, leaf(torch), use_reentrant=False, context_fn=lambda: (noting(1), noting(2))
        )
    y.sum().backward()
    return y, w.grad, seen


def functions_take_keywords_and_defaults(torch):
    class Product(torch.autograd.Function):
        forward = staticmethod(lambda ctx, a, b=None: a * b)
        backward = staticmethod(lambda ctx, grad: (grad, 2 * grad))

    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda a, factor=3: a * factor)
        setup_context = staticmethod(lambda ctx, inputs, output: setattr(ctx, "factor", inputs[1]))
        backward = staticmethod(lambda ctx, grad: (grad * ctx.factor, None))

    a, b = leaf(torch), leaf(torch)
    Scaled.apply(Product.apply(a, b=b)).sum().backward()
    return a.grad, b.grad


def gradcheck_sees_imaginary_parts(torch):
    class Wrong(torch.autograd.Function):
        forward = staticmethod(lambda ctx, a: a * 1)
        backward = staticmethod(lambda ctx, grad: -grad)

    x = leaf(torch).detach().double().requires_grad_()
    return torch.autograd.gradcheck(
        lambda a: (a * 1, torch.complex(a, Wrong.apply(a))), x, raise_exception=False
    )


def the_default_dtype(torch):
    torch.set_default_dtype(torch.double)
    try:
        n = torch.arange(3)
        return (
            torch.ones(1),
            torch.tensor(0.1),
            n / 3,
            n.sqrt(),
            n * 0.1,
            torch.where(n > 0, 0.1, 1),
        )
    finally:
        torch.set_default_tensor_type(torch.FloatTensor)


def a_batch_that_a_product_copied_may_be_changed(torch):
    weight = torch.ones(2, 4, requires_grad=True)
    batch = torch.arange(24.0).view(3, 2, 4).transpose(0, 1)
    y = torch.nn.functional.linear(batch, weight) + batch @ weight.T
    batch.zero_()
    return torch.autograd.grad(y.sum(), weight)


@pytest.mark.parametrize(
    "program",
    [
        gradients_accumulate_in_place,
        chosen_inputs_and_several_outputs,
        higher_orders,
        hooks_and_retained_gradients,
        grad_modes,
        writes_that_autograd_allows,
        functions_with_their_own_gradient,
        derivatives_of_functions,
        checkpoints,
        the_default_dtype,
        a_checkpoint_returns_to_autocast_and_its_own_context,
        functions_take_keywords_and_defaults,
        gradcheck_sees_imaginary_parts,
        a_batch_that_a_product_copied_may_be_changed,
    ],
)
def test_program(program):
    agree(program)


@pytest.mark.parametrize(
    "source",
    [
        "(x * 2).backward()",
        "x.detach().sum().backward()",
        "x.sum().backward(torch.ones(2))",
        "y = (x * 2).sum(); y.backward(); y.backward()",
        "y = x.exp(); y.sum().backward(); (y + 1).sum().backward()",
        "y = x.exp(); y.add_(1); y.sum().backward()",
        "y = x * 1; z = y * y; y[0] = 1; z.sum().backward()",
        "y = x * 1; z = y.sin(); y.detach().zero_(); z.sum().backward()",
        "z = x @ x\nwith torch.no_grad(): x -= 1\nz.backward()",
        "with torch.autograd.detect_anomaly(): (x.sqrt() * 2).sum().backward()",
        "x += 1",
        "x[0] = 1",
        "(x * 1).requires_grad = False",
        "x.grad = torch.ones(2)",
        "x.detach().retain_grad()",
        "x.detach().register_hook(print)",
        "x.register_hook(lambda grad: grad[:1]); x.sum().backward()",
        "torch.autograd.grad(x.sum(), [x, x.detach().requires_grad_()])",
        "import copy; copy.deepcopy(x * 1)",
    ],
)
def test_refused(source):
    agree(lambda torch: exec(source, {"torch": torch, "x": leaf(torch)}), raises=True)


def test_a_saved_tensor_of_a_function_may_not_change():
    def program(torch):
        class Square(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: ctx.save_for_backward(x) or x * x)
            backward = staticmethod(lambda ctx, grad: 2 * grad * ctx.saved_tensors[0])

        x = leaf(torch) * 1
        y = Square.apply(x)
        x.zero_()
        y.sum().backward()

    agree(program, raises=True)


def test_a_checkpoint_draws_the_same_numbers_again():
    torch = jitloom.torch
    x = torch.ones(50, requires_grad=True)
    y = torch.utils.checkpoint.checkpoint(lambda a: a * torch.rand(50), x)
    state = torch.get_rng_state()
    y.sum().backward()
    assert x.grad.tolist() == y.tolist()
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("update", ["data", "no_grad"])
def test_a_training_loop_by_hand_settles_down(update, device):
    torch = jitloom.torch
    w, x, total = torch.zeros(8, 8, requires_grad=True), torch.eye(8), torch.zeros(())
    pool, snapshots = w._stored.device.pool, []
    for _ in range(40):
        loss = (x @ w.t() - 1).square().mean()
        loss.backward()
        if update == "data":
            w.data.sub_(w.grad.data, alpha=8)
        else:
            with torch.no_grad():
                w -= 8 * w.grad
        w.grad.zero_()
        total += loss
        last = loss.item(), total.item()
        snapshots.append((pool.used_bytes, jt.stats().plans))
    assert snapshots[-1] == snapshots[10]
    np.testing.assert_allclose(last, [0, 1 / (1 - 0.75**2)], atol=1e-5)
