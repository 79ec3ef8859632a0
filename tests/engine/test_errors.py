"""Bad input raises at the call, says what was wrong, and leaves the process usable."""

import sys

import numpy as np
import pytest

import jitloom as jt
from jitloom import nn

ones = jt.ones


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: ones(2, 3) + ones(4), ValueError, ["add", "[2, 3]", "[4]"]),
        (lambda: ones(2, 3) @ ones(4, 5), ValueError, ["matmul", "[2, 3]", "[4, 5]"]),
        (lambda: ones(2, 3).reshape(4, -1), ValueError, ["reshape", "[2, 3]", "[4, -1]"]),
        (lambda: ones(2, 3).sum(2), IndexError, ["sum", "axis 2", "[2, 3]"]),
        (lambda: ones(2, 3).broadcast([2, 4]), ValueError, ["broadcast", "[2, 3]", "[2, 4]"]),
        (lambda: ones(2, 3).reindex([2], ["i0"]), ValueError, ["reindex", "[2, 3]"]),
        (lambda: ones(2, 0).max(1), ValueError, ["max", "[2, 0]"]),
        (lambda: nn.Conv(3, 4, 3)(ones(1, 2, 8, 8)), ValueError, ["conv", "[1, 2, 8, 8]"]),
        (lambda: nn.Conv(3, 4, 5)(ones(1, 3, 2, 2)), ValueError, ["conv", "[1, 3, 2, 2]"]),
        (lambda: nn.Linear(3, 4)(ones(5, 2)), ValueError, ["linear", "[4, 3]", "[5, 2]"]),
        (lambda: nn.BatchNorm(3)(ones(5, 2)), ValueError, ["batch_norm", "3", "[5, 2]"]),
        (lambda: ones(2) & ones(2), TypeError, ["and", "float32[2]"]),
        (lambda: ones(2).cast("float24"), TypeError, ["float24"]),
        (lambda: jt.array(["a"]), TypeError, ["array"]),
        (lambda: jt.array([1 << 40]), OverflowError, ["1099511627776", "int32"]),
    ],
)
def test_raises_at_the_call(call, kind, words):
    pending = jt.array([1.0, 2.0]) * 3
    with pytest.raises(kind) as caught:
        call()
    assert all(word in str(caught.value) for word in words), caught.value
    assert pending.tolist() == [3, 6]


def test_a_bad_label_names_its_line_and_changes_no_parameter(rng, device):
    layer = nn.Linear(4, 3)
    optimizer = nn.SGD(layer.parameters(), 0.1, momentum=0.9)
    x = jt.array(rng.standard_normal((2, 4)))
    for _ in range(4):
        optimizer.step(nn.cross_entropy_loss(layer(x), jt.array([0, 2])))
    weight, bystander = layer.weight.numpy(), x * 2

    loss, line = nn.cross_entropy_loss(layer(x), jt.array([0, 1]) * 7), sys._getframe().f_lineno
    with pytest.raises(IndexError, match=rf"label 7 is out of range for size 3, at .*py:{line}\b"):
        optimizer.step(loss)
    np.testing.assert_array_equal(layer.weight.numpy(), weight)
    np.testing.assert_array_equal(bystander.numpy(), x.numpy() * 2)
    with pytest.raises(IndexError):
        loss.item()

    optimizer.step(nn.cross_entropy_loss(layer(x), jt.array([0, 2])))
    assert not np.array_equal(layer.weight.numpy(), weight)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x + None,
        lambda x: x.less(None),
        lambda x: jt.ternary(x, None, 1),
        lambda x: jt.nn.mse_loss(x, None),
        lambda x: jt.nn.BatchNorm(2, momentum=None)(x),
    ],
)
def test_none_is_no_number(call):
    with pytest.raises(TypeError, match="got None"):
        call(jt.ones(2, 2))
