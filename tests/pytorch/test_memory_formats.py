# ruff: noqa: E501 - a row is one line
"""Results have PyTorch's order of axes, so `reshape` copies them just where it does there."""

import pytest
from differential import agree

import jitloom.torch as ours

ROWS = """
    F.conv2d(x, w); F.conv2d(plain, w.contiguous(memory_format=last)); F.conv2d(plain, w)
    F.conv2d(plain[:, :1].clone(memory_format=last), w[:, :1])
    F.conv_transpose2d(x, w); F.batch_norm(x, None, None, training=True); F.group_norm(x, 2)
    F.batch_norm(x, w[0, :, 0, 0], w[0, :, 0, 0]); F.instance_norm(x); F.layer_norm(x, [6])
    F.max_pool2d(x, 2, return_indices=True)[1]; F.avg_pool2d(x, 2); F.adaptive_avg_pool2d(x, 2)
    F.avg_pool1d(x[:, :, 0], 2); F.interpolate(x, scale_factor=2); F.pad(x, (1, 1)); F.dropout(x)
    F.pad(x, (1, 1, 1, 1), "reflect"); F.pad(x, (1, 1, 1, 1), "circular"); F.pixel_shuffle(x, 2)
    F.channel_shuffle(x, 2); F.gelu(x); F.glu(x, 1); F.prelu(x, w[0, :, 0, 0]); F.softplus(x)
    torch.cat([x, x], 1); torch.cat([x, plain]); w[0, :, :1, :1] * x; plain + x; x + plain
    x > plain; plain > x; torch.where(plain[0, 0] > 0, x, 0); x.flip(2); x.sort(1).values
    x.masked_fill(x > 0, 0); x[:1].expand(2, 4, 6, 6) + 1; torch.linalg.qr(plain).Q
    torch.linalg.inv(torch.eye(3)); torch.linalg.cholesky(torch.eye(3), upper=True)
    x[:, :, [0, 2]]; x[[0, 1]]; x[:, [0, 1], :, [1, 2]]; x[1, :, [[0, 1], [2, 3]]]; x[x > 0]
    plain[:, w[0, 0].long().t()]; x[:, 1:, torch.arange(6) > 2]; x.mT[..., [1, 2]]; x.nonzero()
    torch.fft.fft(plain, dim=1); torch.fft.fft(x); torch.fft.fftn(x, dim=(3, 0)); torch.fft.ifft2(x)
    torch.fft.fft(x, 8); torch.fft.fft(x, 4, 2); torch.fft.rfftn(x); torch.fft.rfft2(x, (4, 8))
    torch.fft.irfft2(x, dim=(2, 0)); torch.fft.irfft(x, 20); torch.fft.ihfft2(x, dim=(0, 2))
    torch.fft.hfftn(x, (4, 6)); torch.stft(plain.view(2, -1), 8, window=plain.flatten()[:8], return_complex=True)
    torch.einsum("bchw,ocij->bohw", plain, w); torch.einsum("bchw,ocij->obhw", x, w)
    torch.einsum("bchw,bchv->bvcw", plain, x); torch.einsum("bchw,bchw->bwhc", plain, plain)
    torch.einsum("bchw,c", x, w[0, :, 0, 0]); torch.einsum("bchw->wbc", x); torch.einsum("bchw,ocij->o...", x, w)
    torch.einsum("ij,jk->ki", x[0, 0], x[0, 0]); torch.einsum("bchw,ocij,bcxy->hoxb", x, w, plain)
    torch.einsum("...hw,...xw->...xh", x, plain); torch.einsum("bh,ci->icbh", x[:, 0, 0], w[0, 0].t())
    F.mse_loss(x, plain, reduction="none"); F.l1_loss(plain, x, reduction="none")
    F.l1_loss(x, plain, reduction="none"); F.smooth_l1_loss(x, plain, reduction="none")
    F.huber_loss(x, plain, reduction="none"); F.binary_cross_entropy(x, plain, reduction="none")
    F.binary_cross_entropy_with_logits(x, plain, reduction="none"); F.kl_div(x, plain, reduction="none")
    F.binary_cross_entropy_with_logits(plain, x, reduction="none"); F.kl_div(plain, x, reduction="none")
    F.poisson_nll_loss(x, plain, reduction="none"); F.hinge_embedding_loss(x, plain, reduction="none")
    F.soft_margin_loss(x, plain, reduction="none"); F.gaussian_nll_loss(x, plain, plain, reduction="none")
    F.margin_ranking_loss(x, x, plain, reduction="none"); F.poisson_nll_loss(plain, x, reduction="none")
    F.cross_entropy(x, plain[:, 0].long(), reduction="none"); F.cross_entropy(x.mT, x.mT, reduction="none")
    torch.polar(x, x); torch.complex(plain[0, 0, 0], x); torch.view_as_real(torch.fft.fft(plain, dim=1))
    plain[0, 0, 0].ldexp(x); x.ldexp(plain); x[:, :1].ldexp(x[:1]); 2.0**x; x**2.5
    plain[0, 0, 0].double().ldexp(x); plain[0, 0, 0].long().ldexp(x.long()); x[..., :1].ldexp(x)
    plain.view(-1, 3).t().stft(8, center=False, return_complex=True); plain.view(-1, 3).t().stft(8, return_complex=True)
    plain.view(-1, 3).t().stft(8, window=plain.flatten()[:8], center=False, return_complex=False)
    plain.view(3, -1)[:, ::2].stft(8, center=False, return_complex=True)
    x.diff(); x.igamma(plain); x.mvlgamma(1); x.rot90(0); plain.mT.to(memory_format=torch.contiguous_format); torch.kron(x, x); x.quantile(w[0, 0, 0], 1)
    torch.linalg.matrix_power(torch.eye(3), -1); torch.linalg.solve(torch.eye(6), plain[0, 0])
"""


def evaluated(expression, torch):
    plain, last = torch.ones(2, 4, 6, 6), torch.channels_last
    names = {"x": plain.to(memory_format=last), "plain": plain, "w": torch.ones(4, 4, 3, 3)}
    return eval(expression, names | {"torch": torch, "F": torch.nn.functional, "last": last})


@pytest.mark.parametrize(
    "expression", [x.strip() for x in ROWS.strip().replace("\n", ";").split(";")]
)
def test_a_result_has_pytorchs_strides(expression, on_reference):
    agree(lambda torch: evaluated(expression, torch).stride())


@pytest.mark.parametrize("compiled", [False, True])
def test_a_reshape_of_a_layers_result_copies_it_if_its_channels_are_last(compiled, on_reference):
    def snippet(torch):
        def function(x):
            y = torch.nn.functional.max_pool2d(x, 2) * 2
            y.flatten(1).zero_()
            return y

        function = torch.compile(function) if compiled and torch is ours else function
        formats = torch.channels_last, torch.contiguous_format
        inputs = [torch.ones(2, 3, n, n).to(memory_format=f) for n in (4, 6, 8) for f in formats]
        return [*map(function, inputs)]

    agree(snippet)


def test_a_compiled_function_takes_channels_last_at_any_size(on_reference):
    gain, weight = ours.ones(3, 1, 1), ours.ones(3, 3, 1, 1)
    function = ours.compile(lambda x: gain * ours.nn.functional.conv2d(x, weight))
    for side in (4, 6, 8, 10):
        function(ours.ones(2, 3, side, side).to(memory_format=ours.channels_last))
    assert function.trace_count == 2


def test_view_still_takes_a_layers_result_whose_channels_are_last(on_reference):
    assert evaluated("F.conv2d(x, w)", ours).view(2, -1).tolist() == [[36] * 64] * 2
