"""Where PyTorch refuses an input since no number would be right, jitloom gives none either."""

import math

import pytest
from differential import agree

import jitloom as jt
import jitloom.torch as ours

ROWS = """
    F.margin_ranking_loss(ones(2), ones(2), ones(2, 1))
    F.triplet_margin_loss(ones(2, 3), ones(3), ones(2, 3))
    F.triplet_margin_with_distance_loss(ones(2, 3), ones(2, 3), ones(1, 2, 3))
    F.cosine_embedding_loss(ones(2, 3, 4), ones(2, 3, 4), ones(2, 3))
    F.soft_margin_loss(ones(2, 1), ones(2))
    F.binary_cross_entropy(ones(2), ones(2), ones(2, 1))
    F.binary_cross_entropy_with_logits(ones(2, 1), ones(2, 1), pos_weight=ones(2))
    F.gaussian_nll_loss(ones(2, 3), ones(2, 3), ones(3))
    F.huber_loss(ones(2, 2), ones(2, 2), weight=ones(2))
    F.embedding_bag(tensor([[0]]), ones(3, 2), mode="max", scale_grad_by_freq=True)
    F.batch_norm(ones(2, 2), None, None, training=True, eps=0.0)
    F.prelu(ones(1, 4), ones(2, 2))
    F.max_pool1d(ones(0, 4), 1)
    F.conv1d(ones(1, 3).long(), ones(1, 1, 1).long(), ones(1) / 2)
    F.linear(ones(1, 2).long(), ones(2, 2).long(), ones(2) / 2)
    F.pad(ones(2).byte(), (1, 1), value=300)
    F.hardtanh(ones(2).byte(), -1, 1)
    F.pdist(ones(2, 2), -1)
    ones(3).index_add(0, tensor([-1]), ones(1))
    ones(2, 3).index_copy_(1, tensor([0, -2]), ones(2, 2))
    ones(3, 3).index_reduce(0, tensor([0]), ones(1, 2), "prod")
    ones(3).put(tensor([0, 1]), ones(1))
    F.binary_cross_entropy(tensor([0.5, 1.01]), ones(2))
    F.binary_cross_entropy(ones(2) * nan, ones(2))
    F.binary_cross_entropy(ones(2) / 2, -ones(2))
    torch.nn.BCELoss()(ones(1).half(), tensor([2.0]).half())
    torch.bernoulli(ones(2) * 2)
    ones(2).bernoulli_(tensor([0.5, -0.1]))
    torch.normal(0.0, tensor([1, nan]))
    torch.normal(ones(2), -ones(1))
    tensor([1, 2]) // tensor([0, 1])
    tensor([1, 2]) % (tensor([1, 1]) - 1)
    3 // tensor([0, 1])
    tensor(3) // tensor(0)
    tensor([1, 2]).fmod_(tensor([0, 1]))
    tensor([1, 2]).div(tensor(0), rounding_mode="trunc")
    torch.histc(tensor([nan, 1]))
    torch.vmap(lambda x: x, out_dims=None)(torch.arange(2.0))
    ones(2).byte().clamp(0, 256)
    ones(2).char().pow(300)
    torch.where(ones(2) > 0, 300, ones(2).byte())
    torch.randint(5, (2,), dtype=torch.bool)
    torch.randint(70000, (2,), dtype=torch.float16)
    torch.randperm(3000, dtype=torch.float16)
    torch.poisson(-ones(1))
    ones(2).half().uniform_(0, 1e5)
    ones(2).normal_(0, nan)
    ones(2).log_normal_(0, 0)
    torch.cov(ones(2, 3), fweights=tensor([0, 0, 0]))
    torch.cov(ones(2, 3), fweights=ones(3) / 2)
    torch.linalg.cholesky(tensor([[nan]]))
    torch.addmm(ones(3, 2), ones(2, 2), ones(2, 2))
    ones(()).flipud()
    torch.gather(ones(3).long(), 0, (x := torch.arange(3))[1:], out=x[:1])
    torch.kthvalue(x := ones(1), 1, 0, True, out=(x[:], ones(1).long()))
"""


@pytest.mark.parametrize("expression", [row.strip() for row in ROWS.strip().splitlines()])
def test_it_is_refused(expression, on_reference):
    def snippet(torch):
        names = {"F": torch.nn.functional, "ones": torch.ones, "tensor": torch.tensor}
        return eval(expression, names | {"torch": torch, "nan": math.nan})

    agree(snippet, raises=True)


def test_a_value_is_checked_without_a_flush(device):
    weight = ours.tensor([0.25, 0.75], requires_grad=True)
    before = jt.stats().flushes
    losses = [ours.nn.functional.binary_cross_entropy(weight * n, ours.ones(2)) for n in (1, 2)]
    assert jt.stats().flushes == before
    assert losses[0].item() == pytest.approx(math.log(16 / 3) / 2)
    with pytest.raises(RuntimeError, match="input must be from 0 to 1"):
        losses[1].item()
