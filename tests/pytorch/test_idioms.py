# ruff: noqa: E501 - a row is one line
"""Turns of phrase from published programs, whose values and gradients PyTorch decides."""

import collections
import ctypes
import importlib
import typing

import numpy as np
import pytest
from differential import agree, with_gradients

import jitloom.torch

pytestmark = pytest.mark.usefixtures("on_reference")

X = np.random.default_rng(0).normal(size=(3, 4))
Pair = collections.namedtuple("Pair", "first second")

ROWS = """
x[[k, k]], x[[[0, 1], [1, 2]]], x[[k[0], k[1]]], x[[k.numpy(), 1]], x[[0, 1]], x[[k[0]] * 32]
x[False], x[k[0] > 5], x[k[0] < 5], written(x, False, 1.0), written(x, [k, k], x[0, :3] * 2)
torch.stack([k[n : n + 2] for n in k[[1, 2, 2, 1]]]), k[0] + 1, k[1] - 3, k[0] + 2**62 + 2**62
torch.cat([k, k[1:], k[:0], k]), torch.stack([x.detach()] * 4, -1), torch.cat([k, k, k, x[0]]), torch.stack([x] * 4)
torch.range(0, 2, 0.5), torch.asarray([1.0], requires_grad=True).is_leaf, torch.asarray(k, copy=True)
torch.einsum(x, [0, 1], x, [2, 1], [2, 0]), torch.einsum(x, [..., 1], x[0], [1])
x[:, :3].addmm(2, -3, x, x.T), torch.embedding(x, k), torch.dropout(x, 0.5, train=False)
(x * 1).index_reduce_(0, k // 2, x * 2, "amax", include_self=False), x.index_reduce(1, k, x[:, :3], "mean")
x.put(k * 3, x[0, :3], accumulate=True), x.logaddexp2(x * 3), x.isreal(), x.to_dense()
x.masked_fill(x > 1, np.nan).nanmedian(1), x.masked_fill(x > 1, np.nan).nanmedian()
torch.linalg.vander(x), torch.vander(k), torch.linalg.norm(x, axis=1, keepdims=True), torch.fft.rfft(x, axis=0)
torch.cholesky(x @ x.T, upper=True), (x @ x.T).cholesky().cholesky_inverse(), x.detach().qr()[1].abs()
torch.linalg.cholesky_ex(x @ x.T), torch.linalg.cholesky_ex(torch.stack([torch.eye(3), (k - 0.5).diag()])).info
torch.nn.functional.pad(torch.fft.fft(x), (1, 2)), torch._foreach_norm([x, x[0]], ord=1)
x.detach()[1].untyped_storage().data_ptr() == x.untyped_storage().data_ptr(), x[1].untyped_storage().nbytes()
torch.__version__ > "2.9", torch.__version__ >= (2, 13), torch.__version__ < "10", torch.finfo(torch.float8_e4m3fn).max
torch.jit.trace(torch.sin, x)(x), [torch.jit.isinstance([x, 1], t) for t in (list[torch.Tensor], typing.Optional[list], int)]
torch.compiler.disable(torch.sin)(x), torch.compiler.disable()(torch.sin)(x), torch.compiler.is_compiling()
torch.autograd.functional.hvp(lambda a: (a**3).sum(), x[0], x[1]), torch.autograd.functional.jacobian(torch.sin, x[0], vectorize=True)
func.grad(lambda a, b: (a["w"] * b).sin().sum(), (0, 1))({"w": x}, x[0])[0]["w"], func.grad(func.grad(torch.sin))(x[0, 0])
func.grad_and_value(lambda a: (a.exp().sum(), a * 2), has_aux=True)(x)[1][1], func.vjp(torch.mul, x, x[0])[1](x)
func.jacrev(lambda a: a.cumsum(0).sin())(x[0]), func.hessian(lambda a: a.prod())(x[0]), func.jacfwd(torch.mul, (0, 1))(x[0], x[1])
func.jvp(lambda a: a.softmax(0), (x,), (x * 2,)), torch.vmap(torch.outer, (1, None), 2)(x, x[0])
func.grad_and_value(lambda a: (a.sin().sum(), a * 2), has_aux=True)(x.detach()), func.grad(lambda a: (a * x).sin().sum())(x.detach())
func.jvp(torch.sin, (x.detach(),), (x.detach(),)), func.hessian(torch.prod)(x[0].detach()), func.vjp(torch.sin, x.detach())[1](x)
torch.return_types.linalg_qr.__name__, torch.autograd.gradcheck(lambda a: a * a.conj(), torch.complex(x[0], x[1]).detach().requires_grad_())
d.Geometric(torch.tensor(1e-10)).log_prob(torch.tensor(3.0)), d.StudentT(x.exp(), x, 2.0).entropy()
(p := d.TransformedDistribution(d.Normal(0.0, 1.0), d.AffineTransform(x * 0, 1))).batch_shape, len(p.sample().unique())
func.vmap(func.grad(lambda w, a: (w @ a).tanh()), (None, 0))(x[0], x)
func.functional_call(torch.nn.Linear(4, 3), {"weight": x, "bias": x[:, 0]}, (x,))
tree.tree_map(torch.add, {"a": [x, Pair(k, x)], "b": (x,)}, {"b": (1,), "a": [2, Pair(3, 4)]}), tree.tree_leaves([None, x.max(0)])
torch.sparse.mm(torch.sparse_coo_tensor([[0, 1, 1], [2, 0, 0]], x[0, :3], (2, 3)), x), torch.mm(x.relu().to_sparse(), x.T)
torch.sparse_coo_tensor([[1, 0, 1], [2, 0, 2]], x[0, :3]).coalesce().values(), x.relu().to_sparse().t().to_dense()
d.TransformedDistribution(d.Normal(x, 2.0), [d.TanhTransform(), d.AffineTransform(1, -2, 1)]).log_prob(x.sin())
d.TransformedDistribution(d.Normal(x, 2.0), d.ComposeTransform([d.SigmoidTransform(), d.ExpTransform().inv])).log_prob(-x.abs())
[(p.log_prob(x * 2), p.entropy()) for p in (d.Laplace(x, 3.0), d.Cauchy(x, 3.0), d.Gumbel(x, 3.0))], d.StudentT(x.exp(), x, 2.0).log_prob(x * 2)
d.kl_divergence(d.Laplace(x, 3.0), d.Laplace(x[0] + 1, x.exp())), d.kl_divergence(d.Poisson(x.exp()), d.Poisson(x[0].exp()))
d.Poisson(x.exp()).log_prob(k[:, None]), d.Binomial(3, logits=x).log_prob(k[:, None].double()), d.Pareto(0.5, x.exp()).log_prob(x.abs() + 1)
(p := d.MixtureSameFamily(d.Categorical(logits=x), d.Normal(x, 2.0))).log_prob(x[:, 0]), p.mean, p.variance, p.sample((2,)).shape
d.constraints.positive_definite.check(torch.stack([x @ x.T, -x @ x.T])), d.constraints.real_vector.check(x.log())
"""


