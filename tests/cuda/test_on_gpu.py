"""What only a real GPU can show: sharing memory with PyTorch, tensor cores, and real limits."""

import numpy as np
import pytest
import torch

import jitloom as jt
from jitloom import nn

USABLE = jt.has_cuda and torch.cuda.is_available()
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not USABLE, reason="needs a GPU, also in PyTorch"),
]


@pytest.fixture(autouse=True)
def _on_gpu():
    with jt.flag_scope(use_cuda=1):
        yield


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int64", "bool"])
def test_dlpack_out(dtype):
    x = jt.index([3, 4], 1).cast(dtype).transpose()
    tensor = torch.from_dlpack(x)
    assert (tensor.device.type, tensor.dtype) == ("cuda", getattr(torch, dtype))
    assert tensor.float().tolist() == x.float32().tolist()


@pytest.mark.parametrize("share", [torch.from_dlpack, lambda x: torch.as_tensor(x, device="cuda")])
def test_a_write_to_an_export_reaches_that_var_alone(share):
    x = jt.array([1.0, 2.0])
    earlier, twin = x * 2, x.clone()
    share(x).add_(10)
    torch.cuda.synchronize()
    assert (x.tolist(), earlier.tolist(), twin.tolist()) == ([11, 12], [2, 4], [1, 2])


def test_an_export_outlives_its_var():
    tensor = torch.from_dlpack(jt.array([1.0, 2.0]) * 2)
    (jt.array([7.0, 7.0]) * 2).sync(True)
    assert tensor.tolist() == [2, 4]


class InterfaceOnly:
    def __init__(self, tensor):
        self.tensor, self.__cuda_array_interface__ = tensor, tensor.__cuda_array_interface__


@pytest.mark.parametrize("wrap", [lambda tensor: tensor, InterfaceOnly])
@pytest.mark.parametrize(
    "view", [lambda t: t, lambda t: t.permute(2, 0, 1)[1:, :, ::2], lambda t: t[0, 0].expand(3, 5)]
)
def test_arrays_in(view, wrap):
    tensor = view(torch.randn(3, 4, 5, device="cuda"))
    assert jt.from_dlpack(wrap(tensor)).tolist() == tensor.tolist()


@pytest.mark.parametrize("op", [jt.matmul, nn.conv2d])
def test_float32_is_exact_unless_tf32_is_allowed(op, rng):
    shapes = [(256, 256)] * 2 if op is jt.matmul else [(8, 64, 16, 16), (64, 64, 3, 3)]
    a, b = (jt.array(rng.standard_normal(shape)) for shape in shapes)
    exact = op(a.float64(), b.float64()).numpy()

    def error():
        return np.linalg.norm(op(a, b).numpy() - exact) / np.linalg.norm(exact)

    assert error() < 2e-6
    with jt.flag_scope(cuda_allow_tf32=1):
        assert 2e-5 < error() < 2e-3


def test_more_than_2_to_the_31_elements():
    count = (1 << 31) + 1001
    x = (jt.index([count], 0, "int64") % 251).uint8().sync()
    assert x[-1].item() == (count - 1) % 251
    assert (x == 250).int64().sum().item() == count // 251


def test_running_out_of_memory_leaves_the_gpu_usable():
    with pytest.raises(jt.OutOfMemoryError, match=r"cuda device cannot allocate [\d,]+ bytes"):
        jt.rand(1 << 19, 1 << 19).sync()
    assert jt.ones(5).sum().item() == 5


def test_a_var_follows_the_flag_between_devices():
    x = (jt.array([1.0, 2.0]) * 2).sync()
    with jt.flag_scope(use_cuda=0):
        y = (x + 1).sync()
    assert (x + y).tolist() == [5, 9]
