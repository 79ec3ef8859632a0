# ruff: noqa: E501 - a snippet is one line
"""The long tail of PyTorch's functions: values, gradients and refusals."""

import math

import numpy as np
import pytest
from differential import agree, with_gradients

import jitloom.torch as ours

pytestmark = pytest.mark.usefixtures("on_reference")

_rng = np.random.default_rng(0)
ARRAYS = {
    "a": _rng.standard_normal((3, 4)),
    "v": _rng.standard_normal(4),
    "image": _rng.standard_normal((2, 2, 6, 7)),
    "u": _rng.uniform(0, 1, (2, 2, 3)),
    "m": np.array([[1, 0, 1, 1], [0, 1, 1, 0], [1, 1, 1, 0]], bool),
    "n": np.array([0, -12, 18, 7540113804746346429, 4660046610375530309]),
    "edges": np.array([0, -0.0, 1, -2, 0.3, 1e-44, 1e-310, 3e38, 1e308, math.inf, -math.inf]),
}

SNIPPETS = """
a.var(1, correction=0.5), *torch.std_mean(a, correction=1.3), a.detach().var(0, correction=3.5)
F.pad(image, (-7, 3, 2, -6), "replicate"), a.gather(0, torch.zeros(2, 0, 1).byte())
F.batch_norm(v[:0], v[:0].detach(), v[:0].detach()), v.__rdiv__(2), v.__div__(2)
torch.fill(a, 2), torch.zero_(a * 1), torch.zeros(8, 3).fill_diagonal_(1, wrap=True)
torch.t_copy(a).stride(), torch.expand_copy(v, (2, 4)), a.narrow_copy(1, 1, 2), *torch.unbind_copy(a)
torch.alias_copy(v.detach()).add_(1), v, torch.view_copy(a, (2, 6)), *a.unsafe_chunk(2)
torch.as_strided_scatter(a.detach(), v.view(2, 2), (2, 2), (1, 5), 1)
torch.empty_strided((2, 3), (1, 4)).stride(), a.new_empty_strided((2, 3), (1, 2)).stride()
torch.empty_permuted((2, 3, 4), (2, 0, 1), requires_grad=True).stride()
m.nonzero_static(size=3), m.nonzero_static(size=10, fill_value=7), v[0].nonzero_static(size=2)
*torch.histogram(a.detach(), 4, density=True), *v.detach().histogram(2, range=(-1, 0), weight=v.detach())
*torch.histogramdd(a.detach().T, [2, 1, 3]), a.detach().histogram(v.detach().sort()[0]).hist
*torch.gradient(a), *torch.gradient(a, spacing=[v.exp().cumsum(0)], dim=[1], edge_order=2)
*torch.gradient(n[:3], spacing=0.5, edge_order=2)
torch.cumulative_trapezoid(a, v), torch.cumulative_trapezoid(n[:3], dx=2)
torch.sym_max(1, 2.0), torch.sym_min(1, 2.0), torch.sym_int(2.5), torch.sym_sum([1, 2]), torch.sym_ite(False, 1, 2), torch.sym_not(0), torch.sym_float(1)
torch._softmax_backward_data(a, a.softmax(1), 1, a.dtype), torch._log_softmax_backward_data(a, a.log_softmax(0), 0, a.dtype)
torch.gcd(n, n[:, None]), n[:3].int().lcm(n[:3, None].int())
F.multilabel_margin_loss(a, torch.tensor([[3, 0, -1, 1], [-1, 0, 0, 0], [1, 1, 2, -1]]), reduction="none")
torch.nn.MultiLabelMarginLoss()(v, torch.tensor([2, -1, 0, 0]))
F.linear_cross_entropy(a, a * 2, torch.tensor([0, 2, 1]), linear_bias=v[:3], ignore_index=1)
torch.nn.LinearCrossEntropyLoss(4, 3, out_features=(2,), bias=True).linear.weight.shape
*F.fractional_max_pool2d(image, 2, (4, 3), None, True, u[..., :2].detach())
*torch.nn.FractionalMaxPool3d((1, 2, 3), None, 0.5, True, u[:1].detach())(image)
*[getattr(torch.masked, name)(a, 1, mask=m) for name in ("sum", "prod", "amax", "amin", "argmax", "argmin", "mean", "median", "logsumexp")]
*[getattr(torch.masked, name)(a, 1, mask=m) for name in ("var", "std", "cumsum", "cumprod", "softmax", "softmin")]
torch.masked.norm(a, -inf, 0, mask=m), torch.masked.normalize(a, 2, 1, mask=m), torch.masked.logaddexp(a, v, input_mask=m)
torch.masked.log_softmax(a, 1, mask=m)[m], torch.masked.amax(n, mask=n < 0), torch.masked._output_mask(torch.masked.sum, a, 0, mask=a > 1)
(a.detach() * m[:, :1]).to_sparse(1).coalesce().values(), (a * m).to_sparse(1).to_dense().detach()
v.float().addcmul(a.detach().bfloat16(), a.float(), value=3.14).detach(), torch.bitwise_or(5, n), torch.bitwise_left_shift(1, n[:1])
torch.hash_tensor(a, 1), torch.hash_tensor(n), torch.constant_pad_nd(a, (1, -1), 2), torch.grid_sampler(image, u.mT[..., None, :], 0, 1, True)
*[x.detach() for x in (*torch.native_layer_norm(a, [4], v, None, 0.1), *torch.native_group_norm(image, None, None, 2, 2, 42, 1, 0.1))]
*torch.native_batch_norm(a, v, v, None, None, True, 0.1, 0.1), torch.batch_norm(a, v, None, None, None, True, 0.1, 0.1, False)
""".strip().splitlines()

