import numpy as np
import pytest
import torch
from array_cases import REFUSED
from op_table import OpCase, check_case, given, normal

import jitloom as jt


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
