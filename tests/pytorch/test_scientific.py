"""`torch.linalg`, `torch.fft`, `torch.special`, and the top level's names for their work."""

import math

import numpy as np
import pytest
from differential import agree, with_gradients

pytestmark = pytest.mark.usefixtures("on_reference")

_rng = np.random.default_rng(0)
ARRAYS = {
    "a": _rng.standard_normal((2, 3, 3)) + 2 * np.eye(3),
    "tall": _rng.standard_normal((4, 2)),
    "b": _rng.standard_normal((3, 2)),
    "v": _rng.standard_normal(3),
    "z": _rng.standard_normal((3, 3)) + 1j * _rng.standard_normal((3, 3)),
    "f": _rng.standard_normal((2, 21)).astype(np.float32),
    "p": _rng.uniform(0.05, 0.95, 4),
    "wide": np.array([-30, -6, -3.4, -1, 0, 0.3, 2.4, 2.6, 9, 25]),
}

SNIPPETS = """
linalg.inv(a), linalg.det(a), linalg.det(a[0]), linalg.slogdet(a).logabsdet
linalg.inv(z), linalg.det(z), *linalg.slogdet(z)
linalg.solve(a, b), linalg.solve(a, v), linalg.solve(a[0], b.T, left=False)
linalg.solve_triangular(a, b, upper=True)
linalg.solve_triangular(a, b.T, upper=False, left=False, unitriangular=True)
linalg.cholesky(a @ a.mT), linalg.cholesky(z @ z.mH, upper=True)
*linalg.qr(tall), *linalg.qr(tall.T, "complete"), *linalg.qr(tall.detach(), "r")
linalg.qr(tall.detach(), "complete")
linalg.svd(tall).S, linalg.svd(tall).U[:, :2].square(), linalg.svd(tall).U.shape
linalg.svdvals(z), linalg.svdvals(a), linalg.svd(z).Vh.abs()
linalg.eigh(a + a.mT).eigenvectors.square(), linalg.eigvalsh(z + z.mH, "U")
linalg.eigvalsh(a.detach(), "U"), linalg.eigvals(a).sum(-1), linalg.eig(z)[0].abs().sort()[0]
linalg.pinv(tall), linalg.pinv(a.detach(), rtol=0.5), linalg.pinv(a.detach(), hermitian=True)
linalg.matrix_rank(b @ b.T), linalg.matrix_rank(a, atol=2.0)
linalg.lstsq(b, v).solution, linalg.lstsq(b.T, b[:2]).solution
linalg.lstsq(b.detach(), a[0].detach(), driver="gelsd")
linalg.cond(a), linalg.cond(a, -2), linalg.cond(a.detach(), 1)
*[linalg.matrix_power(a, n) for n in (-2, 1, 5)], linalg.matrix_power(a.detach(), 0)
linalg.matrix_exp(a), linalg.matrix_exp(z.detach())
linalg.matrix_exp(z * 3), linalg.matrix_exp(torch.stack([a[0] / 9, torch.eye(3) * -1e12])).detach()
linalg.matrix_power(z, -3), linalg.matrix_rank(a, 2.0), linalg.cond(a.detach().triu(1), 1)
linalg.multi_dot([v, b, tall.T, tall]), linalg.multi_dot([v, a[0], v])
linalg.vecdot(z, z * 2), linalg.cross(a, a.mT), linalg.diagonal(a), linalg.matmul(a, b)
*[linalg.vector_norm(a, order, (0, 2), True) for order in (1, 2, 3, -inf)]
*[linalg.matrix_norm(a, order, (2, 0), True) for order in ("fro", "nuc", 1, -1, 2, -2, inf)]
linalg.norm(a), linalg.norm(b, 1), linalg.norm(v, 1), linalg.norm(a, dim=1), linalg.norm(z, 2)
a.inverse(), a.det(), torch.logdet(a @ a.mT), torch.logdet(-a.detach()), tall.pinverse()
torch.svd(tall).V.square(), torch.svd(tall.detach(), compute_uv=False)
torch.cholesky_solve(b, linalg.cholesky(a @ a.mT))
torch.kron(b, tall), torch.tensordot(a, b, 1), torch.tensordot(a, b, ([0], [1]))
torch.histc(f.detach(), 4), f.detach().histc(3, -1, 1)
fft.fft(f), fft.ifft(z, 5, 0, "ortho"), fft.fftn(a), fft.ifft2(z), fft.fft(torch.arange(4))
fft.rfft(f), fft.irfft(z), fft.rfft2(a, norm="forward"), fft.irfftn(z, (4, 5))
fft.hfft(z), fft.ihfft(f), fft.hfft2(z), fft.ihfftn(a)
fft.fftshift(f), fft.ifftshift(z, 0), fft.fftfreq(5, 0.5), fft.rfftfreq(6, dtype=torch.float64)
torch.stft(f, 8, window=torch.hann_window(8), return_complex=True)
f[0].stft(8, 3, 5, center=False, normalized=True, onesided=False, return_complex=False)
torch.stft(z, 2, 1, pad_mode="constant")
torch.istft(f.stft(8, 2, return_complex=True), 8, 2, 6, torch.hamming_window(6), length=21)
torch.istft(z, 3, 2, center=False, return_complex=True), torch.istft(z, 4, normalized=True)
special.gammaln(p), special.psi(p), special.polygamma(2, p), special.multigammaln(p + 2, 3)
p.lgamma(), torch.digamma(torch.arange(1, 4))
special.gammainc(p.detach(), p * 2), special.gammaincc(p.detach(), p * 9)
special.erfcx(wide[1:]), special.log_ndtr(wide), special.ndtr(wide), special.ndtri(p)
special.ndtri(torch.tensor([0, 1e-300, 1e-9, 0.5, 1, 2], dtype=torch.float64))
special.entr(wide.detach()), special.expit(p), special.logit(p), special.softmax(p, 0)
""".strip().splitlines()

