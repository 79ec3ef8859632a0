import gc
import weakref

import numpy as np
import pytest
import torch
from array_cases import REFUSED
from op_table import OpCase, check_case, given, normal

import jitloom as jt
import jitloom.torch


def invertible(*shape, dtype="float32"):
    return lambda rng: (rng.standard_normal(shape) / 2 - 2 * np.eye(shape[-1]), dtype)


def row(name, routine, inputs, **options):
    return OpCase(
        name, getattr(jt.linalg, routine), getattr(torch.linalg, routine), inputs, **options
    )


def by_hand(x):
    return (x[..., 0, :] * torch.linalg.cross(x[..., 1, :], x[..., 2, :])).sum(-1)


RANKS_2_1_3 = [[[1, 2, 3], [2, 4, 6], [1, 0, 1]], np.ones((3, 3)), np.diag([1, 2, 3])]
CASES = [
    row("inv", "inv", [invertible(2, 4, 4)], order=2),
    row("inv of one element", "inv", [invertible(1, 1, dtype="float64")], dtype="float64"),
    row("inv of no matrix", "inv", [invertible(0, 2, 2)]),
    row("det", "det", [invertible(2, 1, 3, 3)], order=2),
    row("det of one matrix", "det", [invertible(3, 3, dtype="float16")], dtype="float16"),
    OpCase("det when singular", jt.linalg.det, by_hand, [given(RANKS_2_1_3)]),
    OpCase(
        "det of integers",
        jt.linalg.det,
        lambda x: by_hand(x.double()),
        [given(RANKS_2_1_3, "int32")],
        dtype="float32",
    ),
    row("slogdet", "slogdet", [invertible(2, 3, 3)]),
    row("solve", "solve", [invertible(2, 1, 3, 3), normal(4, 3, 2)], order=2),
    row("solve for a vector", "solve", [invertible(2, 3, 3), normal(3)]),
    row("cholesky", "cholesky", [given([[4, 1, 2], [1, 3, 0], [2, 0, 5]])]),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_gradients(case, device, rng):
    check_case(case, rng)


def results_of(library, function, *arrays):
    found = function(library.linalg, *map(library.tensor, arrays))
    return [each.numpy() for each in found]


def squared(values, vectors):
    return (vectors * values[..., None, :] ** 2) @ vectors.mT


KERNEL_NAMES = {"solve", "determinant", "cholesky", "lu", "qr", "eigh", "svd", "solve_triangular"}
BY_KERNELS = {
    "solves": lambda la, a, b: (la.solve(a, b), la.solve(a, b.mT, left=False), la.inv(a.mT)),
    "determinants": lambda la, a, b: (la.det(a), *la.slogdet(a)),
    "cholesky": lambda la, a, b: (la.cholesky(a @ a.mT),),
    "lu": lambda la, a, b: (*la.lu(b), *la.lu_factor(b.mT)),
    "qr": lambda la, a, b: (*la.qr(b, "complete"), *la.qr(b.mT)),
    "eigh": lambda la, a, b: (la.eigvalsh(a, "U"), squared(*la.eigh(a))),
    "svd": lambda la, a, b: (
        la.svdvals(b),
        *(u @ vh for u, _, vh in (la.svd(b, False), la.svd(b.mT, False))),
    ),
    "triangular": lambda la, a, b: (
        la.solve_triangular(a, b, upper=True, unitriangular=True),
        la.solve_triangular(a[0].flip(0), b.mT, upper=False, left=False),
    ),
}


@pytest.mark.parametrize(
    ("name", "batch", "rows", "columns"),
    [
        *((name, 19, 5, 3) for name in BY_KERNELS),
        ("solves", 17, 16, 5),  # rows are padded
        *((name, 2, 75, 40) for name in ("lu", "qr", "triangular")),
    ],
)
def test_the_cpus_own_kernels(name, batch, rows, columns, rng):
    a = (rng.standard_normal((batch, rows, rows)) / rows + 2 * np.eye(rows))[:, ::-1].copy()
    b = rng.standard_normal((batch, rows, columns))
    a[1] *= 1e-80 if name not in ("triangular", "determinants") else 1  # left to LAPACK
    with jt.flag_scope(device="cpu"), jt.profile_scope() as report:
        pairs = [results_of(each, BY_KERNELS[name], a, b) for each in (jitloom.torch, torch)]
    assert KERNEL_NAMES & {row[0] for row in report}
    for got, wanted in zip(*pairs, strict=True):
        for own, theirs in zip(got, wanted, strict=True):
            np.testing.assert_allclose(own, theirs, rtol=0, atol=1e-11 * abs(theirs).max())


def test_one_singular_matrix_of_many(rng):
    a = rng.standard_normal((20, 3, 3))
    a[7, 1] = a[7, 0]
    np.testing.assert_allclose(jt.linalg.det(jt.array(a, "float64")).numpy(), np.linalg.det(a))
    with pytest.raises(np.linalg.LinAlgError, match=r"inv of shape \[20, 3, 3\] failed"):
        jt.linalg.inv(jt.array(a, "float64"))
    a = jitloom.torch.tensor(a * (1 - np.eye(3)))
    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        jitloom.torch.linalg.solve_triangular(a, a, upper=True)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_operands_are_freed_without_the_cycle_collector(requires_grad):
    a = jitloom.torch.eye(3, requires_grad=requires_grad) * 2
    value = weakref.ref(a._stored)
    gc.disable()
    try:
        jitloom.torch.linalg.inv(a).tolist()
        del a
        assert value() is None
    finally:
        gc.enable()


def test_what_fails_in_32_bits_is_tried_in_64():
    a = np.eye(40, dtype="float32")
    a[:2, :2] = [[1 + 2**-23, 1], [1, 1 - 2**-24]]
    np.testing.assert_allclose(jt.linalg.inv(a).numpy(), np.linalg.inv(a), rtol=1e-6)


def test_the_gradient_is_for_the_matrix_as_it_was(device):
    x = jt.array([[2.0]])
    scaled = x * 1
    inverse = jt.linalg.inv(scaled)
    scaled *= 100
    assert jt.grad(inverse, x).item() == -0.25


def test_a_singular_matrix_is_an_error():
    with pytest.raises(np.linalg.LinAlgError, match=r"inv of shape \[2, 2\] failed"):
        jt.linalg.inv(np.ones((2, 2)))
    with pytest.raises(jt.JitloomError, match="positive definite"):
        jt.linalg.cholesky(-np.eye(2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jt.linalg.det(jt.ones(2, 3)), "square"),
        (lambda: jt.linalg.inv(jt.ones(1)), "square"),
        (lambda: jt.linalg.solve(jt.ones(2, 2), jt.ones(3)), "cannot match"),
        (lambda: jt.linalg.solve(jt.ones(2, 4, 4), jt.ones(3, 4, 1)), "broadcast"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(REFUSED, match=message):
        call()
