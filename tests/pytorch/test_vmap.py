"""`vmap` runs its function's Python once, and gives what PyTorch's gives."""

import numpy as np
import pytest
from differential import agree

import jitloom as jt
import jitloom.torch as ours
from jitloom._engine.runtime.batched import TRANSFORMS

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


def shared_operands_get_the_sum_of_their_gradients(torch):
    layers = torch.nn.functional
    table, kernel = grid(torch, 5, 4).requires_grad_(), grid(torch, 2, 1, 2, 2).requires_grad_()

    def function(codes):
        image = layers.embedding(codes, table * 2)[None]
        return torch.cat([layers.conv2d(image, kernel).flatten(), table[0]]).softmax(0)

    y = torch.vmap(torch.vmap(function))(torch.arange(12).view(2, 2, 3) % 5)
    grads = torch.autograd.grad(y.square().sum(), (table, kernel), create_graph=True)
    return y, grads, torch.autograd.grad(grads[0].square().sum(), kernel)


def an_ensemble_trains_with_its_own_statistics(torch):
    nn = torch.nn
    models = [nn.Sequential(nn.Linear(3, 2, bias=False), nn.BatchNorm1d(2)) for _ in range(3)]
    for n, model in enumerate(models):
        model[0].weight.data = grid(torch, 2, 3) + n
    state = torch.func.stack_module_state(models)
    call = lambda state, x: torch.func.functional_call(models[0], state, x)  # noqa: E731
    y = torch.vmap(call, (0, None))(state, grid(torch, 4, 3))
    (y * grid(torch, 3, 4, 2)).sum().backward()
    return y, state[0]["1.weight"].grad, state[1]["1.running_mean"]


def chunks_change_nothing(torch):
    x, calls = grid(torch, 3, 5).requires_grad_(), []
    y = torch.vmap(lambda v: calls.append(v.shape) or v.cumsum(0), 1, -1, chunk_size=2)(x)
    rows = torch.func.jacrev(torch.sin, chunk_size=2)(x[0])
    same = torch.vmap(lambda v: torch.rand(2), randomness="same", chunk_size=2)(x)
    return y, calls, torch.autograd.grad(y.square().sum(), x), rows, (same == same[0]).all()


def batched_gradients(torch):
    x, unused = grid(torch, 3).requires_grad_(), grid(torch, 2).requires_grad_()
    y = x.cumprod(0), x.sum()
    seeds = grid(torch, 4, 3), grid(torch, 4)
    return torch.autograd.grad(y, (x, unused), seeds, allow_unused=True, is_grads_batched=True)


def a_function_may_map_itself(torch):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(x, scale):
            return torch.from_numpy(x.detach().numpy() ** 2 * scale)

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(inputs[0])

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0] * 7, None

        @staticmethod
        def vmap(info, in_dims, x, scale):
            return Square.apply(x.movedim(in_dims[0], -1), scale * info.batch_size), x.ndim - 1

    x = grid(torch, 2, 3, 4).requires_grad_()
    y = torch.vmap(torch.vmap(lambda v: Square.apply(v, 2)))(x)
    inner = torch.vmap(torch.func.grad(lambda v: Square.apply(v, 2).sum()))(x)
    return y, inner, torch.autograd.grad(y.sum(), x)


def jacobians_of_several_results_and_arguments(torch):
    def function(a, table):
        return {"y": a[:, None] * table["b"], "z": a.sum()}, a.max()

    arguments = grid(torch, 2), {"b": grid(torch, 3)}
    transforms = torch.func.jacrev, torch.func.jacfwd
    empty = torch.autograd.functional.jacobian(lambda a: a.sum(), torch.zeros(0))
    return [each(function, (0, 1), has_aux=True)(*arguments) for each in transforms], empty


def what_cannot_be_mapped_is_differentiated_row_by_row(torch):
    class Triple(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 3)
        backward = staticmethod(lambda ctx, grad: torch.from_numpy(grad.numpy() * 3))

    def hooked(x):
        y = x.sin()
        y.register_hook(lambda grad: seen.append(grad))
        return y * 2

    jacobian, x, seen = torch.autograd.functional.jacobian, grid(torch, 3), []
    return jacobian(lambda x: Triple.apply(x.sin()), x), jacobian(hooked, x), seen


