# ruff: noqa: E501 - a row is one line
"""Each row is an expression of the inputs below, whose values and gradients PyTorch decides."""

import re

import numpy as np
import pytest
from differential import agree, with_gradients

import jitloom.torch

_rng = np.random.default_rng(0)
INPUTS = {
    "x": _rng.normal(size=(3, 4)).astype("f4"),
    "y": _rng.normal(size=(3, 4)).astype("f4"),
    "c": _rng.normal(size=(2, 3, 4)).astype("f4"),
    "v": _rng.normal(size=4).astype("f4"),
    "w": _rng.normal(size=(4, 4)).astype("f4"),
    "u": _rng.uniform(0.1, 0.9, size=(3, 4)).astype("f4"),
    "d": _rng.normal(size=(3, 4)),
    "h": _rng.normal(size=(3, 4)).astype("f2"),
    "s": np.array(1.5, "f4"),
    "e": np.zeros((0, 4), "f4"),
    "ties": np.array([[1, 3, 3, 0], [2, 2, -1, -1], [0, 0, 0, 0]], "f4"),
    "odd": np.array([np.nan, np.inf, -np.inf, -0.0, 2.5], "f4"),
    "i": np.array([[0, 2, 1, 2], [1, 1, 0, 2], [2, 0, 0, 1]]),
    "k": np.array([2, 0, 2]),
    "n": np.array([-7, -1, 0, 5], "i4"),
    "b": np.array([3, 200, 0, 9], "u1"),
    "m": _rng.normal(size=(3, 4)) > 0,
    "z": (_rng.normal(size=(3, 4)) + 1j * _rng.normal(size=(3, 4))).astype("c8"),
    "q": (_rng.normal(size=4) + 1j * _rng.normal(size=4)).astype("c8"),
}


def rows(text):
    return [row.strip() for row in re.split(r"[;\n]", text) if row.strip()]


def snippet(expression):
    names = [name for name in INPUTS if re.search(rf"(?<![\w.']){name}\b(?!=[^=])", expression)]
    function = eval(f"lambda torch: lambda {', '.join(names)}: ({expression})", {"np": np})
    return lambda torch: with_gradients(torch, function(torch), *(INPUTS[name] for name in names))