EXACT = """
*[x.nextafter(x[:, None]) for x in (edges.detach(), edges.detach().float(), edges.detach().half())]
*edges.detach().frexp(), *edges.detach().float().frexp()
""".strip().splitlines()

REFUSALS = """
torch.cat([m, m], out=m)
torch.take(n, n[:1], out=n[:1])
torch.gather(m, 0, m.long(), out=torch.empty(3, 4))
torch.aminmax(n, out=(torch.tensor(0), torch.tensor(0.0)))
torch.index_select(n, 0, n[:1], out=torch.zeros(1).long().expand(2))
torch.multinomial(u[0].detach(), 1, out=torch.empty(2, 1))
a.narrow(0, torch.tensor(True), 1)
torch.gradient(a, spacing=[1.0])
torch.gradient(a[:2], edge_order=2)
torch.histogram(edges.detach())
torch.gcd(v, v)
n.frexp()
torch.empty_permuted((2, 3), (0, 0))
F.multilabel_margin_loss(v, torch.tensor([1, 0]))
F.fractional_max_pool2d(image, 3, 5)
""".strip().splitlines()


def running(snippet):
    def run(torch):
        def function(*tensors):
            names = dict(zip(ARRAYS, tensors, strict=True))
            modules = {"torch": torch, "F": torch.nn.functional, "inf": math.inf}
            return eval(f"({snippet},)", modules | names)

        return with_gradients(torch, function, *ARRAYS.values())

    return run


@pytest.mark.parametrize("snippet", SNIPPETS)
def test_values_and_gradients(snippet):
    agree(running(snippet))


@pytest.mark.parametrize("snippet", EXACT)
def test_to_the_last_bit(snippet, device):
    agree(running(snippet), tolerance=5e-324)


@pytest.mark.parametrize("snippet", REFUSALS)
def test_refusals(snippet):
    agree(running(snippet), raises=True)


def test_a_label_out_of_range_and_a_gradient_that_pytorch_gets_wrong():
    x = ours.ones(2, requires_grad=True)
    with pytest.raises(IndexError, match="label 2"):
        ours.nn.functional.multilabel_margin_loss(x, ours.tensor([2, 0]))
    with pytest.raises(NotImplementedError, match="gradient for the input"):
        x.as_strided_scatter(ours.ones(1), (1,), (1,))


def test_the_adaptive_softmax():
    def snippet(torch):
        layer = torch.nn.AdaptiveLogSoftmaxWithLoss(4, 9, [2, 5, 7], 1.5, True, dtype=torch.float64)
        for each in layer.parameters():
            each.data = torch.arange(each.numel()).double().sin().view(each.shape)
        x = torch.tensor(ARRAYS["a"])
        found = layer(x, torch.tensor([8, 1, 3]))
        found.loss.backward()
        grads = {name: each.grad for name, each in layer.named_parameters()}
        return found, grads, layer(x[0], torch.tensor(5)), layer.log_prob(x), layer.predict(x)

    agree(snippet)


def test_adafactor_steps_and_resumes():
    def snippet(torch):
        params = [torch.tensor(ARRAYS[name], requires_grad=True) for name in ("a", "v", "u")]
        optimiser = torch.optim.Adafactor(params, lr=0.6, weight_decay=0.1)
        for _ in range(4):
            optimiser.zero_grad()
            sum(each.cosh().sum() for each in params).backward()
            optimiser.step()
            state, optimiser = optimiser.state_dict(), torch.optim.Adafactor(params)
            optimiser.load_state_dict(state)
        return params, [sorted(own.items()) for own in state["state"].values()]

    agree(snippet)
