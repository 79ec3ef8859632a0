"""`torch.linalg`, `torch.fft`, `torch.special`, and the top level's names for their work."""

import math

import numpy as np
import pytest
from differential import agree, with_gradients

import jitloom.torch as ours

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
*[linalg.matrix_norm(a.detach()[:, :0, :0], order) for order in (1, 2, inf)]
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
*[getattr(special, name)(wide) for name in ("i0", "i0e", "i1", "i1e")], torch.i0(p), p.i0()
special.modified_bessel_i0(wide), special.modified_bessel_i1(wide), special.airy_ai(wide)
special.modified_bessel_k0(wide), special.modified_bessel_k1(wide), special.bessel_j0(wide / 9)
special.scaled_modified_bessel_k0(wide), special.scaled_modified_bessel_k1(wide)
special.spherical_bessel_j0(wide), special.xlog1py(v, p[:3]), special.zeta(p.detach() + 1, p)
special.zeta(torch.arange(5)[:, None], wide.detach()), special.zeta(2, p)
*[getattr(special, f"chebyshev_polynomial_{k}")(v[:, None], wide) for k in "tuvw"]
*[getattr(special, f"shifted_chebyshev_polynomial_{k}")(p, 5) for k in "tuvw"]
special.hermite_polynomial_h(v, 4), special.hermite_polynomial_he(v, torch.arange(3))
special.laguerre_polynomial_l(v, 4), special.legendre_polynomial_p(0.3, wide)
*linalg.lu(a), *linalg.lu(tall), *linalg.lu_factor(tall.T), *linalg.lu(z)
*linalg.lu_factor_ex(torch.arange(2450.0).double().square().sin().view(35, 70))
*linalg.lu_factor_ex(a.detach().tril(-1)), *torch.lu_unpack(*torch.lu(tall))
*[linalg.lu_solve(*linalg.lu_factor(a), a[0], left=n < 2, adjoint=n % 2 > 0) for n in range(4)]
b.lu_solve(*a.lu()), *b.triangular_solve(a, transpose=True)
*linalg.inv_ex(a), *linalg.solve_ex(a, v), linalg.inv_ex(a.tril(-1) * v[0].sign()).info
*linalg.ldl_factor_ex(a.detach().tril(-1)), *linalg.ldl_factor(a.detach())
*linalg.ldl_factor_ex(z.detach().tril(-1)), *linalg.ldl_factor(z.detach(), hermitian=True)
linalg.ldl_solve(*linalg.ldl_factor(z.detach().tril(-1)), z.detach())
linalg.ldl_solve(*linalg.ldl_factor(z.detach(), hermitian=True), z.detach(), hermitian=True)
linalg.ldl_solve(*linalg.ldl_factor(a.detach().tril(-1)), b.detach())
*tall.detach().geqrf(), linalg.householder_product(tall, v[:2]), tall.ormqr(v[:2], tall * 2)
torch.ormqr(tall, v[:2], tall.T, left=False, transpose=True)
linalg.tensorinv(a[0].kron(a[1]).view(3, 3, 9)), linalg.tensorsolve(a[:1], v, dims=(0, 1))
linalg.matrix_rank(a, atol=p.detach()[:2] * 4), linalg.pinv(a.detach(), rtol=p.detach()[:2])
torch.svd_lowrank(b @ tall.T, 2)[1], torch.pca_lowrank(tall)[1], torch.chain_matmul(a[0], b)
*[getattr(torch.signal.windows, name)(6) for name in ("hann", "hamming", "blackman", "nuttall")]
*[getattr(torch.signal.windows, name)(5, sym=False) for name in ("bartlett", "cosine", "kaiser")]
torch.signal.windows.gaussian(4, std=2), torch.signal.windows.exponential(4, center=1, sym=False)
torch.kaiser_window(5, True, 3), torch.bartlett_window(4, False), torch.kaiser_window(1)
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
linalg.lu_factor(a * 0)
linalg.inv_ex(a * 0, check_errors=True)
linalg.lu_solve(a, torch.zeros(2, 3).int(), b)
linalg.tensorinv(tall, 1)
torch.signal.windows.gaussian(3, std=0)
torch.signal.windows.hann(3, dtype=torch.int64)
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
        "special.i1e(wide), special.airy_ai(wide), special.modified_bessel_k1(wide)",
        "torch.gcd(torch.tensor([0, -12, 35]), torch.tensor([4, 18, 0]))",
    ],
)
def test_the_maths_compiles(snippet, device):
    agree(running(snippet))


def test_the_bessel_functions_that_oscillate():
    """PyTorch's have about seven digits, and their Wronskian is known exactly."""
    agree(
        running('*[getattr(special, f"bessel_{k}")(wide) for k in ("j0", "j1", "y0", "y1")]'),
        tolerance=1e-6,
    )
    x = ours.linspace(0.01, 40, 200, dtype=ours.float64)
    j0, j1, y0, y1 = (getattr(ours.special, f"bessel_{k}")(x) for k in ("j0", "j1", "y0", "y1"))
    np.testing.assert_allclose(((j1 * y0 - j0 * y1) * x).numpy(), 2 / math.pi, rtol=1e-9)


def test_zeta_has_a_gradient_for_its_exponent():
    s = ours.tensor([1.5, 4.0], dtype=ours.float64, requires_grad=True)
    assert ours.autograd.gradcheck(lambda s: ours.special.zeta(s, 0.7), [s])


def test_a_second_derivative_through_a_decomposition():
    def curvature(torch):
        x = torch.tensor(ARRAYS["tall"], requires_grad=True)
        (grad,) = torch.autograd.grad(torch.linalg.svdvals(x).prod(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), x)

    agree(curvature)
