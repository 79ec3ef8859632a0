import pytest
import torch
from array_cases import REFUSED, both
from op_table import OpCase, check_case, integers, normal

import jitloom as jt


def einsum(equation, *shapes, **options):
    return OpCase(
        equation,
        lambda *x: jt.linalg.einsum(equation, *x),
        lambda *x: torch.einsum(equation, *x),
        [normal(*shape) for shape in shapes],
        **options,
    )


def product(name, a, b, dtype="float32", **options):
    inputs = [normal(*a, dtype=dtype), normal(*b, dtype=dtype)]
    return both(name, lambda x, y: x @ y, inputs, dtype=dtype, **options)


CASES = [
    product("matrices", (7, 19), (19, 33), order=2),
    product("batches that broadcast", (2, 1, 3, 4), (5, 4, 2)),
    product("vector and batch", (4,), (2, 4, 3)),
    product("batch and vector", (2, 3, 4), (4,)),
    product("vectors", (9,), (9,)),
    product("no inner extent", (2, 0), (0, 3)),
    product("one element", (1, 1), (1, 1)),
    *[product(dtype, (9, 17), (17, 18), dtype) for dtype in ("float16", "bfloat16", "float64")],
    both("integers", lambda x, y: x @ y, [integers(-99, 99, 9, 17), integers(-99, 99, 17, 18)]),
    OpCase(
        "bmm",
        lambda a, b, c: [jt.bmm(a, b), jt.bmm_transpose(a, a), jt.baddbmm(c, a, b, 2, 0.5)],
        lambda a, b, c: [a @ b, a @ a.mT, torch.baddbmm(c, a, b, beta=2, alpha=0.5)],
        [normal(2, 3, 4), normal(2, 4, 5), normal(5)],
    ),
    both("outer", lambda x, y: x.outer(y), [normal(3), normal(4)]),
    both("cross", lambda x, y: [x.cross(y, 1), x.cross(y, -1)], [normal(2, 3, 3), normal(1, 3, 3)]),
    einsum("bhid, bhjd -> bhij", (2, 3, 4, 5), (2, 3, 6, 5), order=2),
    einsum("ij,jk,kl,l->i", (2, 9), (9, 3), (3, 8), (8,)),
    einsum("...ij,...jk", (2, 1, 3, 4), (5, 4, 2)),
    einsum("ba", (2, 3)),
    einsum("ii", (4, 4)),
    einsum("iij,kl->kj", (3, 3, 2), (4, 5)),
    einsum("i...->i", (2, 3, 4)),
    einsum("ij,ij->j", (1, 4), (3, 4)),
    einsum("i,j", (3,), (0,)),
    einsum("Aa,a->", (3, 2), (2,)),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_gradients(case, device, rng):
    check_case(case, rng)


def test_einsum_compiles_to_the_kernels_of_matmul(device):
    a, b = jt.rand(2, 64, 48).sync(), jt.rand(2, 48, 80).sync()
    (a @ b).sync()
    before = jt.stats()
    jt.einsum("bij,bjk->bik", a, b).sync()
    assert (jt.stats() - before).compiles == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x @ x, "inner extents"),
        (lambda x: jt.zeros(2, 3, 3) @ jt.zeros(4, 3, 3), "leading axes"),
        (lambda x: jt.bmm(x, x.t()), "batches"),
        (lambda x: x.outer(x), "vectors"),
        (lambda x: x.cross(x), "extent 3"),
        (lambda x: jt.einsum("ij,jk", x), "1 operands"),
        (lambda x: jt.einsum("ijk", x), r"shape \[3, 4\]"),
        (lambda x: jt.einsum("ii", x), "cannot match"),
        (lambda x: jt.einsum("ij,jk", x, x), "cannot match"),
        (lambda x: jt.einsum("ij->k", x), "output"),
        (lambda x: jt.einsum("ij->ii", x), "output"),
        (lambda x: jt.einsum("i1", x), "cannot read"),
        (lambda x: jt.einsum(x, "ij"), "equation first"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(REFUSED, match=message):
        call(jt.zeros(3, 4))
