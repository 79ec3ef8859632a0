"""Lazy flushes, replays and saved graphs are expanded, planned and launched by one `Executable`."""

from contextlib import contextmanager

import numpy as np
import pytest

import jitloom as jt
from jitloom._engine.backends import device_named
from jitloom._engine.counters import COUNTERS
from jitloom._engine.ir.composite import composite
from jitloom._engine.ir.dtypes import FLOAT32
from jitloom._engine.ir.node import ArrayType
from jitloom._engine.ir.sizes import SizeCache
from jitloom._engine.runtime.executable import (
    OBSERVERS,
    CallGraph,
    CallNode,
    Executable,
    OutputTypeError,
    Use,
)


@composite
def scaled(x, factor):
    return x * factor


def chain(factors, output_types=()):
    def graph_at(sizes):
        operands = [[Use(n - 1), factor] for n, factor in enumerate(factors)]
        calls = {n: CallNode(scaled, (), each, output_types) for n, each in enumerate(operands)}
        return CallGraph([ArrayType(sizes, FLOAT32)], calls, [Use(len(factors) - 1)])

    return Executable(graph_at, device_named("reference"), SizeCache(4))


def run(executable, size):
    device, outputs = executable.device, []
    bound = executable.plan([size], ((0,),), ())
    bound.load()
    bound.launch([device.upload(np.ones(size), FLOAT32)], outputs.extend, [], [])
    return device.read(outputs[0], FLOAT32, size).copy()


def test_a_size_that_changes_becomes_a_symbol():
    executable, before = chain([2, 3]), COUNTERS.plans
    for size in (4, 5, 6, 7):
        assert run(executable, size).tolist() == [6] * size
    assert COUNTERS.plans - before == 2


def test_calls_are_traced_once_for_each_signature():
    before = COUNTERS.traces
    assert np.signbit(run(chain([2, 2, 0.0, -0.0]), 3)).all()
    assert COUNTERS.traces - before == 3


def test_output_types_are_verified_at_each_size():
    executable = chain([2], [ArrayType([3], FLOAT32)])
    assert run(executable, 3).tolist() == [2] * 3
    with pytest.raises(OutputTypeError, match="scaled"):
        run(executable, 4)


def test_a_flush_a_replay_and_a_saved_graph_run_the_same_kernels(tmp_path, monkeypatch):
    def function(x, y):
        return (x * y).exp().sum(1)

    x, y = (jt.rand(3, 5).stop_grad().sync() for _ in range(2))
    jt.jit.save(function, tmp_path / "f.jit", [jt.InputSpec([3, 5])] * 2)
    runs = []

    @contextmanager
    def observer(run):
        runs.append([kernel.source for kernel in run.plan.kernels])
        yield

    monkeypatch.setattr(OBSERVERS, "of_runs", [observer])
    for each in (
        function,
        jt.to_static(function, full_graph=True),
        jt.jit.load(tmp_path / "f.jit"),
    ):
        each(x, y).sync()
    assert len(runs) == 3
    assert runs[0] == runs[1] == runs[2]
