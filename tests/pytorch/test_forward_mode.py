"""`func.jvp`, `func.linearize` and `autograd.forward_ad` give what PyTorch's give."""

import pytest
from differential import agree

import jitloom.torch as ours

pytestmark = pytest.mark.usefixtures("on_reference")


def grid(torch, *shape):
    return torch.arange(1.0, 1 + torch.Size(shape).numel()).view(shape).sin()


def views_writes_and_detach(torch):
    def function(x, w):
        y = x @ w
        y[0].mul_(x[1, :2])
        y[1, 1] = 3
        return y.t().softmax(0), x.detach() * x, w.shape[0] * torch.ones(1), x.sort().values

    x, w = grid(torch, 2, 3), grid(torch, 3, 2)
    return torch.func.jvp(function, (x, w), (x.cos(), w.exp()))


def tangents_pass_without_grad_mode_and_gradients_do_not(torch):
    def function(x):
        with torch.no_grad():
            scale = x.square()
            scale[0] *= x[1]
        return (x * scale).sum()

    x = grid(torch, 3)
    with torch.no_grad():
        outside = torch.func.jvp(function, (x,), (x.cos(),))
    return outside, torch.func.jacfwd(torch.func.grad(function))(x)


def modes_nest_in_every_order(torch):
    func, x, w = torch.func, grid(torch, 3), grid(torch, 2, 3).requires_grad_()

    def function(x):
        return (w @ x).tanh().prod()

    modes = func.jacfwd, func.jacrev
    thirds = [a(b(c(function)))(x) for a in modes for b in modes for c in modes]
    return thirds, [torch.autograd.grad(each.square().sum(), w) for each in thirds]


def a_tangent_has_a_gradient_too(torch):
    x, v = grid(torch, 3), grid(torch, 3).requires_grad_()
    return torch.autograd.grad(torch.func.jvp(torch.exp, (x,), (v,))[1].square().sum(), v)


def linearize_runs_its_function_no_more(torch):
    calls, x = [], grid(torch, 3)
    y, push = torch.func.linearize(lambda x: calls.append(1) or x.exp() * x.sum(), x)
    count = len(calls)
    return y, push(x), push(x * 2), len(calls) - count


def complex_numbers_and_host_ops(torch):
    def function(a):
        return torch.linalg.inv(a), torch.fft.rfft(a) * 1j, torch.linalg.det(a)

    a = grid(torch, 3, 3) + 2 * torch.eye(3)
    return torch.func.jvp(function, (a,), (a.cos(),)), torch.func.hessian(torch.logdet)(a)


def duals(torch):
    forward_ad, x, w = torch.autograd.forward_ad, grid(torch, 3), grid(torch, 3).requires_grad_()
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x.cos())
        plain, tracked = forward_ad.unpack_dual(dual.sin()), forward_ad.unpack_dual(dual.exp() * w)
        absent = [forward_ad.unpack_dual(each).tangent for each in (x, *tracked)]
    with torch.no_grad(), forward_ad.dual_level():
        y = (forward_ad.make_dual(w, x) * w).sum()
        untaped = forward_ad.unpack_dual(y)
    return plain, tracked, absent, untaped, y, torch.autograd.grad(tracked.tangent.sum(), w)


def a_gradient_of_a_dual_is_one(torch):
    forward_ad, x = torch.autograd.forward_ad, grid(torch, 3).requires_grad_()
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, grid(torch, 3).cos())
        (grad,) = torch.autograd.grad(dual.prod(), dual)
        return forward_ad.unpack_dual(grad).tangent.detach()