UNARY = rows("""
    abs; neg; sqrt; rsqrt; exp; exp2; expm1; log; log2; log10; log1p; sin; cos; tan; asin; acos
    atan; arccos; arcsin; arctan; sinh; cosh; tanh; asinh; atanh; erf; erfc; erfinv; sigmoid; relu
    logit; floor; ceil; round; trunc; frac; sign; reciprocal; square; sinc; deg2rad; rad2deg
""")
BINARY = rows("""
    add; sub; mul; div; divide; true_divide; atan2; maximum; minimum; fmax; fmin; remainder; fmod
    hypot; logaddexp; copysign; eq; ne; lt; le; gt; ge; logical_and; logical_or; logical_xor
""")
POINTWISE = [
    *(
        f"torch.{name}(u), (u.detach() * 1).{name}_(), (s / 2).{name}(), e.{name}()"
        for name in UNARY
    ),
    *(f"torch.{name}(x, v), x.{name}(s), d.detach().{name}(y)" for name in BINARY),
    *rows("""
    x + 1, 2 - x, 3 * x, 1 / x, -x, +x, abs(x), x % 0.7, u ** x, 2 ** x
    x ** 2, x ** 3, u ** 0.5, u ** -0.5, u ** -1, u ** 1.7, x ** 0, x ** 1, n ** 2, n ** 2.0
    n + 1.5, n / 2, n // 2, n % 3, n + b, n + s, h + s.detach(), h * 2.5, h + x, m + m, m * 2, m + 0.5
    s.double() + x, i + torch.tensor(1.0).double(), b + torch.tensor(1), n.sqrt(), m.sigmoid()
    n & 3, n | 8, n ^ n, ~n, ~m, m & m, n << 2, n >> 1, torch.bitwise_and(i, 1), 1 & n
    x.detach() // 0.3, n.div(2, rounding_mode='trunc'), n.div(-2, rounding_mode='floor'), n.fmod(3)
    x.div(y, rounding_mode='trunc'); x.add(y, alpha=2), torch.sub(x, 2, alpha=3), torch.rsub(x, 2)
    torch.maximum(ties, ties.flip(0)), torch.min(ties, ties.flip(1))
    ties.clamp(0, 2), x.clamp(min=0), x.clip(max=y), x.clamp_min(0.1), n.clamp(0, 2), n.clamp(0.5)
    (x * 1).add_(2, y), torch.addcmul(x, 2, y, u), u.float_power(2).float(), x.ldexp(n.float())
    x.lerp(y, 0.3), torch.lerp(x, y, u), x.addcmul(y, u, value=2), x.addcdiv(y, u)
    odd.isnan(), odd.isinf(), odd.isfinite(), odd.signbit(), odd.nan_to_num(), odd.isposinf()
    torch.where(m, x, y), torch.where(m, x, 0), torch.where(m, 1.0, 2), x.where(m, v)
    torch.where(m); x.round(decimals=1), torch.xlogy(ties, u); torch.pow(2, x), torch.add(1, 2)
    x.softmax(1), torch.softmax(c, dim=0), x.log_softmax(-1), s.softmax(0), n.softmax(0, torch.float)
    torch.allclose(x, x + 1e-9), torch.equal(x, y), torch.isclose(odd, odd), x.equal(x)
    x == None, x != 'text', 2 in n, 5 in n; x + np.float32(2), np.float64(2) * x.detach()
    x.detach() + np.ones(4); torch.add(x.detach(), 1, out=torch.empty(0))
    [torch.tensor([10.0**j for j in range(-9, 22)], dtype=t).log10().floor() for t in (torch.float, torch.double)], d.abs().log10()
    torch.tensor([1250.0, 1350, 77777777, 3e38]).round(decimals=-2).tolist() == torch.tensor([1200.0, 1400, 77777800, 3e38]).tolist()
    d.detach().ldexp(torch.tensor([200])), h.detach().ldexp(n), torch.float_power(2, d), (i + 2**40).isclose(i + 2**40 + 1, 0, 0)
    torch.result_type(n, 1.0), torch.result_type(h, s), torch.promote_types(torch.uint8, torch.int8)
    """),
]
REDUCTIONS = rows("""
    x.sum(), c.sum(1), c.sum((0, -1), keepdim=True), x.sum(axis=0, keepdims=True), s.sum(0), e.sum(0)
    n.sum(), m.sum(0), b.sum(), x.sum(dtype=torch.double), h.sum(), ties.prod(1), n.prod(), x.sum([])
    x.mean(), c.mean((1, 2)), n.mean(dtype=torch.float), e.mean(), odd[3:].nansum(), odd[::4].nanmean()
    ties.max(), ties.min(), ties.amax(1), ties.amin((0, 1), keepdim=True), n.max(), s.max(0)
    ties.max(1), ties.min(0, keepdim=True), x.max(dim=1).values, x.max(1).indices, x.max(y)
    ties.argmax(), ties.argmin(1), x.argmax(0, keepdim=True), m.long().argmax(1), odd.detach().max()
    m.all(), m.any(1), x.all(0, keepdim=True), b.any(), e.all(), ties.count_nonzero(1)
    x.var(), x.std(1), x.var(0, False), x.std(1, unbiased=False, keepdim=True), x.var(False)
    c.var((0, 1), correction=2), torch.var_mean(x, 1), torch.std_mean(x), x.detach().aminmax(dim=0)
    x.norm(), x.norm(1, 1), x.norm(3, dim=0, keepdim=True), ties.norm(np.inf), ties.norm(dim=1)
    [torch.nn.functional.normalize(ties[:2], p) for p in (1, 2, 3, np.inf)], torch.nn.functional.normalize(x, eps=1.8)
    torch.view_as_real(torch.nn.functional.normalize(torch.complex(x, y), dim=0)), torch.nn.functional.normalize(s, dim=0)
    (x * 90).logcumsumexp(1), c.logcumsumexp(1), (x * 3).erfc().log(), odd.detach().erfc()
    x.logsumexp(1), torch.dist(x, y), x.renorm(2, 0, 1.0), torch.cdist(x, y)
    x.cumsum(1), ties.cumprod(1), n.cumsum(0), m.cumsum(0), s.cumsum(0), ties.cummax(1), x.cummin(0)
    z.cov(), m.sum_to_size(1, 4), m.sign()
    x.cov(), v.cov(), x.corrcoef(), torch.trapezoid(x, v), torch.trapz(x, dx=2, dim=0), c.sum_to_size(3, 1)
    x.diff(), x.diff(2, 1), torch.diff(n, prepend=n[:1]), m.diff(dim=0), x.diff(0, append=y), s.mode(), s.quantile(0.5, 0)
    x.sort(), ties.sort(dim=1, descending=True, stable=True), x.argsort(0), s.sort(), x.msort()
    x.topk(2), x.topk(1, 0, largest=False), x.kthvalue(2), x.median(), x.median(1), i.mode(1).values
    x.quantile(0.3), x.quantile(torch.tensor([0.1, 0.5]), 1, True), x.quantile(0.4, interpolation='lower')
    x.quantile(u[0], keepdim=True), [x.quantile(0.5, 0, interpolation=how) for how in ('nearest', 'midpoint', 'higher')]
    odd.detach().quantile(0.5), x.masked_fill(m, np.nan).nanquantile(0.3, 1), x.masked_fill(x > -9, np.nan).detach().nanquantile(0.3)
    ties.median(), ties.nanmedian(), e.median(), odd.median(0), odd.nanmedian(0), c.median(1, True), s.median(0), i.mode(0, True).values
    x.cov(fweights=i[0] + 1), x.cov(aweights=u[0].detach(), fweights=i[1], correction=0), i.cov(), v.corrcoef(), z.corrcoef()
    torch.trapezoid(c, x, dim=-2), torch.trapezoid(i), torch.trapezoid(x, v[:3], dim=0), x.renorm(1, 1, 0.5), z.diff()
    m.any(dim=()), m.all(dim=[]), x.detach().sum(dtype=torch.cfloat), z.detach().sum(dtype=torch.float)
    torch.searchsorted(torch.arange(3).double() / 10, 0.1), torch.bucketize(0.5, n), torch.isin(d.detach() * 0 + 0.1, 0.1)
    i.unique_consecutive(True, True, 1), i[:0].unique_consecutive(True, True), k[0].unique_consecutive()
    m.nonzero(), ties.nonzero(as_tuple=True), s.nonzero(), i.unique(), k.bincount(minlength=5)
    i.unique(return_inverse=True, return_counts=True), i.unique(dim=1)
    i.unique_consecutive(return_inverse=True, return_counts=True)
    torch.searchsorted(n, i), torch.bucketize(x, n.float(), right=True), torch.isin(i, k)
""")
SHAPES = rows("""
    c.view(6, 4), c.view(-1), c.reshape((4, -1)), c.transpose(0, 2).reshape(-1), s.view(1, 1), e.view(4, 0)
    c.flatten(), c.flatten(1), s.flatten(), c.unflatten(2, (2, -1)), x.view_as(y), x.T.ravel()
    x.unsqueeze(1), x.unsqueeze(-1), x[None, :, None].squeeze(), x[None].squeeze(0), x.squeeze(1)
    c.permute(2, 0, 1), c.transpose(-1, 0), x.t(), x.T, c.mT, c.movedim(0, -1), torch.swapaxes(c, 0, 1)
    v.expand(3, 4), x[:, :1].expand(2, -1, 5), v.expand_as(c), torch.broadcast_tensors(v, c)
    c.select(1, -1), c.narrow(2, 1, 2), c.unbind(1), list(x), reversed(v), len(c)
    c.split(3, 2), x.split([1, 3], 1), torch.split(x, 2), c.chunk(3, -1), e.chunk(2)
    c.tensor_split(3, 2), torch.tensor_split(x, [1, 3], dim=1)
    x.hsplit(2), c.vsplit([1]), c.dsplit(2), torch.combinations(v), torch.unravel_index(k, (2, 2))
    n.clone().resize_(2, 2), n.clone().resize_(3), n.clone().resize_(2, 3).shape
    x.diagonal(), c.diagonal(1, 1, 2), x.unfold(1, 2, 1), x.as_strided((2, 2), (1, 3), 1)
    torch.cat([x, y]), torch.cat((x, d), dim=-1), torch.cat([e, x]), torch.cat([e[:, 0], x])
    torch.stack([x, y], 1), torch.hstack([v, v]), torch.vstack([v, x]), torch.dstack([x, y])
    torch.column_stack([v, w]), torch.block_diag(x, v), torch.atleast_2d(v), torch.atleast_3d(v, s)
    torch.meshgrid(v, u[:, 0], indexing='ij'), torch.meshgrid([n, n[:2]], indexing='xy')
    x.repeat(2, 1, 2), x.tile((2,)), x.repeat_interleave(2), x.repeat_interleave(k, dim=0)
    x.flip(0, 1), torch.flip(x, dims=[1]), x.roll(1), x.roll((1, -1), (0, 1)), x.rot90(), x.rot90(3)
    x.tril(), c.triu(1), torch.diag(v), x.diag(1), x.diag_embed(), w.trace(), torch.cartesian_prod(k, k)
    c.stride(), c.mT.stride(), c[:, 1].stride(), c[1, 1:].storage_offset(), v.expand(2, 4).stride()
    c.mT.is_contiguous(), c[1].is_contiguous(), (c.mT * 2).stride(), c.mT.clone().stride()
    c[None].contiguous(memory_format=torch.channels_last).is_contiguous(memory_format=torch.channels_last)
    c.shape, c.shape[1:], c.size(-1), c.shape.numel(), c.dim(), c.numel(), s.shape, c.nbytes, c.device
    (x * 1).unsqueeze_(0), (x * 1).t_(), (x[None] * 1).squeeze_(0).add_(1)
""")
INDEXING = rows("""
    c[1], c[-1, 1:], c[..., ::2], c[:, None, 1], c[0, 1, 2], s[None], s[...], x[5:], x[np.int64(1)]
    x[k], x[:, k], x[k, k], c[:, k, k], c[[0, 1], :, [1, 3]], x[i], x[[]], x[k[0]], x[k[1] : k[0]]
    x[m], c[:, m], x[m[:, 0]], x[True], x[np.array([0, 2])], x[[True, False, True]], c[0, :, k]
    x.index_select(1, k), x.gather(0, i), x.take(i), x.take_along_dim(i, 1), x.masked_select(m)
    x.masked_fill(m, -1), x.masked_fill(m[0], s), n.masked_fill(n > 0, 2), x.masked_scatter(m, y)
    x.scatter(1, x.argsort(1), y), x.scatter(0, i, 2.0), x.scatter_add(0, i, y)
    (x * 1).scatter_(1, k[:, None], value=1), x.detach().scatter(0, i, 2.0, reduce='multiply')
    [x.scatter_reduce(0, i, y, r) for r in ('sum', 'prod', 'mean', 'amax', 'amin')]
    [x.scatter_reduce(0, i, y, r, include_self=False) for r in ('sum', 'prod', 'mean', 'amax')]
    ties.scatter_reduce(0, i, ties, 'amax')
    x.index_add(0, k, y, alpha=2), x.index_copy(0, k[:2], y[:2]), x.index_fill(1, k[:2], 3)
    torch.tensor(3)[None], torch.tensor(3)[...], n[None], n[1][None, None], n[1:][::2], n[2] * n[3] - 1
    x.index_fill(0, k, s), s.index_add(0, k[1:2], s), s.scatter_add(0, k[1], s), v.masked_scatter(m, y)
    x.select_scatter(v, 0, 1), x.slice_scatter(y[:, :2], 1, step=2), w.diagonal_scatter(v)
    n.apply_(abs), np.exp(x.detach()), x.is_same_size(y)
    x.index_put((k, k), v[:3], accumulate=True), (w * 1).fill_diagonal_(2)
    (x * 1).copy_(v), (x * 1).zero_(), (x * 1).fill_(s), torch.empty(3, 4).copy_(d)
""")
PRODUCTS = rows("""
    x @ w, c @ w, x @ v, v @ v, x.mm(w), c.bmm(c.mT), x.mv(v), v.dot(v), torch.outer(v, v), i @ i.T
    torch.addmm(v, x, w, beta=2, alpha=3), torch.baddbmm(c, c, w.expand(2, 4, 4)), torch.inner(x, c)
    torch.addmm(odd[:4], x, w, beta=0), torch.addr(w, v, v, beta=0, alpha=2)
    torch.einsum('bij,jk->bik', c, w), torch.einsum('ii', [w]), torch.cross(x, y, dim=0)
""")
CREATION = rows("""
    torch.tensor(1), torch.tensor([1, 2.5]), torch.tensor([True]), torch.tensor([]), torch.tensor(1j)
    torch.tensor([[1, 2]], dtype=torch.half), torch.tensor(np.ones(2)), torch.tensor([np.float64(1)])
    torch.tensor([s, s]), torch.tensor(x), torch.tensor(range(3)), torch.as_tensor(np.arange(3))
    torch.zeros(2, 3), torch.ones((2,), dtype=torch.int8), torch.zeros(()), torch.zeros(size=[0, 2])
    torch.full((2,), 3), torch.full([2], 0.5), torch.full((1,), True), torch.scalar_tensor(2)
    torch.zeros_like(n), torch.ones_like(x, dtype=torch.bool), torch.full_like(n, 2.7)
    x.new_zeros(2), n.new_ones((1, 2)), d.new_full((2,), 3), n.new_tensor([1]), x.new([1, 2])
    torch.arange(4), torch.arange(1, 2, 0.3), torch.arange(5, 0, -2), torch.arange(3, dtype=float)
    torch.linspace(0, 1, 5), torch.linspace(2, 3, 1), torch.logspace(0, 2, 3), torch.eye(2, 3)
    torch.hann_window(5), torch.hamming_window(4, False), torch.triu_indices(3, 3, 1)
    torch.hamming_window(5, True, 0.6, 0.4), torch.blackman_window(5, False), torch.hann_window(1), torch.hann_window(0)
    torch.zeros_like(torch.empty(2, device='meta')).device, torch.empty(2, device='meta').new_ones(1).device, torch.empty(2).random_(**{'from': 2, 'to': 3})
    torch.Tensor([1, 2]), torch.LongTensor([[1]]), torch.BoolTensor([0, 1]), torch.Tensor(2, 3).shape
    torch.Tensor(), torch.FloatTensor(torch.Size([2])).shape, torch.HalfTensor(np.ones(2))
    x.type(), n.type(torch.DoubleTensor), x.type('torch.IntTensor'), isinstance(x, torch.FloatTensor)
    x.double(), x.half(), x.bfloat16(), x.long(), x.bool(), u.byte(), x.to(d), x.type_as(n)
    x.to('cpu', torch.double), x.to(torch.float) is x, x.to(x, copy=True) is x, x.cpu() is x
    s.item(), n[0].item(), m[0, 0].item(), float(s), int(s), bool(s), n.tolist(), range(5)[n[1]]
    x.detach().numpy(), np.asarray(n), x.detach().view(torch.int32), n.view(torch.uint8)
    torch.finfo(torch.half).eps, torch.finfo().min, torch.iinfo(torch.int8).max, torch.long
    torch.device('cuda', 1), torch.device('cpu') == x.device, str(torch.device('cuda:0'))
""")
COMPLEX = rows("""
    z + q, z - 1, 2j - z, z * q, z * x, z * (1 + 2j), z / q, x / z, -z, x + 1j, z.add(q, alpha=2)
    z.real, z.imag, z.conj(), z.abs(), z.angle(), x.angle(), x.real, z.sgn(), z.norm(), (z * 0).abs()
    z.exp(), z.log(), z.sqrt(), z.sin(), z.cos(), z ** 2, z ** 0.5, z.reciprocal(), z.square()
    torch.tensor([1e-10j]).sin() * 1e10, z ** -2, z ** q, 2 ** z, z.mul(other=q), z.norm(2, dtype=torch.cdouble).float()
    [torch.tensor([0j]) ** power for power in (1.5, 0j)], (torch.tensor([0j]) ** -1).isinf(), (z.detach() / 0).real
    z.tan(), z.sinh(), z.cosh(), z.tanh(), z.asin(), z.acos(), z.atan(), z.asinh(), z.acosh(), z.atanh()
    z.exp2(), z.expm1(), z.log2(), z.log10(), z.log1p(), z.rsqrt(), z.sigmoid(), z.sinc(), z.logaddexp(q * 4)
    (z * 1e-9).expm1() * 1e9, (z * 1e-9).log1p() * 1e9, (z * 1e-9).atanh() * 1e9, (z * 1e-9).asin() * 1e9
    (z + 200).tanh(), (z - 60).sigmoid(), (z.detach() * 1e25).asinh(), torch.tensor([200 + 0j]).exp().imag
    torch.autograd.grad((z.asin() * z.tanh() + z.atanh() * z.log1p()).abs().sum(), z, create_graph=True)
    z.prod(), (z * m).prod(0, True), z[:0].prod(0), x.detach().prod(1, dtype=torch.cfloat), (z * m).cumprod(1), q[0].cumprod(0)
    z.logsumexp(1), (z + 200).logsumexp((0, 1), True), (z + 3j * x).flatten().logcumsumexp(0)
    z.var(), z.std(1, correction=0), *torch.var_mean(z, 0), *torch.std_mean(z), z.renorm(2, 0, 2.5), z.sum_to_size(4)
    z.addcmul(z, q, value=2j), z.addcdiv(x, q), z.lerp(z * 1j, 0.7), z.lerp(q, z), torch.rsub(z, 1j, alpha=2)
    z.addcmul(h.detach(), x.detach(), value=3.14), torch.tensor([1j]).isclose(torch.tensor([np.inf + 0j]))
    z.T.tanh().stride(), (z.T * 2j).T.view(-1), torch.cat(tensors=[z, z]), torch.nn.functional.embedding(k, z.detach())
    z.kron(q), torch.tensordot(z, b=z, dims=([1], [1])), z.cross(z * z, 0), torch.trapezoid(z, q), torch.einsum(z, [0, 1], q, [1])
    z.index_add(0, k, z.detach(), alpha=1j), z.index_copy(1, k[:2], z[:, 2:]), z.index_fill(0, k, 2j), z.index_put([k], q, True)
    z.scatter_add(0, i, z), z.scatter(0, i, 1j), z.put(k, q[:3], True), z.masked_scatter(m, z), z.take_along_dim(i, 0)
    z.fliplr(), z.rot90(), torch.hstack([z, x]), torch.block_diag(z, x), q.diagflat(), torch.cartesian_prod(q, q)
    (z * m).logical_not(), (z * m).logical_xor(x), (z * m).all(1), (z * m).any(), (z * m).nonzero(), z.detach().nan_to_num()
    torch.conv1d(z, z.view(2, 3, 2), q[:2], padding=1), torch.conv_transpose1d(z, z.view(3, 2, 2), stride=2)
    torch.nn.functional.silu(z.detach()), torch.nn.functional.l1_loss(z, x), torch.rms_norm(z, [4], q), torch.nn.functional.unfold(z[None], 2)
    z.sum(), z.mean(0), z.cumsum(1), z @ q, z.mH, torch.vdot(q, q), torch.einsum('ij,j->i', z, q)
    z[1], z[:, None, 1:], z[k], z[m], z.T.reshape(-1), z.flip(0), q.repeat(2), q.expand(2, 4)
    torch.cat([z, x]), torch.stack([q, q], 1), torch.where(m, z, 1), z.masked_fill(m, 1j)
    torch.polar(u, x), torch.complex(x, v), torch.view_as_real(z), torch.view_as_complex(x.view(3, 2, 2))
    torch.view_as_real(torch.view_as_complex(x.view(3, 2, 2)) * q[:2]).flatten(1)
    z.to(torch.complex128), x.to(torch.cfloat), z.detach().clone().mul_(2j), (z * 1).zero_(), z.bool()
    z == z, z != 1, torch.allclose(z, z + 1e-9), z.isfinite(), q[0].item(), z.detach().numpy(), z.dtype
    torch.zeros(2, dtype=torch.cfloat), torch.full((1,), 1j), torch.ones_like(z), torch.eye(2, dtype=torch.cdouble)
""")
PRINTING = rows("""
    repr(x.detach()), repr(c.detach()), repr(v), repr(s.detach()), repr(n), repr(m), repr(b), repr(odd.detach())
    repr(d.detach()), repr(h.detach()), repr(e.detach()), repr(n[:0]), repr(ties.detach()), repr(z.detach())
    repr(x.detach() * 1e-5), repr(ties.detach() * 1e9), repr(torch.tensor([0.5, 1e4])), repr(torch.zeros(2))
    repr(torch.arange(2000)), repr(torch.arange(40.0)), repr(torch.arange(3000.0).view(10, 10, 30) / 7 + 1)
    repr(torch.ones(18, dtype=torch.double, requires_grad=True)), repr(x * 2), repr(x.detach().max(0))
    repr(torch.finfo(torch.float)), repr(torch.iinfo(torch.int8)), repr(torch.zeros(2, device='meta'))
    f'{s:.3f}', f'{s}', f'{n}', repr(x.shape), repr(x.device), repr(x.layout)
""")
ERRORS = rows("""
    x + c[0].T; x.view(5); x.T.view(-1); x.view(-1, -1); x.sum(2); x.permute(0, 0); x.transpose(0, 2)
    x.expand(2, 4); x.unsqueeze(3); x.narrow(0, 2, 2); x.select(0, 3); x.split([1, 1]); c.t()
    x[3]; x[0, 0, 0]; x[::-1]; x[v]; x[m.T]; x[k + 1]; s[0]; len(s); list(s); x[[5]]
    x @ x; x @ d.T; c.mm(w); x.dot(x); torch.cat([x, v]); torch.stack([x, w]); torch.cat([])
    torch.cat(x); x + 'text'; x + [1]; torch.exp(1.0); m - m; -m; n.mean(); n.std(); n.softmax(0)
    x & x; n // 0; n ** -1; n.add(1, alpha=0.5); x.div(2, rounding_mode='up'); x.clamp()
    n.add_(0.5); n.div_(2); (v * 1).add_(x); x.add_(1); x[0].zero_(); v.detach().expand(2, 4).add_(1)
    x.item(); bool(x); x.numpy(); range(3)[s]; e.max(); e.max(0); x.topk(5); x.repeat(2)
    x.masked_fill(x, 0); torch.where(x, x, y); x.scatter(0, i, d); x.index_select(0, i)
    torch.tensor([[1], [1, 2]]); torch.tensor('text'); torch.tensor(None); torch.tensor(300, dtype=torch.int8)
    torch.zeros(-1); torch.zeros(2.0); torch.zeros(2, dtype='float32'); torch.zeros(2, colour=1)
    torch.arange(0, 1, 0); torch.arange(3, 1); torch.randint(3, 3, (1,)); torch.rand(2, dtype=torch.long)
    torch.tensor([1], requires_grad=True); torch.device('gpu'); torch.from_numpy([1]); x.frobnicate
    torch.from_numpy(np.arange(3)[::-1]); torch.multinomial(-u, 1); torch.add(x, 1, out=y)
    torch.no_such_thing; torch.set_default_dtype(torch.long); n.fill_(1e20); z.max(); x.masked_fill(m, 1j); torch.polar(x, 1)
    x.quantile(1.5); e.quantile(0.5); n.quantile(0.5); x.cov(aweights=-u[0]); x.cov(fweights=k); x.renorm(2, 0, -1)
    torch.trapezoid(x, v, dx=2); torch.trapezoid(x, v[:2]); x.index_add(0, m[:, 0], y); x.scatter(0, i, y, value=2)
    x.detach().random_(0); x.detach().exponential_(-1); x.detach().cauchy_(0, 0); n.exponential_(); torch.addmm(c, x, w, beta=0)
    torch.combinations(x); torch.cartesian_prod(x); torch.hann_window(4, dtype=torch.long); torch.repeat_interleave(i)
    x.isclose(y, -1); x.rot90(1, (1, 1)); z < z; x.index_add(0, k, z); z.index_copy(0, k, x); torch.conv1d(z, c); x.imag; z.sum().backward()
""")