REFUSALS = """
linalg.inv(tall)
linalg.inv(a * 0)
linalg.det(a.long())
linalg.cholesky(-a @ a.mT)
linalg.solve(a, tall)
linalg.solve(a, b.float())
linalg.matrix_norm(v)
linalg.norm(v, "fro")
linalg.matrix_power(tall, 2)
linalg.multi_dot([b, a, b])
linalg.qr(tall, "complete").Q.sum().backward()
fft.rfft(z)
fft.fft(v, 0)
fft.fft(v, norm="none")
torch.stft(f, 8)
torch.stft(f, 64, center=False, return_complex=True)
torch.istft(z, 8)
torch.istft(z, 4, 4, window=torch.hann_window(4, dtype=torch.float64))
torch.histc(f, 2, 1, 0)
""".strip().splitlines()


def running(snippet):
    def run(torch):
        modules = {name: getattr(torch, name) for name in ("linalg", "fft", "special")}

        def function(*tensors):
            arrays = dict(zip(ARRAYS, tensors, strict=True))
            return eval(f"({snippet},)", {"torch": torch, "inf": math.inf, **modules, **arrays})

        return with_gradients(torch, function, *ARRAYS.values())

    return run


@pytest.mark.parametrize("snippet", SNIPPETS)
def test_values_and_gradients(snippet):
    agree(running(snippet))


@pytest.mark.parametrize("snippet", REFUSALS)
def test_refusals(snippet):
    agree(running(snippet), raises=True)


@pytest.mark.parametrize(
    "snippet",
    [
        "special.log_ndtr(wide), special.ndtri(p)",
        "torch.istft(f.stft(4, 2, return_complex=True), 4, 2)",
        "linalg.matrix_exp(a.detach() / 4)",
    ],
)
def test_the_maths_compiles(snippet, device):
    agree(running(snippet))


def test_a_second_derivative_through_a_decomposition():
    def curvature(torch):
        x = torch.tensor(ARRAYS["tall"], requires_grad=True)
        (grad,) = torch.autograd.grad(torch.linalg.svdvals(x).prod(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), x)

    agree(curvature)
