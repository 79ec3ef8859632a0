import json
import sys
import threading

import numpy as np
import pytest

import jitloom as jt
from jitloom._engine.backends.settings import SETTINGS
from jitloom._engine.runtime.executable import OBSERVERS
from jitloom.insight import profile


@pytest.fixture(autouse=True)
def _compiled(device):
    if device == "reference":
        pytest.skip("NumPy has no kernels")


def here():
    return f"{__file__}:{sys._getframe(1).f_lineno}"


def ones(*shape):
    return jt.array(np.ones(shape, np.float32))


def test_one_plan_is_charged_to_each_line_that_uses_it():
    x = ones(4096)
    with profile() as measured:
        for _ in range(3):
            _, first = (x.exp() + x).sync(), here()
        _, second = (x.exp() + x).sync(), here()
    assert {k.line: k.count for k in measured.kernels} == {first: 3, second: 1}
    kernel = next(k for k in measured.kernels if k.line == first)
    assert (kernel.ops, kernel.signature) == (["exp", "add"], "add [4096] [4096]")
    assert (kernel.bytes_read, kernel.bytes_written) == (3 * 4 * 4096, 3 * 4 * 4096)
    assert kernel.operations == 3 * 2 * 4096
    assert 0 < kernel.fastest <= kernel.nanoseconds / 3 <= kernel.slowest


def test_products_that_share_a_routine_are_kept_apart_by_size():
    with profile() as measured:
        for size in (48, 96):
            (ones(size, 40) @ ones(40, 32)).sync()
    counts = sorted(k.operations for k in measured.kernels if k.operations)
    assert counts == [2 * 48 * 40 * 32, 2 * 96 * 40 * 32]


def test_a_gradient_is_charged_to_the_forward_line():
    x = ones(4096)
    y, line = x.sin(), here()
    loss = y.sum()
    with profile() as measured:
        grad = jt.grad(loss, x)  # only held, so it is computed as the block ends
    assert [(k.op, k.line) for k in measured.kernels] == [("sin.grad", line)]
    del grad


def test_custom_code_is_charged_to_its_call(device):
    x = ones(4)
    with jt.flag_scope(device="cpu"), profile() as measured:
        _, line = jt.code([4], "float32", [x], cpu_src="@out(0) = @in0(0);"), here()
    assert [kernel.line for kernel in measured.kernels] == [line]


def test_the_tables_add_up():
    x = ones(4096)
    with profile() as measured:
        (x.exp() + x).sync(), x.cos().sync()
        x.cos().sync()

    def rows(**arguments):
        return [row.split() for row in measured.table(**arguments).splitlines()[2:]]

    assert str(measured).startswith("3 kernel calls took ")
    assert [row[2] for row in rows()] == ["1", "1", "1"]
    assert sorted((row[2], row[6]) for row in rows(by="op")) == [("1", "add"), ("2", "cos")]
    assert ("1", "x.cos().sync()") in [(row[2], row[7]) for row in rows(by="line")]
    assert rows(limit=1)[1][6:] == ["(2", "more)"]
    assert sum(float(row[1]) for row in rows(limit=1)) == pytest.approx(100, abs=0.2)
    slowest = measured.kernels[0]
    assert float(rows()[0][5]) == pytest.approx(8 * 4096 / slowest.nanoseconds, abs=0.06)
    with pytest.raises(ValueError, match="kernel, line, op"):
        measured.table(by="size")
    with pytest.raises(ValueError, match="limit"):
        measured.table(limit=-1)


def test_the_trace_has_a_slice_for_each_launch_on_its_thread(tmp_path):
    x = ones(4096)
    with profile() as measured:
        _, line = (x.exp() + x).sync(), here()
        x.cos().sync()
        worker = threading.Thread(target=lambda: x.cos().sync(), name="worker")
        worker.start()
        worker.join()
    measured.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    first, second, third = slices = [event for event in events if event["ph"] == "X"]
    assert [event["name"] for event in slices] == ["add", "cos", "cos"]
    assert first["args"]["line"] == line
    assert 0 == first["ts"] < first["dur"] <= second["ts"] < third["ts"]
    assert tracks[first["tid"]] != tracks[third["tid"]] == "Kernels of worker"
    total = sum(kernel.nanoseconds for kernel in measured.kernels)
    assert sum(event["dur"] for event in slices) == pytest.approx(total / 1e3)


def test_profiles_nest_and_leave_nothing_behind():
    x = ones(4096)

    def failing():
        with profile() as inner:
            x.cos().sync()
            raise KeyError(inner)

    with profile() as outer:
        with pytest.raises(KeyError) as error:
            failing()
        x.cos().sync()
    assert [len(each.kernels) for each in (error.value.args[0], outer)] == [1, 2]
    assert (SETTINGS.observer, OBSERVERS.of_runs) == (None, [])


def test_a_mark_sums_the_kernels_of_its_block():
    x = ones(4096)
    with jt.profile_scope(log_silent=1) as report:
        x.cos().sync()
        with jt.profile_mark("two"):
            (x.exp() + x).sync(), (x.exp() + x).sync()
    times = {}
    for name, _, _, total, *_ in report[1:]:
        times[name] = times.get(name, 0) + int(total)
    assert times["Marks: two"] == times["exp add"]


def test_the_summary_warns_of_planning_only_while_there_is_some():
    x, summaries = ones(2, 1, 3, 1, 5, 7), []  # of a rank that no cached plan has
    for _ in range(2):
        with profile() as measured:
            x.cos().sync()
        summaries.append(str(measured).splitlines()[0])
    assert "include 1 plan" in summaries[0]
    assert summaries[1].endswith(" ms.")