@pytest.mark.usefixtures("on_reference")
@pytest.mark.parametrize(
    "row", [*POINTWISE, *REDUCTIONS, *SHAPES, *INDEXING, *PRODUCTS, *CREATION, *COMPLEX, *PRINTING]
)
def test_result_and_gradients(row):
    agree(snippet(row))


@pytest.mark.parametrize(
    "row",
    rows("""
    torch.stack([u.log10(), u.exp2(), u.erfc(), u.sinc(), u.logit(), x.frac(), x.sign(), x.round(decimals=1)])
    torch.stack([x.logaddexp(y), ties.xlogy(u), x.copysign(y), x.fmod(u), x.fmax(y), x.lerp(y, u), ties.maximum(-ties)])
    torch.cat([ties.amax(1), ties.cummax(1).values.flatten(), x.unfold(1, 2, 1).flatten()])
    torch.stack([ties.scatter_reduce(0, i, ties, 'amax'), x.scatter_reduce(0, i, y, 'mean', include_self=False)])
    torch.cat([x.quantile(0.3, 1), x.median(1).values, x.cov().flatten(), torch.trapezoid(x, v), x.renorm(2, 0, 1)[0]])
    (z * q / z.exp()).sqrt().log()
    z.asin() + z.tanh().cumprod(0)
    """),
)
def test_compiled(row, device):
    agree(snippet(row))


