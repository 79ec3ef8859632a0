"""Complex numbers and Fourier transforms."""

import numpy as np
import pytest
import torch
from array_cases import REFUSED
from complex_table import complex_case
from layer_table import check_sizes_generalise
from op_table import check_case, integers, normal, positive

import jitloom as jt
from jitloom import fft, nn

ALIKE = {
    "arithmetic": lambda z, w, x: (z + w, z - w, z * w, z / w, -z),
    "with a Var": lambda z, w, x: (z + x, z - x, z * x, z / x),
    "with numbers": lambda z, w, x: (2 - z, z * 2j, (1 + 1j) / z, 3 + z, z / 2),
    "products": lambda z, w, x: (z @ w, z.conj().transpose(0, 1) @ z),
    "functions": lambda z, w, x: (z.exp(), abs(z), z.angle(), z.real, z.imag),
    "shapes": lambda z, w, x: (z.reshape(3, 2), z.unsqueeze(1).squeeze(1), z[1], z.sum(0)),
}
CASES = [
    complex_case(name, op, op, [normal(2, 3, 2), normal(3, 2), positive(3)], real_inputs=1)
    for name, op in ALIKE.items()
]
CASES += [
    complex_case("polar", nn.polar, torch.polar, [positive(3), normal(3)], real_inputs=2),
    complex_case(
        "fft2",
        lambda z: (z.fft2(), z.ifft2()),
        lambda z: (torch.fft.fft2(z), torch.fft.ifft2(z)),
        [normal(2, 3, 4, 2)],
    ),
]


def transform(name, *shape, dtype="float32", order=1, **options):
    is_real = name.startswith("rfft")
    return complex_case(
        f"{name} of {shape} {options}",
        lambda x: getattr(fft, name)(x, **options),
        lambda x: getattr(torch.fft, name)(x, **options),
        [normal(*shape, *[2] * (not is_real), dtype=dtype)],
        real_inputs=is_real,
        order=order,
    )


CASES += [
    *(transform("fft", 2, n, dtype="float64") for n in (1, 2, 7, 64, 127, 131, 262, 1155)),
    transform("ifft", 5, 3, n=8, dim=0, norm="ortho", order=2),
    transform("rfft", 9, norm="forward"),
    transform("rfft", 1),
    transform("rfft2", 2, 5, 6, s=(3, 7)),
    transform("irfft", 2, 5),
    transform("irfft", 2, 5, n=9),
    transform("irfft", 2, 5, n=4),
    transform("irfft2", 4, 3, s=(-1, 12)),
    transform("irfftn", 2, 3, 4, dim=(2, 0)),
    transform("fftn", 2, 3, 4, s=(2, 5)),
    transform("ifftn", 2, 3),
    transform("ifft2", 2, 3),
    transform("rfftn", 2, 3, 4),
    complex_case("fft of integers", fft.fft, torch.fft.fft, [integers(0, 9, 6)], real_inputs=1),
]


@pytest.fixture
def uncompiled():
    with jt.flag_scope(device="reference"):
        yield


@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_gradients(case, uncompiled, rng):
    check_case(case, rng)


@pytest.mark.parametrize(
    "case", [transform("rfft", 3, 96), transform("fft", 2, 131, order=0)], ids=str
)
def test_transforms_compile(case, device, rng):
    check_case(case, rng)


@pytest.mark.parametrize("dim", [0, 1])
def test_every_radix_along_rows_and_columns(dim, device, rng):
    pairs = []
    for length in (2, 35, 96, 1280):
        array = rng.standard_normal((length, 19) if dim == 0 else (19, length))
        x, spectrum = jt.array(array, "float64"), np.fft.rfft(array, axis=dim)
        half, full = fft.rfft(x, dim=dim), fft.ifft(x, dim=dim)
        pairs += (half.real, spectrum.real), (half.imag, spectrum.imag)
        pairs.append((full.imag, np.fft.ifft(array, axis=dim).imag))
        pairs.append((fft.irfft(half, length, dim), array))
    jt.sync([got for got, _ in pairs])
    for got, wanted in pairs:
        np.testing.assert_allclose(got.numpy(), wanted, rtol=0, atol=1e-12)


def test_a_long_transform(uncompiled, rng):
    array = rng.standard_normal(9000)
    found = fft.rfft(jt.array(array, "float64")).numpy()
    np.testing.assert_allclose(found, np.fft.rfft(array), rtol=0, atol=1e-11)


def test_a_transform_is_its_roots_and_one_kernel():
    kernels = jt.explain(fft.irfft(jt.rand(40, 513).sync()), device="cpu").kernels
    assert [type(each.library_call).__name__ for each in kernels] == ["NoneType", "Fft"]


def test_any_batch_shares_a_trace(uncompiled, rng):
    check_sizes_generalise(
        lambda x: fft.irfft(fft.rfft(x), 40),
        lambda x: torch.fft.irfft(torch.fft.rfft(x), 40),
        [(3, 48), (5, 48), (7, 48)],
        rng,
    )


def test_numpy_both_ways(uncompiled):
    z = nn.ComplexNumber(np.array([1 + 2j, 3j]))
    assert (z.shape, z.dtype, z.sum().shape) == ([2], "complex64", [1])
    assert (np.array([1, 2j]) * z).numpy().tolist() == [1 + 2j, -6]
    assert nn.ComplexNumber([1, 2]).broadcast([2, 2], [1]).numpy().tolist() == [[1, 1], [2, 2]]
    assert (z @ jt.array([2.0, 1.0])).numpy().tolist() == [2 + 7j]
    assert fft.fft(jt.zeros(0, 4)).shape == [0, 4]
    assert not z.stop_grad().requires_grad
    assert z.detach().requires_grad


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.view_as_complex(jt.ones(3)), "last extent is 2"),
        (lambda: nn.ComplexNumber(jt.ones(3), jt.ones(2)), "equal shapes"),
        (lambda: nn.view_as_real(jt.ones(2)), "takes a ComplexNumber"),
        (lambda: fft.fft(jt.ones(3), 0), "lengths"),
        (lambda: fft.irfft(jt.ones(1)), "lengths"),
        (lambda: fft.fftn(jt.ones(3, 3), (2,), (0, 1)), "lengths"),
        (lambda: fft.fft2(jt.ones(3)), "axis -2"),
        (lambda: fft.fft(jt.ones(3), norm="both"), "norm"),
        (lambda: fft.rfft([1j]), "real signal"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(REFUSED, match=message):
        call()


@pytest.mark.parametrize("given", [[1 + 2j], np.complex64(1 + 2j), 1 + 2j, np.array([1 + 2j])])
def test_any_complex_data_makes_a_complex_number(given):
    with jt.flag_scope(device="reference"):
        assert nn.ComplexNumber(given).numpy().tolist() == [1 + 2j]
