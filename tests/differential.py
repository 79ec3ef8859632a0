"""Running one snippet on PyTorch and on `jitloom.torch`, and comparing all that it shows."""

import warnings
from typing import NamedTuple

import numpy as np
import pytest

import jitloom.torch

real_torch = pytest.importorskip("torch")

TOLERANCES = {"torch.float16": 4e-3, "torch.bfloat16": 3e-2, "torch.float64": 1e-9}


class Seen(NamedTuple):
    dtype: str
    requires_grad: bool
    values: np.ndarray


def seen(torch, result):
    """`result` in terms that belong to neither library."""
    if isinstance(result, torch.Tensor):
        values = np.array(result.detach().tolist()).reshape(tuple(result.shape))
        return Seen(str(result.dtype), result.requires_grad, values)
    if isinstance(result, torch.dtype | torch.device | torch.Size):
        return repr(result)
    if isinstance(result, dict):
        return [(key, seen(torch, value)) for key, value in result.items()]
    if isinstance(result, list | tuple):
        return [seen(torch, each) for each in result]
    if isinstance(result, np.ndarray):
        return Seen(str(result.dtype), False, result.copy())
    return result


def assert_same(ours, theirs, tolerance, where="result"):
    assert type(ours) is type(theirs), f"{where}: {ours!r} is not {theirs!r}"
    if isinstance(theirs, Seen):
        facts = [(x.dtype, x.requires_grad, x.values.shape) for x in (ours, theirs)]
        assert facts[0] == facts[1], f"{where}: {facts[0]} is not {facts[1]}"
        if theirs.values.dtype.kind in "fc":
            limit = tolerance or TOLERANCES.get(theirs.dtype, 2e-5)
            np.testing.assert_allclose(ours.values, theirs.values, limit, limit, err_msg=where)
        else:
            np.testing.assert_array_equal(ours.values, theirs.values, err_msg=where)
    elif isinstance(theirs, list | tuple):
        assert len(ours) == len(theirs), f"{where}: {ours!r} is not {theirs!r}"
        for n, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_same(*pair, tolerance, f"{where}[{n}]")
    elif isinstance(theirs, float | complex):
        assert ours == pytest.approx(theirs, tolerance or 2e-5, 1e-7, nan_ok=True), where
    else:
        assert ours == theirs, f"{where}: {ours!r} is not {theirs!r}"


def _run_real(snippet):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return seen(real_torch, snippet(real_torch))


def agree(snippet, *, raises=False, tolerance=None):
    """`snippet(torch)` gives the same on both or, with `raises`, fails with the same type."""
    if raises:
        with pytest.raises(Exception) as caught:  # noqa: PT011 - PyTorch says which
            _run_real(snippet)
        builtin = next(kind for kind in caught.type.__mro__ if kind.__module__ == "builtins")
        with pytest.raises(builtin):
            seen(jitloom.torch, snippet(jitloom.torch))
    else:
        theirs = _run_real(snippet)
        assert_same(seen(jitloom.torch, snippet(jitloom.torch)), theirs, tolerance)


def weighted_total(torch, outputs):
    """A loss that weighs each element of each differentiable output differently, or None."""
    outputs = outputs if isinstance(outputs, list | tuple) else [outputs]
    terms = []
    for y in outputs:
        if isinstance(y, torch.Tensor) and y.requires_grad:
            y = torch.view_as_real(y.resolve_conj()) if y.is_complex() else y
            weights = np.cos(np.arange(y.numel()) + len(terms)).reshape(tuple(y.shape))
            terms.append((y * torch.tensor(weights, dtype=y.dtype)).sum())
    return sum(terms) if terms else None


def with_gradients(torch, function, *arrays):
    """The result of `function` on tensors of `arrays`, and the gradient of each float one."""
    inputs = [torch.tensor(x, requires_grad=np.asarray(x).dtype.kind in "fc") for x in arrays]
    result = function(*inputs)
    loss = weighted_total(torch, result)
    if loss is not None:
        loss.backward()
    return result, [x.grad for x in inputs]
