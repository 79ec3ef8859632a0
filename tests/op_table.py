"""Op tables: a row says what an op should equal, and `check_case` holds it to that.

A family's test file lists its rows and parametrises one test with them:

    CASES = [OpCase("log", jt.log, torch.log, [positive(3, 4)])]

    @pytest.mark.parametrize("case", CASES, ids=str)
    def test_values_and_gradients(case, device, rng):
        check_case(case, rng)
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

import jitloom as jt

TOLERANCES = {"float64": 1e-10, "float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}


@dataclass(frozen=True)
class OpCase:
    name: str
    op: Callable
    """Takes Vars, and returns one or a sequence of them."""
    reference: Callable
    """The same on PyTorch tensors. Floats arrive as float64, so it is the more exact of the two."""
    inputs: Sequence[Callable]
    """Each takes a generator and gives an array."""
    order: int = 1
    """How many orders of gradient to check."""
    dtype: str | None = None
    """The first result's dtype, where the row is about that."""
    tolerance: float | None = None

    def __str__(self):
        return self.name


def normal(*shape, dtype="float32"):
    return lambda rng: (rng.standard_normal(shape), dtype)


def uniform(low, high, *shape, dtype="float32"):
    return lambda rng: (rng.uniform(low, high, shape), dtype)


def positive(*shape, dtype="float32"):
    return uniform(0.25, 3, *shape, dtype=dtype)


def integers(low, high, *shape, dtype="int32"):
    return lambda rng: (rng.integers(low, high, shape), dtype)


def booleans(*shape):
    return lambda rng: (rng.random(shape) < 0.5, "bool")


def given(values, dtype="float32"):
    return lambda rng: (np.array(values), dtype)


def _listed(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def _as_tensor(x):
    array = x.numpy()
    if x.dtype.is_float():
        return torch.tensor(array.astype(np.float64), requires_grad=True)
    return torch.tensor(array if x.dtype.is_bool() else array.astype(np.int64))


def _next_order(ours, theirs, variables, tensors, rng):
    """The gradients of one random mixture of the float results."""
    loss = sum((x * 0).sum() for x in variables)
    oracle = sum((t * 0).sum() for t in tensors)
    for y, t in zip(ours, theirs, strict=True):
        if y.dtype.is_float():
            mixture = jt.array(rng.standard_normal(y.shape), y.dtype).stop_grad()
            loss = loss + (y * mixture).sum()
            oracle = oracle + (t.reshape(y.shape) * _as_tensor(mixture).detach()).sum()
    return jt.grad(loss, variables), torch.autograd.grad(oracle, tensors, create_graph=True)


def check_case(case, rng):
    """Values and gradients are computed in one flush, since each flush costs a compile."""
    inputs = [jt.array(*sample(rng)) for sample in case.inputs]
    tensors = [_as_tensor(x) for x in inputs]
    ours, theirs = _listed(case.op(*inputs)), _listed(case.reference(*tensors))
    theirs = [torch.as_tensor(t) for t in theirs]
    if case.dtype:
        assert ours[0].dtype == case.dtype
    pairs = list(zip(ours, theirs, strict=True))
    variables = [x for x in inputs if x.dtype.is_float()]
    for _ in range(case.order if variables else 0):
        leaves = [t for t in tensors if t.requires_grad]
        ours, theirs = _next_order(ours, theirs, variables, leaves, rng)
        pairs += zip(ours, theirs, strict=True)
    jt.sync([y for y, _ in pairs])

    floats = [str(y.dtype) for y in (*inputs, *(y for y, _ in pairs)) if y.dtype.is_float()]
    tolerance = case.tolerance or max((TOLERANCES[name] for name in floats), default=0)
    for number, (y, t) in enumerate(pairs):
        got, want = y.numpy(), np.atleast_1d(t.detach().numpy())
        assert got.shape == want.shape, f"result {number}"
        if y.dtype.is_float():
            scale = np.abs(want[np.isfinite(want)]).max(initial=1)
            np.testing.assert_allclose(
                got.astype(np.float64),
                want,
                tolerance,
                tolerance * scale,
                err_msg=f"result {number}",
            )
        else:
            np.testing.assert_array_equal(got, want, err_msg=f"result {number}")