def a_function_may_have_its_own_tangent(torch):
    class Exp(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(x, scale):
            return x.exp(), x.argmax()

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_forward(output[0])
            ctx.save_for_backward(output[0])
            ctx.mark_non_differentiable(output[1])

        @staticmethod
        def backward(ctx, grad, _):
            return grad * ctx.saved_tensors[0], None

        @staticmethod
        def jvp(ctx, tangent, _):
            return 5 * tangent * ctx.saved_tensors[0], None

    def function(x):
        return Exp.apply(x, 2)[0]

    func, x = torch.func, grid(torch, 2, 3)
    mapped = func.jvp(torch.vmap(function), (x,), (x,))
    return mapped, func.jacfwd(function)(x[0]), func.jacrev(func.jacfwd(function))(x[0])


def functional_strategies(torch):
    functional, x = torch.autograd.functional, (grid(torch, 3), grid(torch, 2))

    def function(a, b):
        return (a[:2] * b).sin().sum()

    return (
        functional.jacobian(function, x, vectorize=True, strategy="forward-mode"),
        functional.hessian(function, x, False, False, True, "forward-mode")[0][1].detach(),
    )


def gradcheck_finds_the_mode_that_is_wrong(torch):
    def square(slope, curvature):
        class Square(torch.autograd.Function):
            generate_vmap_rule = True
            forward = staticmethod(lambda x: x * x)

            @staticmethod
            def setup_context(ctx, inputs, output):
                ctx.save_for_backward(*inputs)
                ctx.save_for_forward(*inputs)

            @staticmethod
            def backward(ctx, grad):
                (x,) = ctx.saved_tensors
                return grad * (curvature * x + (2 - curvature) * x.detach())

            @staticmethod
            def jvp(ctx, tangent):
                return tangent * slope * ctx.saved_tensors[0]

        return Square.apply

    x, autograd = (grid(torch, 2).double() + 1).requires_grad_(), torch.autograd
    modes = {"check_forward_ad": True, "check_batched_grad": True}
    return [
        (
            autograd.gradcheck(function, x, raise_exception=False, fast_mode=True),
            autograd.gradcheck(function, x, raise_exception=False, **modes),
            autograd.gradgradcheck(function, x, raise_exception=False),
        )
        for function in (square(2, 2), square(3, 2), square(2, 1))
    ], autograd.gradcheck(torch.sin, x, check_batched_forward_grad=True, **modes)


@pytest.mark.parametrize(
    "program",
    [
        gradcheck_finds_the_mode_that_is_wrong,
        views_writes_and_detach,
        tangents_pass_without_grad_mode_and_gradients_do_not,
        modes_nest_in_every_order,
        a_tangent_has_a_gradient_too,
        linearize_runs_its_function_no_more,
        complex_numbers_and_host_ops,
        duals,
        a_gradient_of_a_dual_is_one,
        a_function_may_have_its_own_tangent,
        functional_strategies,
    ],
    ids=lambda program: program.__name__,
)
def test_forward_mode_agrees_with_pytorch(program):
    agree(program)


@pytest.mark.parametrize(
    "call",
    [
        lambda torch, x: torch.func.jvp(torch.sin, x, x),
        lambda torch, x: torch.func.jvp(torch.sin, (x,), (x[:2],)),
        lambda torch, x: torch.func.jvp(lambda _: x * 2, (x.clone(),), (x,), strict=True),
        lambda torch, x: torch.func.jacfwd(lambda x: x * torch.rand(3))(x),
        lambda torch, x: torch.autograd.forward_ad.make_dual(x, x),
    ],
)
def test_bad_arguments(call):
    agree(lambda torch: call(torch, grid(torch, 3)), raises=True)


@pytest.mark.parametrize("in_numpy", [False, True])
def test_a_function_without_jvp_has_its_backward_transposed_or_is_refused(in_numpy):
    class Shift(ours.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.roll(1)

        @staticmethod
        def backward(ctx, grad):
            return (ours.from_numpy(grad.detach().numpy()) if in_numpy else grad).roll(-1)

    x = grid(ours, 3)
    if in_numpy:
        with pytest.raises(RuntimeError, match="Forward mode cannot pass Shift"):
            ours.func.jvp(Shift.apply, (x,), (x,))
    else:
        assert ours.func.jvp(Shift.apply, (x,), (x,))[1].tolist() == x.roll(1).tolist()
