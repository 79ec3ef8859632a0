"""Shorthands for the op tables of the array functions."""

import numpy as np
from numpy.testing import assert_array_equal
from op_table import OpCase

import jitloom as jt

REFUSED = (ValueError, TypeError, IndexError, OverflowError)


def both(name, op, inputs, **options):
    """A row for an op that is spelled alike on Vars and on PyTorch tensors."""
    return OpCase(name, op, op, inputs, **options)


def ramp(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def assert_all_equal(pairs):
    """Each Var has exactly the elements beside it. One flush computes them all."""
    jt.sync([got for got, _ in pairs])
    for number, (got, want) in enumerate(pairs):
        want = np.atleast_1d(want)
        assert got.shape == want.shape, f"pair {number}"
        assert_array_equal(got.numpy(), want, err_msg=f"pair {number}")