@pytest.mark.usefixtures("on_reference")
@pytest.mark.parametrize("row", ERRORS)
def test_type_of_error(row):
    agree(snippet(row), raises=True)


@pytest.mark.parametrize(
    "name", ["sqrt", "log1p", "asin", "acos", "atan", "asinh", "acosh", "atanh"]
)
def test_complex_functions_on_their_branch_cuts_and_at_infinity(name, on_reference):
    points = [complex(a, zero) for a in (-3, -0.5, 0.5, 3) for zero in (0.0, -0.0)]
    points += [complex(a, b) for a in (np.inf, -np.inf) for b in (-2, 0, np.inf)]
    points += [complex(each.imag, each.real) for each in points]
    agree(lambda torch: torch.view_as_real(getattr(torch, name)(torch.tensor(points))))


def test_autocast_leaves_complex_products_alone(on_reference):
    def products(torch):
        z = torch.tensor(INPUTS["z"])
        with torch.autocast("cpu"):
            return torch.einsum("ij,kj", z, z), torch.tensordot(z, z.T, 1), torch.conv1d(z, z[None])

    agree(products)


def test_a_missing_name_says_that_it_is_missing():
    with pytest.raises(AttributeError, match=r"jitloom does not have torch\.sparse_bsr_tensor yet"):
        _ = jitloom.torch.sparse_bsr_tensor
    with pytest.raises(AttributeError, match=r"jitloom does not have Tensor\.chalf yet"):
        _ = jitloom.torch.ones(1).chalf
