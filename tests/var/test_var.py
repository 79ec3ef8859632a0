import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from array_cases import assert_all_equal, ramp
from numpy.testing import assert_array_equal

import jitloom as jt


def test_what_a_var_tells_without_computing(capsys):
    x, before = jt.zeros(2, 3, dtype="int16"), jt.stats()
    assert (x.shape, x.size(), x.size(-1), x.dim(), x.nbytes) == ([2, 3], (2, 3), 3, 2, 12)
    assert [1] + x.shape[1:] + (4,) == [1, 3, 4]
    assert x.attrs() == {
        "is_stop_fuse": False,
        "is_stop_grad": True,
        "shape": [2, 3],
        "dtype": "int16",
    }
    jt.peek({"a": (x, 1)})
    assert (x.peek(), capsys.readouterr().out) == ("int16[2, 3]", "{a: [int16[2, 3], 1]}\n")
    assert jt.stats().flushes == before.flushes


def test_a_one_element_var_passes_for_a_number():
    x = jt.array(2)
    assert (int(x), float(x), f"{x:.1f}", "abc"[x], bool(x)) == (2, 2.0, "2.0", "c", True)
    assert repr(x) == "jt.Var([2], dtype=int32)"
    with pytest.raises(jt.ShapeError, match="exactly one"):
        bool(jt.array([1, 2]))


def test_membership(device):
    x = jt.array(ramp(2, 2))
    assert (3 in x, 4 in x) == (True, False)


def test_in_place_methods_move_the_handle_and_nothing_else(device):
    x = jt.array([[1.0, -4.0]])
    earlier = x + 0
    assert x.abs_().sqrt_().add_(1).mul_(2).clamp_(max_v=5).t_().masked_fill_(x < 5, 0) is x
    assert_all_equal([(x, [[0], [5]]), (earlier, [[1, -4]])])
    assert x.scatter_(0, jt.array([[0]]), 9).tolist() == [[9], [5]]


def test_filling_keeps_shape_dtype_and_gradient_mode(device):
    x = jt.ones(4000, dtype="float64").stop_grad()
    assert x.fill_(2).numpy().min() == 2
    assert not x.zero_().numpy().any()
    assert x.normal_(5, 2).numpy().std() == pytest.approx(2, abs=0.15)
    assert 3 <= x.uniform_(3, 4).numpy().min() < 3.01
    assert abs(x.trunc_normal_().numpy()).max() <= 2
    assert (x.shape, x.dtype, x.requires_grad) == ([4000], "float64", False)


def test_swap_exchanges_values_and_histories(device):
    source = jt.array([1.0])
    a, b = source * 2, jt.array([7.0, 8.0])
    assert a.swap(b) is a
    assert_all_equal([(a, [7, 8]), (b, [2]), (jt.grad(b, source), [2])])


def test_detach_inplace_cuts_only_later_uses(device):
    source = jt.array([1.0])
    x = source * 2
    earlier = x * 3
    later = x.detach_inplace() * 5
    assert_all_equal([(jt.grad(earlier + later, source), [6]), (jt.grad(later, x), [5])])


def test_gradients_belong_to_the_optimiser(device):
    x = jt.array([3.0])
    optimizer = jt.optim.SGD([x], 0.1)
    optimizer.backward(x * x)
    assert x.opt_grad(optimizer).tolist() == [6]
    assert not hasattr(x, "grad")
    for use in (lambda: x.grad, x.backward):
        with pytest.raises(jt.GradientError, match="opt_grad"):
            use()


def test_copies_are_independent(device):
    x = jt.array([1.0, 2.0], "float64").name("w")
    copies = [x.copy(), x.contiguous(), x.cpu(), copy.deepcopy(x), pickle.loads(pickle.dumps(x))]
    x[0] = 9
    assert [(each.tolist(), each.dtype) for each in copies] == [([1, 2], "float64")] * 5


def test_to_takes_dtypes_and_devices():
    x = jt.ones(1)
    assert x.to(jt.int8).dtype == x.to("cpu", "int8").dtype == x.to(jt.int8([1])).dtype == "int8"
    assert x.to(device="cpu", non_blocking=True).dtype == "float32"
    for call in (lambda: x.to("tpu"), lambda: x.to("cuda:1"), lambda: x.to(layout="strided")):
        with pytest.raises((TypeError, ValueError), match=r"tpu|cuda:1|layout"):
            call()


def test_numpy_reads_a_var_and_yields_to_it(device):
    x = jt.array(ramp(2, 3)).t()
    assert_array_equal(np.asarray(x), ramp(2, 3).T, strict=True)
    assert np.array(x, np.int8).dtype == np.int8
    assert all(map(jt.is_var, (np.ones(2) * x, np.float32(2) + x, np.ones((1, 3)) @ x)))


def test_data_is_a_view_and_numpy_a_copy(device):
    x = jt.zeros(2)
    earlier = x + 1
    x.numpy()[0] = 5
    x.data[1] = 7
    assert_all_equal([(x + 1, [1, 8]), (earlier, [1, 1])])


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float64"])
def test_dlpack_both_ways(dtype):
    data = (ramp(2, 3) % 3).astype(dtype)
    assert_array_equal(torch.from_dlpack(jt.array(data, dtype)).numpy(), data, strict=True)
    assert_array_equal(jt.from_dlpack(torch.tensor(data).t()).numpy(), data.T, strict=True)


def test_a_host_export_shares_until_the_var_is_assigned():
    x = jt.zeros(2)
    tensor, copied = torch.from_dlpack(x), np.from_dlpack(x).copy()
    tensor[0] = 3
    x += 1
    tensor[1] = 9
    assert (x.tolist(), tensor.tolist(), copied.tolist()) == ([4, 1], [3, 9], [0, 0])


def test_what_dlpack_cannot_carry():
    with pytest.raises(BufferError, match="bfloat16"):
        np.from_dlpack(jt.bfloat16([1]))
    with pytest.raises(TypeError, match="__dlpack__"):
        jt.from_dlpack([1])
    assert (
        jt.from_torch(torch.ones(1, dtype=torch.bfloat16, requires_grad=True)).dtype == "bfloat16"
    )


def test_older_paths_lead_to_the_same_functions(device):
    assert jt.misc.stack is jt.stack
    assert jt.ops.multiply is jt.core.multiply is jt.multiply
    assert jt.contrib.concat is jt.cat
    assert (jt.misc._pair(3), jt.misc._pair([1, 2])) == ((3, 3), [1, 2])
    assert jt.contrib.argmax_pool(jt.array(ramp(1, 1, 2, 4)), 2, 2).tolist() == [[[[5, 7]]]]


def test_submodules_are_imported_when_named():
    program = (
        "import sys, jitloom as jt\n"
        "assert not {'jitloom.linalg', 'PIL'} & set(sys.modules)\n"
        "assert jt.linalg.det and not hasattr(jt, 'nothing') and not hasattr(jt, '__main__')"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def test_size_and_swap_say_what_is_wrong():
    with pytest.raises(jt.AxisError, match=r"axis 3.*\[2\]"):
        jt.ones(2).size(3)
    with pytest.raises(TypeError, match="swap takes a Var"):
        jt.ones(2).swap(3)
