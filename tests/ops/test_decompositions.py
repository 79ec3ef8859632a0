"""Vectors are compared through products that do not depend on their signs or phases."""

import numpy as np
import pytest
import torch
from array_cases import REFUSED
from complex_table import complex_case
from op_table import OpCase, check_case, given, normal

import jitloom as jt
from jitloom import linalg


def double(*shape):
    return normal(*shape, dtype="float64")


def adjoint(x):
    return (x if isinstance(x, jt.Var) else x.conj()).transpose(-2, -1)


def by_each_vector(left, right):
    return left.unsqueeze(-1) * right.unsqueeze(-3)


def svd(module, x):
    u, values, vh = module.svd(x) if module is linalg else module.svd(x, full_matrices=False)
    return getattr(values, "real", values), by_each_vector(u, vh)


def eigh(module, x):
    values, vectors = module.eigh(x + adjoint(x))
    return values, by_each_vector(vectors, adjoint(vectors))


def eig(module, x):
    values, vectors = module.eig(x)
    found = np.array(values.numpy() if module is linalg else values.detach().numpy())
    order = np.argsort(found.real + found.imag * 1e-3).tolist()
    return values[order], by_each_vector(vectors, adjoint(vectors))[:, order]


def cholesky(module, x):
    return module.cholesky(x @ adjoint(x))


def calling(name):
    return lambda module, *args: getattr(module, name)(*args)


def row(name, function, *shapes, is_complex=False, order=2):
    inputs = [double(*shape, *[2] * is_complex) for shape in shapes]
    return complex_case(
        f"{name} of {'complex ' * is_complex}{shapes}",
        lambda *x: function(linalg, *x),
        lambda *x: function(torch.linalg, *x),
        inputs,
        order=order,
        tolerance=1e-8,
        real_inputs=0 if is_complex else len(inputs),
    )


RECTANGULAR = {"qr": calling("qr"), "svd": svd, "pinv": calling("pinv")}
CASES = [
    row(name, function, shape, is_complex=is_complex, order=2 - is_complex)
    for name, function in RECTANGULAR.items()
    for shape in ((2, 4, 2), (2, 3), (3, 3))
    for is_complex in (False, True)
]
CASES += [
    *(
        row(f.__name__, f, (3, 3), is_complex=is_complex, order=2 - is_complex)
        for f in (eigh, eig)
        for is_complex in (False, True)
    ),
    *(row(name, calling(name), (2, 3, 3), is_complex=True) for name in ("inv", "det", "slogdet")),
    row("cholesky", cholesky, (3, 5), is_complex=True, order=1),
    row("solve", calling("solve"), (2, 3, 3), (3,), is_complex=True, order=1),
    row("svd", svd, (0, 2, 3), order=1),
    row("qr", calling("qr"), (1, 1), order=1),
    OpCase(
        "singular values that repeat",
        lambda x: linalg.svd(x)[1].sum(),
        lambda x: torch.linalg.svdvals(x).sum(),
        [given(np.eye(3))],
    ),
    OpCase(
        "pinv of low rank",
        lambda a, b: linalg.pinv(a @ b),
        lambda a, b: torch.linalg.pinv(a @ b),
        [normal(4, 1), normal(1, 3)],
        tolerance=1e-3,
    ),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_gradients(case, rng):
    with jt.flag_scope(device="reference"):
        check_case(case, rng)


@pytest.mark.parametrize(
    "case", [row("svd", svd, (4, 3), order=1), row("qr", calling("qr"), (2, 3), order=1)], ids=str
)
def test_the_gradients_compile(case, device, rng):
    check_case(case, rng)


def test_jittors_names_for_complex_matrices():
    x = np.array([[1, 2j], [0, 3]], np.complex64)
    with jt.flag_scope(device="reference"):
        np.testing.assert_allclose((linalg.complex_inv(x) @ x).numpy(), np.eye(2), 0, 1e-6)
        results = *linalg.complex_svd(x), *linalg.complex_qr(x), *linalg.complex_eig(x)
    assert [each.dtype for each in results] == ["complex64"] * 7


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: linalg.svd([1.0, 2.0]), "svd needs matrices"),
        (lambda: linalg.eigh(np.ones((2, 3))), "square"),
        (lambda: linalg.eig([[np.nan]]), r"eig of shape \[1, 1\] failed"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(REFUSED, match=message):
        call()