def a_functional_call_swaps_any_attribute_and_reports_assignments(torch):
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = torch.ones(2)
            self.register_parameter("bias", None)
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls = self.calls + 1
            return x * self.scale * self.calls + self.bias + self.extra

    model, x = Counter(), grid(torch, 2)
    state = {"scale": x + 3, "bias": x + 5, "calls": torch.ones(()), "extra": x + 7}
    y = torch.func.functional_call(model, state, x)
    return y, state, model.scale, model.bias, model.calls, hasattr(model, "extra")


def batch_norms_are_mapped_without_running_statistics(torch):
    norm = torch.func.replace_all_batch_norm_modules_(torch.nn.BatchNorm1d(2))
    doubled = torch.func.functionalize(lambda x: x.mul_(2) + 1)
    return torch.vmap(norm)(x := grid(torch, 2, 3, 2)), norm.running_mean, doubled(x.clone())


@pytest.mark.parametrize(
    "program",
    [
        a_functional_call_swaps_any_attribute_and_reports_assignments,
        batch_norms_are_mapped_without_running_statistics,
        side_effects_happen_once,
        results_may_be_unmapped_or_nested,
        per_sample_gradients,
        transforms_compose,
        host_ops_and_functions_are_mapped,
        writes_reach_the_mapped_tensor,
        shared_operands_get_the_sum_of_their_gradients,
        an_ensemble_trains_with_its_own_statistics,
        chunks_change_nothing,
        batched_gradients,
        a_function_may_map_itself,
        jacobians_of_several_results_and_arguments,
        what_cannot_be_mapped_is_differentiated_row_by_row,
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


def test_different_draws_are_those_of_a_loop():
    def function(x):
        return x * ours.rand(3)

    x = ours.ones(2, 4, 3)
    ours.manual_seed(0)
    mapped = ours.vmap(ours.vmap(function, randomness="different"), randomness="different")(x)
    ours.manual_seed(0)
    assert mapped.tolist() == [[function(row).tolist() for row in rows] for rows in x]


def test_a_hook_inside_sees_each_slice_of_a_later_backward_pass():
    def function(row):
        row.register_hook(lambda grad: grad / grad.sum())
        return row * ours.arange(3.0)

    x = grid(ours, 2, 3).requires_grad_()
    (ours.vmap(function)(x).sum() + x.sum()).backward()
    assert ours.allclose(x.grad, 1 + ours.arange(3.0) / 3)


def test_a_check_is_made_for_every_slice():
    table = grid(ours, 3, 2)
    with pytest.raises(IndexError):
        ours.vmap(lambda i: table[i])(ours.tensor([0, 3])).tolist()
    normal = ours.vmap(lambda scale: ours.distributions.Normal(0.0, scale).entropy())
    assert normal(ours.tensor([1.0, 2.0])).shape == (2,)
    with pytest.raises((RuntimeError, ValueError)):
        normal(ours.tensor([1.0, -2.0])).tolist()


@pytest.mark.parametrize(
    "call",
    [
        lambda torch, x: torch.vmap(torch.add)(x, x.t()),
        lambda torch, x: torch.vmap(torch.add)(x, 1),
        lambda torch, x: torch.vmap(torch.add, (0,))(x, x),
        lambda torch, x: torch.vmap(torch.sin, 2)(x),
        lambda torch, x: torch.vmap(torch.sin, None)(x),
        lambda torch, x: torch.vmap(torch.sin, chunk_size=0)(x),
        lambda torch, x: torch.vmap(lambda row: 1)(x),
        lambda torch, x: torch.vmap(lambda row: row.sum().backward())(x.requires_grad_()),
        lambda torch, x: torch.func.jacrev(torch.sin, 1)(x),
        lambda torch, x: torch.func.grad(torch.sum)(x.long()),
    ],
)
def test_bad_arguments(call):
    agree(lambda torch: call(torch, grid(torch, 2, 3)), raises=True)


@pytest.mark.parametrize("tables", [[["0.bias"], ["0.bias"]], [["0.bias", "1.bias"]], [["2.bias"]]])
def test_a_functional_call_refuses_two_tensors_for_one_weight_and_a_missing_layer(tables):
    def snippet(torch):
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        model[1].bias = model[0].bias
        state = [{key: grid(torch, 2) for key in keys} for keys in tables]
        return torch.func.functional_call(model, state, grid(torch, 2))

    agree(snippet, raises=True)


def test_recording_is_plain_again_afterwards():
    before, x = len(TRANSFORMS), grid(ours, 2, 3).requires_grad_()
    y = ours.vmap(ours.func.hessian(lambda row: row.prod()))(x)
    assert y.requires_grad
    assert len(TRANSFORMS) <= before


def loss(weights, x):
    return (ours.nn.functional.linear(x, weights["w"]).relu() * x[:2]).sum().sin()


COMPOSED = {
    "vmap": lambda w, x: ours.vmap(loss, (None, 0))({"w": w}, x),
    "vmap(grad)": lambda w, x: ours.vmap(ours.func.grad(loss), (None, 0))({"w": w}, x)["w"],
    "vmap(jacrev)": lambda w, x: ours.vmap(ours.func.jacrev(lambda v: (w @ v).tanh()))(x),
    "hessian": lambda w, x: ours.func.hessian(loss, 1)({"w": w}, x[0]),
    "jvp(vmap)": lambda w, x: ours.func.jvp(ours.vmap(lambda v: (w @ v).tanh()), (x,), (x * 2,))[1],
    "writes": lambda w, x: ours.vmap(lambda v: (v * 1).mul_(w[0])[1:].add_(1), chunk_size=2)(x),
    "functional": lambda w, x: ours.autograd.functional.jacobian(
        lambda v: (w @ v).exp(), x[0], True
    ),
}


@pytest.mark.parametrize("name", COMPOSED)
def test_transforms_are_captured_whole_with_their_gradients(name):
    function, w = COMPOSED[name], grid(ours, 2, 3).requires_grad_()
    compiled = ours.compile(function, fullgraph=True)
    for rows in (4, 4, 5, 6):
        x = grid(ours, rows, 3) + rows
        results = [each(w, x) for each in (compiled, function)]
        grads = [ours.autograd.grad(y.square().sum(), w)[0] for y in results]
        assert ours.allclose(*results, atol=1e-6)
        assert ours.allclose(*grads, atol=1e-5)


def test_a_compiled_function_can_be_transformed():
    def function(row):
        return (row * row.sum()).tanh()

    compiled, x = ours.compile(function), grid(ours, 2, 3)
    compiled(x[0])
    for transform in (ours.vmap, ours.func.jacrev, ours.func.jacfwd):
        assert ours.allclose(transform(compiled)(x), transform(function)(x))


def _conv(x, w):
    return ours.nn.functional.conv2d(x, w, padding=1)


CONTRACTIONS = {
    "shared matrix": (ours.vmap(ours.matmul, (0, None)), [(64, 96), (96, 80)], 1),
    "ensemble": (ours.vmap(ours.matmul, (None, 0)), [(64, 96), (4, 96, 80)], 1),
    "both": (ours.vmap(ours.matmul), [(4, 64, 96), (4, 96, 80)], 1),
    "shared filters": (ours.vmap(_conv, (0, None)), [(4, 8, 12, 12), (16, 8, 3, 3)], 1),
    "own filters": (ours.vmap(_conv), [(4, 2, 8, 12, 12), (4, 16, 8, 3, 3)], 1),
    "product rule": (lambda a, b: ours.func.jvp(ours.matmul, (a, b), (b, a))[1], [(96, 96)] * 2, 2),
}


@pytest.mark.parametrize("name", CONTRACTIONS)
def test_a_transformed_product_is_a_contraction_and_copies_no_operand(name):
    function, shapes, count = CONTRACTIONS[name]
    operands = [ours.tensor(np.ones(shape, "f4")) for shape in shapes]
    kernels = jt.explain(function(*operands).as_var(), device="cpu").kernels
    print(kernels)
    assert sum("gemm" in kernel.source for kernel in kernels) == count
