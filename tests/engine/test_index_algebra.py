"""Simplification and range analysis against direct evaluation."""

import copy
import pickle
import random

import numpy as np
import pytest

from jitloom._engine.ir import algebra
from jitloom._engine.ir.algebra import bounds, is_nonnegative
from jitloom._engine.ir.expr import Axis, Symbol, evaluate

SYMBOLS = Symbol(0, 4), Symbol(1, 6)


def random_expression(choose, axes, depth):
    """An expression, and a function that computes it with no simplification."""
    if depth == 0:
        leaf = choose.choice([*axes, *axes, *SYMBOLS, choose.randint(-6, 6)])
        return leaf, lambda at: at.get(leaf, leaf)
    (a, f), (b, g) = (random_expression(choose, axes, choose.randrange(depth)) for _ in range(2))
    n = choose.choice([1, 2, 3, 4, 6, 12, *SYMBOLS, SYMBOLS[0] * 2, SYMBOLS[1] + 1])

    def size(at):
        return evaluate(n, at.get)

    return choose.choice(
        [
            lambda: (a + b, lambda at: f(at) + g(at)),
            lambda: (a - b, lambda at: f(at) - g(at)),
            lambda: (a * n + b, lambda at: f(at) * size(at) + g(at)),
            lambda: (algebra.floordiv(a, n), lambda at: f(at) // size(at)),
            lambda: (algebra.mod(a, n), lambda at: f(at) % size(at)),
            lambda: (algebra.quotient(a, n), lambda at: np.trunc(f(at) / size(at)).astype(int)),
            lambda: (algebra.minimum(a, b), lambda at: np.minimum(f(at), g(at))),
            lambda: (algebra.maximum(a, b), lambda at: np.maximum(f(at), g(at))),
            lambda: (algebra.nonnegative(a), lambda at: (f(at) >= 0) * 1),
            lambda: (algebra.recombine(algebra.floordiv(a, n) * n + algebra.mod(a, n)), f),
        ]
    )()


@pytest.mark.parametrize("seed", range(10))
def test_simplified_expressions_keep_their_values_and_bounds(seed):
    choose = random.Random(seed)
    for _ in range(200):
        axes = algebra.indices(*(choose.choice([2, 3, 4, 12, *SYMBOLS]) for _ in range(3)))
        expr, direct = random_expression(choose, axes, 5)
        for sizes in ((4, 6), (2, 2), (7, 3), (3, 12)):
            at = dict(zip(SYMBOLS, sizes, strict=True))
            grids = np.indices([evaluate(axis.extent, at.get) for axis in axes], sparse=True)
            at |= dict(zip(axes, grids, strict=True))
            values = np.asarray(direct(at))
            assert (evaluate(expr, at.get) == values).all(), expr
            low, high = bounds(expr)
            assert low is None or evaluate(low, at.get) <= values.min(), expr
            assert high is None or evaluate(high, at.get) >= values.max(), expr
            assert not is_nonnegative(expr) or values.min() >= 0, expr


@pytest.mark.parametrize("shape", [(2, 3, 4), (5, 1, 7), (SYMBOLS[0], 3, SYMBOLS[1] + 1)])
def test_ravel_and_unravel_cancel(shape):
    point = algebra.coordinates(algebra.indices(*shape))
    assert algebra.unravel(algebra.ravel(point, shape), shape) == point
    (flat,) = algebra.indices(shape[0] * shape[1] * shape[2])
    assert algebra.ravel(algebra.unravel(flat, shape), shape) == flat


def test_a_strided_window_is_proved_inside_an_image_of_any_size():
    height = Symbol(0, 9)
    position, tap = algebra.indices(algebra.floordiv(height - 3, 2) + 1, 3)
    assert algebra.bounds_mask([position * 2 + tap], [height]) == ()
    assert algebra.bounds_mask([position * 2 + tap + 1], [height]) != ()


def test_equal_expressions_are_one_object_however_they_are_made():
    size, axis = SYMBOLS[0], Axis("i", SYMBOLS[1])
    built = (axis + 1) * size + algebra.floordiv(axis, 3)
    assert built is algebra.floordiv(Axis("i", Symbol(1, 6)), 3) + size + size * axis
    assert pickle.loads(pickle.dumps(built)) is copy.deepcopy(built) is built
    assert Symbol(0, 4) is size is not Symbol(0, 5)