def written(x, subscript, value):
    y = x * 1
    y[subscript] = value
    return y


def part_of(torch, name):
    return importlib.import_module(f"{torch.__name__}.{name}")


@pytest.mark.parametrize("row", ROWS.strip().splitlines())
def test_idiom(row):
    def snippet(torch):
        names = {
            "torch": torch,
            "k": torch.tensor([2, 0, 1]),
            "tree": part_of(torch, "utils._pytree"),
        }
        names |= {"d": torch.distributions, "func": torch.func, "typing": typing, **globals()}
        return with_gradients(torch, lambda x: eval(row, names | {"x": x}), X)

    agree(snippet, tolerance=1e-6)


def test_a_run_of_integers_stays_a_view(device):
    data = jitloom.torch.tensor(np.arange(100))
    first, run = data[0], data[:3]
    moved, kept = first + 1, run * 1
    data += 10
    run[1] = -1
    assert (first.item(), moved.item(), kept.tolist()) == (10, 1, [0, 1, 2])
    assert data[:3].tolist() == run.tolist() == [10, -1, 12]


def test_data_ptr_can_be_read_and_stays_where_it_is():
    def snippet(torch):
        x = torch.tensor(X).t() * 1
        start, pair = x.data_ptr(), ctypes.c_double * 2
        first = list(pair.from_address(x[1:].data_ptr()))
        x.data.mul_(2)
        second = list(pair.from_address(x.detach().data_ptr()))
        tensors = x, x.T, x[1], x.clone()
        return first, second, [each.data_ptr() == start for each in tensors]

    agree(snippet)


