"""`vmap` runs its function's Python once, and gives what PyTorch's gives."""

import pytest
from differential import agree

import jitloom.torch as ours

pytestmark = pytest.mark.usefixtures("on_reference")


def grid(torch, *shape):
    return torch.arange(float(torch.Size(shape).numel())).view(shape).sin()


def side_effects_happen_once(torch):
    scales, shapes = [2, 3, 5], []

    def function(row):
        shapes.append(row.shape)
        return row * scales.pop()

    return torch.vmap(torch.vmap(function))(grid(torch, 2, 3, 4)), scales, shapes


def results_may_be_unmapped_or_nested(torch):
    def function(row, w):
        return {"row": row.max(0), "w": [w * 2, w + 1]}

    out_dims = {"row": 0, "w": [None, 0]}
    result = torch.vmap(function, (1, None), out_dims)(grid(torch, 2, 3), grid(torch, 4))
    return tuple(result["row"]), result["w"]


def per_sample_gradients(torch):
    layer = torch.nn.Linear(3, 2)
    weights = {"weight": grid(torch, 2, 3), "bias": grid(torch, 2)}

    def loss(weights, x, label):
        scores = torch.func.functional_call(layer, weights, x[None])
        return torch.nn.functional.cross_entropy(scores, label[None])

    gradient = torch.vmap(torch.func.grad(loss), (None, 0, 0))
    return gradient(weights, grid(torch, 4, 3), torch.tensor([0, 1, 1, 0]))


def transforms_compose(torch):
    func, x = torch.func, grid(torch, 2, 3)

    def function(row):
        return (row * row.sum()).tanh()

    return (
        torch.vmap(func.jacrev(function))(x),
        torch.vmap(func.hessian(lambda row: function(row).sum()))(x),
        torch.vmap(lambda v: func.jvp(function, (x[0],), (v,))[1])(x),
        torch.vmap(func.vjp(function, x[0])[1])(x),
        func.grad(lambda x: torch.vmap(function)(x).sum())(x),
    )


def host_ops_and_functions_are_mapped(torch):
    class Cube(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(x):
            return x**3

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0] * 7

    x = grid(torch, 2, 2, 2).requires_grad_()
    y = torch.vmap(lambda m: Cube.apply(torch.linalg.inv(m + 3 * torch.eye(2))))(x)
    y.sum().backward()
    return y, x.grad


def writes_reach_the_mapped_tensor(torch):
    def function(a, b):
        out = a.new_zeros(2)
        out[0] = a.mul_(b).sum()
        return out

    x = grid(torch, 2, 3, 2)
    return torch.vmap(torch.vmap(function), 1)(x, x + 1), x


@pytest.mark.parametrize(
    "program",
    [
        side_effects_happen_once,
        results_may_be_unmapped_or_nested,
        per_sample_gradients,
        transforms_compose,
        host_ops_and_functions_are_mapped,
        writes_reach_the_mapped_tensor,
    ],
    ids=lambda program: program.__name__,
)
def test_vmap_agrees_with_pytorch(program):
    agree(program)


@pytest.mark.parametrize(
    "function",
    [
        lambda torch, row: row if row[0] > 0 else -row,
        lambda torch, row: row * row.sum().item(),
        lambda torch, row: row[row > 0.5],
        lambda torch, row: torch.zeros(3).add_(row),
    ],
    ids=["branch", "item", "mask", "write"],
)
def test_what_differs_between_slices_in_python_is_refused(function):
    def snippet(torch):
        return torch.vmap(lambda row: function(torch, row))(grid(torch, 3, 3))

    agree(snippet, raises=True)


def test_a_mapped_tensor_prints_but_has_no_value_outside():
    kept, other = [], ours.zeros(())
    ours.vmap(lambda x: kept.extend([x, repr(x)]) or x)(ours.arange(2))
    assert kept[1] == "BatchedTensor(tensor(0), tensor(1))"
    with pytest.raises(RuntimeError, match="outside its function"):
        kept[0] + 1
    with pytest.raises(RuntimeError, match="does not map over"):
        ours.vmap(lambda x: setattr(other, "data", x))(ours.ones(2))
