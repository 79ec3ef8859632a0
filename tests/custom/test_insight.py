from pathlib import Path

import numpy as np
import pytest

import jitloom as jt
from jitloom._engine.backends import device_named
from jitloom._engine.backends.base import Download
from jitloom._engine.backends.settings import SETTINGS


def test_profile_scope_reports_the_kernels_of_its_block(device):
    if device == "reference":
        pytest.skip("NumPy has no kernels")
    x = jt.array(np.ones(4096, np.float32))
    outside = x.sin()
    with jt.profile_scope(log_silent=1) as report:
        for _ in range(3):
            (x.exp() + x).sync()
        pending = x.cos()
    assert report[0][:4] == ["Name", "FileName", "Count", "TotalTime"]
    rows = {row[0]: dict(zip(report[0], row, strict=True)) for row in report[1:]}
    assert sorted(rows) == ["cos", "exp add"]
    row = rows["exp add"]
    assert row["Count"] == "3"
    assert 0 < int(row["MinTime"]) <= int(row["AvgTime"]) <= int(row["MaxTime"])
    assert int(row["Input"]) * int(row["TotalTime"]) / 1e9 == pytest.approx(3 * 4 * 4096, rel=0.01)
    assert "exp" in Path(row["FileName"]).read_text()
    assert int(report[1][3]) >= int(report[2][3])
    assert SETTINGS.observer is None
    del outside, pending


def test_the_profiler_stops_after_an_error_and_does_not_nest():
    with pytest.raises(RuntimeError, match="already running"), jt.profile_scope():
        jt.profile_scope().__enter__()
    assert not jt.flags.profiler_enable
    with pytest.raises(ValueError, match="sort_key"):
        jt.profiler.report("Size")


def test_messages_are_captured_by_verbosity(capsys):
    with jt.log_capture_scope(log_silent=1, log_vprefix="test_ins=1") as logs:
        jt.LOG.i("a", 1)
        jt.LOG.v("b")
        jt.LOG.vv("too verbose")
        jt.LOG.e("c")
    jt.LOG.v("too verbose")
    assert [(log["msg"], log["level"]) for log in logs] == [("a 1", "i"), ("b", "i"), ("c", "e")]
    assert logs[0]["name"] == "test_insight.py"
    assert [line[-1] for line in capsys.readouterr().err.splitlines()] == ["c"]
    with pytest.raises(RuntimeError, match="fatal 2"):
        jt.LOG.f("fatal", 2)


def test_capture_by_hand_and_logging_to_a_file(tmp_path):
    with jt.flag_scope(log_file=str(tmp_path / "log")):
        jt.LOG.log_capture_start()
        jt.LOG.w("inside")
        jt.LOG.log_capture_stop()
        jt.LOG.w("outside")
    assert [log["msg"] for log in jt.LOG.log_capture_read()] == ["inside"]
    assert jt.LOG.log_capture_read() == []
    assert len((tmp_path / "log").read_text().splitlines()) == 2


def test_verbose_logs_name_the_kernels():
    with jt.log_capture_scope(device="cpu", log_v=1, log_silent=1) as logs:
        jt.array(np.ones(4096, np.float32)).cos().sync()
    assert [log["msg"].split(" in ")[0] for log in logs] == ["Ran cos"]


def test_liveness_follows_what_is_held(device):
    def growth():
        return [jt.liveness_info()[name] - count for name, count in before.items()]

    jt.clean()
    before = jt.liveness_info()
    assert list(before) == ["hold_vars", "lived_vars", "lived_ops"]
    x = jt.array([1.0, 2.0])
    y = x.exp() * 2
    assert growth() == [2, 3, 2]
    assert jt.number_of_hold_vars() == before["hold_vars"] + 2
    y.sync().stop_grad()
    assert growth() == [2, 2, 0]
    del x, y
    assert growth() == [0, 0, 0]


def test_clean_graph_drops_only_unreachable_history(device):
    weight = jt.array([2.0])
    y = jt.array([0.0]).exp().exp().log().sync() * weight
    before = jt.number_of_lived_ops()
    jt.clean_graph()
    assert jt.number_of_lived_ops() <= before - 3
    assert jt.grad(y, weight).item() == pytest.approx(1)


def test_clean_forgets_the_vars_of_make_var():
    jt.make_var([2], init=jt.zeros)
    assert jt.find_vars()
    jt.clean()
    assert jt.find_vars() == []


def test_gc_returns_cached_memory_and_the_display_shows_it(device):
    pool = device_named(device).pool
    jt.array(np.zeros(1 << 16, np.float32))
    assert pool.idle_bytes >= 1 << 18
    jt.gc()
    with jt.log_capture_scope(log_silent=1) as logs:
        jt.display_memory_info()
    assert f"{pool.name}: {pool.used_bytes:,} bytes used, 0 cached" in logs[0]["msg"]


def test_fetch_passes_arrays_and_other_arguments(device):
    seen, x = [], jt.array([[1, 2], [3, 4]])
    jt.fetch(7, x.transpose() + 1, "text", lambda *args: seen.append(args))
    x += 10
    jt.cleanup()
    ((number, array, text),) = seen
    assert (number, array.tolist(), text) == (7, [[2, 4], [3, 5]], "text")
    assert [each.tolist() for each in jt.fetch_sync([x])] == [[[11, 12], [13, 14]]]
    with pytest.raises(TypeError, match="function"):
        jt.fetch(x)


def test_fetch_does_not_wait_and_keeps_its_order(monkeypatch):
    seen = []
    monkeypatch.setattr(Download, "ready", lambda reading: reading.result()[0] != 1)
    with jt.flag_scope(device="cpu"):
        for number in range(3):
            jt.fetch(jt.array([number]), lambda array: seen.append(array[0]))
        jt.sync_all()
        assert seen == [0]
        jt.sync_all(True)
    assert seen == [0, 1, 2]
