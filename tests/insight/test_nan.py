import math
import sys

import numpy as np
import pytest

import jitloom as jt
from jitloom import nn
from jitloom._engine.backends import device_named
from jitloom._engine.runtime.executable import OBSERVERS
from jitloom.insight import NanError, detect_nan

pytestmark = pytest.mark.usefixtures("device")


def next_line():
    return f"{__file__}:{sys._getframe(1).f_lineno + 1}"


def test_it_stops_at_the_line_that_makes_the_first_nan():
    x, reached = jt.array([0.0, 1.0, 2.0]), []

    @detect_nan()
    def program():
        infinite = x.log()
        reached.append(next_line())
        infinite - infinite
        reached.append("too far")

    with pytest.raises(FloatingPointError) as error:
        program()
    (line,) = reached
    assert str(error.value).startswith(f"sub made a NaN, at {line}\n    infinite - infinite\n")
    assert "float32[3] between -inf and 0.6931, from " in str(error.value)
    assert OBSERVERS.of_ops is None
    assert np.isnan((x - 1).log().numpy()[0])


def test_a_backward_pass_names_the_forward_line_and_changes_no_parameter():
    weight = jt.array([0.0, 1.0, 2.0])
    optimizer = nn.SGD([weight], 0.1)
    with detect_nan():
        line = next_line()
        root = weight.sqrt()
        loss = (root * 0).sum()
        with pytest.raises(NanError, match=f"The gradient of sqrt made a NaN, at {line}\n"):
            optimizer.step(loss)
    assert weight.tolist() == [0, 1, 2]


def test_a_nan_from_outside_is_traced_to_its_source():
    line = next_line()
    x = jt.array([0.0, math.nan, 2.0])
    with detect_nan():
        assert x.isnan().tolist() == [False, True, False]
        with pytest.raises(NanError, match=f"(?s)passed on a NaN.*with a NaN, from {line}$"):
            x.log()
        with pytest.raises(NanError, match="the number nan"):
            jt.array([0.0, 1.0, 2.0]) * math.nan


def test_each_output_of_an_op_is_checked():
    norm, x = nn.BatchNorm(1), jt.array([[math.inf], [1.0]])
    with detect_nan(), pytest.raises(NanError, match=r"batch_norm\w* made a NaN"):
        norm(x)


def test_a_product_of_broadcasts_is_checked_without_being_stored(device):
    column, row = jt.array(np.zeros((2048, 1), np.float32)), jt.array(np.ones(2048, np.float32))
    pool = device_named(device).pool
    with detect_nan():
        before = pool.used_bytes
        outer = column * row
        assert pool.used_bytes - before < 2048 * 2048
        with pytest.raises(NanError, match="div made a NaN"):
            outer / outer


def test_healthy_training_is_unchanged():
    def trained():
        weight = jt.array([0.5, 1.0, 2.0])
        optimizer = nn.SGD([weight], 0.1)
        for _ in range(2):
            optimizer.step((weight.sqrt() * 3).sum() + jt.zeros(0).sum())
        return weight.tolist()

    with detect_nan():
        with detect_nan():
            pass
        assert OBSERVERS.of_ops is not None
        checked = trained()
    assert checked == pytest.approx(trained(), rel=1e-6)
