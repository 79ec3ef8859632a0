import numpy as np
import pytest

import jitloom as jt
from jitloom import nn


@pytest.mark.parametrize("layer", [nn.Dropout, nn.Dropout2d, nn.DropPath])
def test_nothing_is_dropped_outside_training(layer, device):
    x = jt.array(np.ones((4, 4, 2, 2), np.float32))
    assert (layer(0.9)(x).numpy() == 1).all()
    assert (layer(0.9, True).eval()(x).numpy() == 1).all()
    with pytest.raises(ValueError, match="probability"):
        layer(1.5)


@pytest.mark.parametrize(
    ("layer", "shape", "shared"),
    [
        (nn.Dropout, (40, 100), ()),
        (nn.Dropout2d, (40, 100, 2, 3), (2, 3)),
        (nn.DropPath, (4000, 2, 3), (1, 2)),
    ],
)
def test_units_are_dropped_whole_at_the_rate_and_the_gradient_agrees(layer, shape, shared, device):
    x, drop = jt.ones(shape), layer(0.75).train()
    y, again = drop(x), drop(x)
    grad = jt.grad(y, x)
    jt.sync([y, again, grad])
    y = y.numpy()
    assert set(np.unique(y)) == {0, 4}
    assert (y == 0).mean() == pytest.approx(0.75, abs=0.03)
    assert (y == again.numpy()).mean() == pytest.approx(0.75**2 + 0.25**2, abs=0.03)
    np.testing.assert_array_equal(y.min(shared), y.max(shared))
    np.testing.assert_array_equal(grad.numpy(), y)


def test_a_rate_of_one_gives_zeros_in_the_inputs_dtype(device):
    x = jt.ones(5).half()
    y = nn.dropout(x, 1, True)
    assert y.dtype == "float16"
    assert y.tolist() == jt.grad(y, x).tolist() == [0] * 5
