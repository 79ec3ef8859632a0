"""Runs a program lazily and converted, and demands the same values, effects and output."""

import contextlib
import dataclasses
import functools
import inspect
import io

import numpy as np

import jitloom as jt
from jitloom._engine.tensor.base import TensorBase

UP = [1.0, 2.0, 3.0]
DOWN = [-1.0, -2.5, -0.5]
MIXED = [4.0, -3.0, 0.5]
TINY = [0.1, 0.2, -0.05]


def samples():
    return [jt.array(each) for each in (UP, DOWN, MIXED, TINY, UP)]


def normal(*shape, seed=0):
    return jt.array(np.random.default_rng(seed).normal(size=shape))


def outcome(function, *args):
    """The result, or the type and the text of the error."""
    try:
        return function(*args)
    except Exception as error:
        return type(error).__name__, str(error)


def frozen(value):
    if isinstance(value, TensorBase):
        return value._read(), value._grad_fn.stopped
    if dataclasses.is_dataclass(value):
        return type(value).__name__, frozen(vars(value))
    if isinstance(value, dict):
        return type(value).__name__, [(key, frozen(each)) for key, each in value.items()]
    if isinstance(value, list | tuple):
        return type(value).__name__, [frozen(each) for each in value]
    return value


def assert_same(got, wanted):
    assert type(got) is type(wanted), (got, wanted)
    if isinstance(wanted, list | tuple):
        assert len(got) == len(wanted), (got, wanted)
        for a, b in zip(got, wanted, strict=True):
            assert_same(a, b)
    elif isinstance(wanted, np.ndarray | float):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5, strict=True)
    else:
        assert got == wanted


def _observed(program, convert, fixtures):
    jt.set_global_seed(0)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        seen = [(value, frozen(value)) for value in program(convert, **fixtures)]
    # Read again at the end, when a buffer that was wrongly reused would show.
    return [[first, frozen(value)] for value, first in seen], printed.getvalue()


def both_ways(traces=1, lazy=0, *, because=None, to_static=jt.to_static):
    """Turns a generator that takes the converter into a test.

    The first function that it converts must be traced `traces` times, and run lazily `lazy` times,
    for a reason that mentions `because`.
    """

    def decorate(program):
        @functools.wraps(program)
        def test(**fixtures):
            converted = []

            def convert(*args, **options):
                converted.append(to_static(*args, **options))
                return converted[-1]

            wanted = _observed(program, lambda function, *_, **__: function, fixtures)
            assert wanted[0]
            assert_same(_observed(program, convert, fixtures), wanted)
            first = converted[0]
            assert (first.trace_count, first.fallback_count) == (traces, lazy), first.explain()
            assert because is None or because in first.explain(), first.explain()

        _, *others = inspect.signature(program).parameters.values()
        test.__signature__ = inspect.Signature(others)
        return test

    return decorate


def over_samples(traces=1, lazy=0, *, because=None):
    """`both_ways` for a function of one vector, with its gradient where it has one."""

    def decorate(function):
        def program(to_static):
            converted = to_static(function)
            for x in samples():
                original = x.clone()
                result = outcome(converted, original)
                yield result, original
                if isinstance(result, jt.Var) and not result.is_stop_grad():
                    yield jt.grad((result * result).sum() + x.sum(), x)

        program.__name__ = program.__qualname__ = function.__name__
        return both_ways(traces, lazy, because=because)(program)

    return decorate
