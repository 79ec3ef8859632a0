import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jitloom as jt

pytestmark = pytest.mark.usefixtures("device")


def sum_and_product(np, data):
    a, b = data["inputs"]
    np.add(a, b, out=data["outputs"][0])
    np.multiply(a, b, out=data["outputs"][1])


def by_first(np, data):
    a, b = data["inputs"]
    assert_array_equal(data["f_outputs"][0], a + b)
    np.copyto(data["outputs"][0], data["dout"] * (b if data["out_index"] else 1))


def test_outputs_and_gradients():
    a, b = jt.array([[1.0, 2.0], [3.0, 4.0]]), jt.array([[5.0, 6.0], [7.0, 8.0]])
    shapes, dtypes = [a.shape, a.shape], [a.dtype, a.dtype]
    total, product = jt.numpy_code(shapes, dtypes, [a, b.transpose()], sum_and_product, [by_first])
    assert_array_equal(product.numpy(), [[5, 14], [18, 32]])
    gradient = jt.grad(total * 10 + product, a)
    assert_array_equal(gradient.numpy(), [[15, 17], [16, 18]])
    with pytest.raises(jt.GradientError, match="numpy_code cannot be differentiated again"):
        jt.grad(gradient, a)


def test_writing_to_an_input_harms_no_var():
    def scribble(np, data):
        data["inputs"][0][:] = 9
        data["outputs"][0][:] = 1

    x = jt.array([1.0, 2.0])
    y = jt.numpy_code([3], "int64", [x], scribble)
    assert (x.tolist(), y.tolist(), y.dtype) == ([1, 2], [1, 1, 1], "int64")


def test_bad_arguments():
    x = jt.array([1.0])
    with pytest.raises(jt.ShapeError, match=r"shape \[2\], but was given one of \[3\]"):
        jt.numpy_code([2], "float32", [x], lambda _, data: data.update(outputs=[np.zeros(3)]))
    with pytest.raises(jt.ShapeError, match="got 1 and 2"):
        jt.numpy_code([[2]], ["float32", "int32"], [x], print)
    with pytest.raises(TypeError, match="list of Vars"):
        jt.numpy_code([2], "float32", x, print)
    with pytest.raises(ValueError, match="2 entries in backward for 1 inputs"):
        jt.numpy_code([2], "float32", [x], print, [print, print])
