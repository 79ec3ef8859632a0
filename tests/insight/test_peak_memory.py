import sys

import numpy as np
import pytest

import jitloom as jt
from jitloom._engine.runtime.executable import OBSERVERS
from jitloom.insight import profile_memory

MIB = 1 << 20


def here():
    return f"{__file__}:{sys._getframe(1).f_lineno}"


def mebibytes(count):
    return np.ones((count * 512, 512), np.float32)


def by_line(measured):
    own = (each for each in measured.lines if each.line.startswith(__file__))
    return {each.line: (each.held_bytes, each.temporary_bytes) for each in own}


def test_the_peak_is_split_among_the_lines_whose_arrays_were_alive(device):
    x, before = jt.array(mebibytes(1)), here()
    with jt.no_grad(), profile_memory() as measured:
        (x + 1).sync()  # gone by the peak
        big, upload = jt.array(mebibytes(4)), here()
        doubled, product = (big * 2).sync(), here()
        del big, doubled
        (x + 1).sync()
    assert by_line(measured) == {before: (MIB, 0), upload: (4 * MIB, 0), product: (4 * MIB, 0)}
    assert measured.peak_bytes >= sum(each.nbytes for each in measured.lines) >= 9 * MIB
    assert "doubled, product = (big * 2).sync(), here()" in measured.table(limit=None)
    assert "more)" in measured.table(limit=1)
    assert OBSERVERS.of_runs == []


def test_only_the_temporaries_that_coexist_are_counted():
    with jt.flag_scope(device="cpu", no_grad=1):
        x = jt.array(mebibytes(1))
        with profile_memory() as measured:
            first, early = x.cumsum(1), here()
            second, late = jt.concat([x, x + first.sum(), x]).cumsum(1), here()
            total = second.sum()
            del first, second
    found = by_line(measured)
    assert found[late] == (0, 6 * MIB)  # the joined array and its running sum
    assert found.get(early, (0, 0)) == (0, 0)
    assert total.item() > 0


def test_an_array_that_is_written_over_counts_once():
    with jt.flag_scope(device="cpu", no_grad=1):
        x = jt.array(mebibytes(2))
        with profile_memory() as measured:
            x, line = x * 2, here()
            _ = jt.array(mebibytes(1))
    assert sorted(by_line(measured).values()) == [(MIB, 0), (2 * MIB, 0)]
    assert line in by_line(measured)


def test_jittors_flag_records_the_same_peak(device):
    with jt.flag_scope(profile_memory_enable=1):
        (jt.array(mebibytes(3)) * 2).sync()
    assert "(jt.array(mebibytes(3)) * 2).sync()" in jt.get_max_memory_info()
    with jt.log_capture_scope(log_silent=1) as logs:
        jt.display_max_memory_info()
    assert logs[0]["msg"] == jt.get_max_memory_info()
    assert OBSERVERS.of_runs == []


def test_mem_info_counts_what_is_held():
    with jt.flag_scope(device="cpu"):
        jt.gc()
        before = jt.get_mem_info()
        _ = jt.array(mebibytes(2))
        assert jt.get_mem_info().total_cpu_used - before.total_cpu_used == pytest.approx(2 * MIB)
    assert before.total_cpu_ram > 1 << 28
