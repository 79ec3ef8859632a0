import re
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import jitloom as jt
from jitloom._engine.backends.settings import SETTINGS
from jitloom._jittor.flags import _read_environment


@pytest.mark.skipif(jt.get_device_count() > 0, reason="this machine has a GPU")
def test_use_cuda_without_a_gpu_warns_once_and_stays_put(monkeypatch):
    monkeypatch.setattr(jt.flags, "_has_warned", False)
    with jt.flag_scope(device="reference"):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            jt.flags.use_cuda = 1
            with jt.flag_scope(use_cuda=1):
                assert (jt.flags.use_cuda, (jt.ones(2) * 2).tolist()) == (0, [2, 2])
        assert [("stays on the CPU" in str(w.message), w.filename) for w in caught] == [
            (True, __file__)
        ]
        assert jt.flags.device == "reference"
        with pytest.raises(jt.DeviceError):
            jt.flags.device = "cuda"


def test_a_scope_restores_flags_after_an_error_and_in_recursion():
    @jt.flag_scope(amp_level=4, node_order=1)
    def descend(depth):
        assert (jt.flags.auto_mixed_precision_level, jt.flags.node_order) == (4, 1)
        return descend(depth - 1) if depth else 1 / 0

    with pytest.raises(ZeroDivisionError):
        descend(2)
    assert (jt.flags.amp_level, jt.flags.amp_reg, jt.flags.node_order) == (0, 0, 0)


@pytest.mark.parametrize(
    ("flag", "value", "error"),
    [
        ("use_cdua", 1, AttributeError),
        ("amp_level", 7, ValueError),
        ("amp_dtype", "float32", ValueError),
        ("log_vprefix", "loud", ValueError),
        ("device", "abacus", jt.DeviceError),
    ],
)
def test_a_bad_flag_changes_nothing(flag, value, error):
    with pytest.raises(error, match=flag), jt.flag_scope(no_grad=1, **{flag: value}):
        pass
    assert jt.flags.no_grad == 0


def test_grad_mode_is_per_thread():
    seen = []
    with jt.no_grad():
        thread = threading.Thread(target=lambda: seen.append(jt.flags.no_grad))
        thread.start()
        thread.join()
    assert seen == [0]


@pytest.mark.parametrize(
    ("flag", "first", "second"),
    [
        ("device", "reference", "reference"),
        ("compile_options", {"a": 1}, {"b": 1}),
        ("log_vprefix", "a=1", "b=1"),
        ("allow_winograd", 0, 0),
    ],
)
def test_scopes_that_overlap_in_two_threads_leave_nothing_set(flag, first, second):
    before, inner = getattr(jt.flags, flag), jt.flag_scope(**{flag: second})
    with ThreadPoolExecutor(1) as other:
        with jt.flag_scope(**{flag: first}):
            other.submit(inner.__enter__).result()
        assert other.submit(getattr, jt.flags, flag).result() == second
        other.submit(inner.__exit__).result()
    assert getattr(jt.flags, flag) == before


@pytest.mark.parametrize("flag", ["cuda_allow_tf32", "use_tensorcore"])
def test_tf32_reaches_the_devices(flag):
    with jt.flag_scope(**{flag: 1}):
        assert SETTINGS.allow_tf32
    assert not SETTINGS.allow_tf32


@pytest.mark.parametrize("flag", [{"lazy_execution": 0}, {"no_fuse": 1}], ids=str)
def test_ops_can_run_one_by_one_at_their_calls(flag, device):
    x = jt.array([1.0, 2.0])
    converted = jt.to_static(lambda x: (x + 1).exp() * 2)
    before = jt.stats()
    with jt.flag_scope(**flag):
        with jt.detect_nan():
            pass
        y = converted(x)
        assert ((jt.stats() - before).flushes, y.location()) == (3, "cpu")
        with pytest.raises(IndexError):
            x[jt.array([1]) * 5]
    assert (x + 1).location() == "none"


def test_th_mode_starts_vars_without_a_gradient():
    elements = np.ones(2, np.float32)
    make = jt.to_static(lambda: jt.rand(2) + jt.array(elements))
    assert make().requires_grad
    with jt.flag_scope(th_mode=1):
        x, w = jt.array([1.0]), jt.nn.Parameter(jt.ones(1))
        assert not any(v.requires_grad for v in (x, jt.Var([1.0]), x * 2, w.detach(), make()))
        assert jt.grad(x * w * 3, w).item() == 3
    assert jt.array([1.0]).requires_grad


def test_cc_flags_and_cc_path_reach_the_compiler_of_custom_ops(device):
    for number in (3, 4):
        with jt.flag_scope(cc_flags=f" -DN={number} ", cc_path=jt.compiler.cc_path):
            assert jt.code([1], "int32", cpu_src="@out(0) = N;").item() == number
    with jt.flag_scope(cc_path="/absent/g++"), pytest.raises(jt.CompileError, match="cc_path"):
        jt.code([1], "int32", cpu_src="@out(0) = 1;")


def test_the_profiler_repeats_kernels_without_changing_results():
    with jt.flag_scope(device="cpu", log_silent=1):
        x = jt.array([1.0] * 5000)
        before = jt.stats()
        with jt.profile_scope(2, profiler_rerun=3, profiler_record_shape=1) as report:
            x += 1
        assert ((jt.stats() - before).launches, report[1][2]) == (6, "4")
        assert set(x.tolist()) == {2}
        assert "5000" in report[1][0]
        with jt.profile_scope() as report:
            x += 1
        assert report[1][2] == "1"


def test_flags_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("lazy_execution", "0")
    monkeypatch.setenv("device", "a name that other programs use")
    with jt.flag_scope(lazy_execution=1):
        _read_environment()
        assert jt.flags.lazy_execution == 0
        monkeypatch.setenv("lazy_execution", "no")
        with pytest.raises(ValueError, match="lazy_execution to 'no'"):
            _read_environment()


def test_jittors_own_modules_say_what_there_is():
    assert jt.compiler.has_cuda is jt.compile_extern.has_cuda is jt.has_cuda
    assert jt.compile_extern.cublas_ops is None
    with pytest.raises(ValueError, match="from 0 to 1"):
        jt.cudnn.set_max_workspace_ratio(2)


def test_every_flag_is_documented():
    page = (Path(__file__).parents[2] / "docs" / "flags.md").read_text()
    names = {name for name in dir(jt.flags) if not name.startswith("_")}
    assert names - set(re.findall(r"`(\w+)`", page)) == set()


def test_has_cuda_is_a_bool():
    assert jt.has_cuda is (jt.get_device_count() > 0)


def test_the_world_is_one_process():
    assert (jt.mpi, jt.in_mpi, jt.rank, jt.world_size) == (None, False, 0, 1)
    assert jt.single_process_scope()(lambda x: x + 1)(1) == 2
    with jt.single_process_scope(rank=0) as is_mine:
        assert is_mine
    x = jt.array([2.0])
    assert x.mpi_all_reduce("mean").item() == x.mpi_broadcast().item() == 2
    with pytest.raises(ValueError, match="rank 1"):
        x.mpi_broadcast(1)


def test_a_scope_restores_what_its_flags_change_beside_themselves(emulated_gpu):
    with jt.flag_scope(amp_reg=2):
        with jt.flag_scope(device="reference", amp_level=0):
            assert jt.flags.amp_reg == 0
        with jt.flag_scope(use_cuda=0):
            assert (jt.flags.device, jt.flags.amp_reg) == ("cpu", 2)
