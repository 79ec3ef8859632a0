import numpy as np
import pytest

from jitloom import torch
from jitloom.insight import NanError, detect_nan, explain, profile, profile_memory


def test_tensors_are_explained_and_profiled():
    x = torch.tensor(np.ones((64, 64), np.float32))
    assert explain(x.t().exp(), device="cpu").kernels[0].ops[-1] == "exp"
    with profile() as times, profile_memory() as memory:
        y = x.t().exp()
    assert [kernel.op for kernel in times.kernels] == ["exp"]
    assert times.kernels[0].line.startswith(__file__)
    assert times.kernels[0].line in [each.line for each in memory.lines]
    assert y.shape == x.shape


def test_a_nan_in_backward_is_found():
    x = torch.tensor([0.0, 1.0, 2.0], requires_grad=True)
    with detect_nan(), pytest.raises(NanError, match=r"gradient of sqrt(?s:.*)x\.sqrt\(\)"):
        (x.sqrt() * 0).sum().backward()
