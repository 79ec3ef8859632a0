"""Jittor's settings for the GPU, on the emulated one."""

import pytest
from emulated_gpu import new_gpu

import jitloom as jt
from jitloom._engine.backends.settings import SETTINGS


def test_device_id_chooses_a_gpu_until_one_has_been_used(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    gpu = new_gpu()
    gpu.driver.device_count = 2
    with gpu.installed(), jt.flag_scope(device="cuda", device_id=1):
        assert ((jt.array([1.0]) * 2).item(), gpu.driver.retained) == (2, 1)
        with pytest.raises(jt.DeviceError, match="already used GPU 1"):
            jt.flags.device_id = 0
        with pytest.raises(jt.DeviceError, match="no GPU 2"):
            jt.flags.device_id = 2
        assert jt.flags.device_id == 1


def test_a_workspace_ratio_of_zero_picks_the_algorithm_without_scratch(emulated_gpu, monkeypatch):
    def scratch():
        jt.gc()
        before = jt.get_mem_info().total_cuda_used
        y = jt.nn.conv2d(x, weight).sync()
        return jt.get_mem_info().total_cuda_used - before, y.tolist()

    monkeypatch.setattr(SETTINGS, "cudnn_workspace_ratio", None)
    x, weight = jt.rand(2, 3, 6, 6).sync(), jt.rand(4, 3, 3, 3).sync()
    usual, wanted = scratch()
    jt.cudnn.set_max_workspace_ratio(0.0)
    least, found = scratch()
    assert least < usual
    assert found == wanted