def test_a_library_s_op_has_the_gradient_that_it_registers():
    def snippet(torch):
        def double(x):
            return x * 2

        torch.library.custom_op(
            "idioms::double", double, mutates_args=(), schema="(Tensor x) -> Tensor"
        )
        torch.library.register_autograd("idioms::double", lambda ctx, grad: grad * 5)
        return with_gradients(torch, torch.ops.idioms.double, X)

    agree(snippet)


def test_flex_attention():
    def attended(torch, x):
        if torch is not jitloom.torch:  # PyTorch's own compiles, which turns off other checks
            gaps = torch.arange(3)[:, None] - torch.arange(3.0).double()
            bias = gaps.masked_fill(gaps <= 0, -np.inf)
            return torch.nn.functional.scaled_dot_product_attention(x, x * 2, x, bias)
        flex = part_of(torch, "nn.attention.flex_attention")
        mask = flex.create_block_mask(lambda b, h, q, k: q > k, None, None, 3, 3, "cpu")
        return flex.flex_attention(x, x * 2, x, lambda s, b, h, q, k: s + (q - k), mask)

    agree(lambda torch: with_gradients(torch, lambda x: attended(torch, x), X[None, None]))


@pytest.mark.parametrize("reverse", [False, True])
def test_an_associative_scan_runs_a_recurrence(reverse):
    torch, step = jitloom.torch, -1 if reverse else 1
    scan = part_of(torch, "_higher_order_ops.associative_scan").associative_scan
    gates, inputs = torch.tensor(X.reshape(2, 6)), torch.tensor(X.reshape(2, 6) + 1)
    _, states = scan(lambda a, b: (a[0] * b[0], b[0] * a[1] + b[1]), (gates, inputs), 1, reverse)
    state = 0
    for n in range(6)[::step]:
        state = gates[:, n] * state + inputs[:, n]
        assert states[:, n].allclose(state)


@pytest.mark.parametrize("adjustment", [None, "match_rms_adamw"])
def test_muon(adjustment):
    def snippet(torch):
        params = [torch.tensor(each, requires_grad=True) for each in (X, X.T)]
        optimizer = torch.optim.Muon(params, 0.05, adjust_lr_fn=adjustment)
        for _ in range(2):
            optimizer.zero_grad()
            sum((p * 3).sin().sum() for p in params).backward()
            optimizer.step()
        return params

    agree(snippet, tolerance=4e-3)  # PyTorch iterates in bfloat16


def test_sparse_adam_moves_only_the_rows_that_are_used():
    def snippet(torch):
        table = torch.nn.Embedding.from_pretrained(torch.tensor(X), freeze=False, sparse=True)
        optimizer = torch.optim.SparseAdam(list(table.parameters()), 0.1, eps=0.01)
        for rows in [0, 0], [1], [0, 1]:
            optimizer.zero_grad()
            table(torch.tensor(rows))[:, : 2 + len(rows)].sin().sum().backward()
            optimizer.step()
        return table.weight

    agree(snippet, tolerance=1e-6)


@pytest.mark.parametrize("name", ["Laplace", "Gumbel", "Poisson", "Binomial", "StudentT"])
def test_draws_have_the_moments_of_their_distribution(name):
    torch = jitloom.torch
    torch.manual_seed(0)
    parameters = {"Poisson": [3.0], "Binomial": [9, 0.3], "StudentT": [12.0, 1.0]}
    p = getattr(torch.distributions, name)(*parameters.get(name, [1.0, 2.0]))
    draws, variance = p.sample((20000,)), 1.2 if name == "StudentT" else p.variance.item()
    assert draws.mean().item() == pytest.approx(p.mean.item(), abs=0.1)
    assert draws.var().item() == pytest.approx(variance, rel=0.1)


def test_what_is_only_named_refuses_to_be_used():
    torch = jitloom.torch
    with pytest.raises(NotImplementedError, match=r"tensors of torch\.float8_e5m2"):
        torch.ones(2).to(torch.float8_e5m2)
    with pytest.raises(NotImplementedError, match=r"torch\.cuda\.CUDAGraph"):
        torch.cuda.CUDAGraph()
    with pytest.raises(NotImplementedError, match=r"torch\.ops\.aten\.add\.Tensor"):
        torch.ops.aten.add.Tensor(torch.ones(1), 1)
