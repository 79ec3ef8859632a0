import gzip
import itertools
import json
import sys

import pytest
from differential import agree

import jitloom.torch as torch
from jitloom import stats
from jitloom.torch.profiler import profile, record_function, schedule, tensorboard_trace_handler


def test_blocks_are_charged_with_the_kernels_that_they_record(device, tmp_path):
    x = torch.ones(8, 16)
    options = {"record_shapes": True, "with_stack": True, "with_flops": True}
    with profile(profile_memory=True, **options) as measured, record_function("outer"):
        with record_function("inner"):
            y = x @ x.T
        z = y.exp()
    assert z.shape == (8, 8)
    rows = {row.key: row for row in measured.key_averages(group_by_input_shape=True)}
    outer, inner, product = rows["outer"], rows["inner"], rows["matmul"]
    assert outer.cpu_time_total > inner.cpu_time_total > inner.self_cpu_time_total * 0.999
    assert measured.events().self_cpu_time_total == pytest.approx(outer.cpu_time_total)
    memory = [row.cpu_memory_usage + row.device_memory_usage for row in (outer, inner)]
    assert memory[0] - memory[1] == z.nbytes
    assert (product.flops, product.input_shapes) == (2 * 8 * 8 * 16, [[8, 16], [16, 8]])
    table = measured.key_averages().table(sort_by="cpu_time_total", row_limit=2)
    assert [line.split()[-1] for line in table.splitlines()[1:-1]] == ["outer", "inner"]
    measured.export_stacks(tmp_path / "stacks")
    assert "test_profiler.py:" in (tmp_path / "stacks").read_text()


def test_a_schedule_is_pytorchs():
    def snippet(torch):
        names = "wait", "warmup", "repeat", "skip_first", "skip_first_wait"
        schedules = [
            torch.profiler.schedule(active=2, **dict(zip(names, counts, strict=True)))
            for counts in itertools.product((0, 2), repeat=5)
        ]
        return [[each(step).name for step in range(16)] for each in schedules]

    agree(snippet)


def test_each_cycle_is_handed_over(tmp_path, on_reference):
    handler = tensorboard_trace_handler(tmp_path, use_gzip=True)
    with profile(schedule=schedule(wait=1, warmup=1, active=2), on_trace_ready=handler) as measured:
        measured.add_metadata("run", "first")
        for _ in range(9):
            measured.step()
    traces = [json.loads(gzip.decompress(path.read_bytes())) for path in sorted(tmp_path.iterdir())]
    assert [[event["name"] for event in trace["traceEvents"]] for trace in traces] == [
        ["ProfilerStep#2", "ProfilerStep#3"],
        ["ProfilerStep#6", "ProfilerStep#7"],
    ]
    assert traces[0]["run"] == "first"
    assert [(row.key, row.count) for row in measured.key_averages()] == [("ProfilerStep*", 2)]


def test_a_label_costs_no_flush_without_a_profiler_even_after_a_failed_one(on_reference):
    with pytest.raises(ZeroDivisionError), profile():
        _ = 1 / 0
    before = stats().flushes
    with record_function("block"):
        y = torch.ones(3).exp()
    assert (stats().flushes, y.shape) == (before, (3,))


def test_a_label_is_captured(on_reference):
    @torch.compile(fullgraph=True)
    def doubled(x):
        with record_function("block"):
            return x * 2

    with torch.autograd.profiler.profile() as measured:
        assert doubled(torch.ones(2)).tolist() == [2, 2]
    assert "block" not in [event.name for event in measured.function_events]


def test_what_cannot_be_reported_raises():
    with pytest.raises(RuntimeError, match="not finished"):
        profile().key_averages()
    with profile() as measured:
        pass
    with pytest.raises(ValueError, match="no figure 'speed'"):
        measured.key_averages().table(sort_by="speed")


def test_tensorboard_is_an_import_error_where_it_is_not_installed(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(ImportError, match="pip install tensorboard"):
        from jitloom.torch.utils.tensorboard import SummaryWriter  # noqa: F401, PLC0415
