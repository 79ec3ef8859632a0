"""The fuzzer's quick mode, and proof that it sees what it looks for."""

from pathlib import Path

import pytest
from fuzzing import families
from fuzzing.rounds import outcomes
from fuzzing.setups import SETUPS
from processes import start

import jitloom as jt
import jitloom.torch


def failures(family, seeds, cases):
    reports = [report for seed in seeds for report in family(seed, cases)]
    assert len(reports) >= len(seeds)
    return "\n\n".join(filter(None, reports))


@pytest.mark.parametrize("first", range(0, 40, 20))
def test_programs_on_the_reference_device(first):
    with jt.flag_scope(device="reference"):
        assert not failures(families.tensors, range(first, first + 20), cases=2)


@pytest.mark.parametrize(
    ("family", "cases"),
    [(families.static, 3), (families.step, 2), (families.saved, 2), (families.onnx, 2)],
)
def test_static_programs_on_the_reference_device(family, cases):
    with jt.flag_scope(device="reference"):
        assert not failures(family, range(60, 75), cases)


def test_exported_libraries():
    with jt.flag_scope(device="reference"):
        assert not failures(families.native, [60, 61], cases=1)


def test_transformed_programs_on_the_reference_device():
    with jt.flag_scope(device="reference"):
        assert not failures(families.transforms, [0, 2, 3, 7, 10113, 10244, 10398], cases=1)


@pytest.mark.parametrize("seed", range(100, 104))
@pytest.mark.parametrize("family", [families.tensors, families.static])
def test_compiled_programs_as_sizes_change(family, seed, device):
    assert not failures(family, [seed + 4 * (family is families.static)], cases=4)


@pytest.mark.parametrize("seed", range(3))
def test_large_programs_give_the_same_bits_on_any_threads_packed_or_not(seed):
    assert not failures(families.large, [seed], cases=1)


def test_a_planted_fault_is_found_and_shrunk(monkeypatch):
    monkeypatch.setattr(jitloom.torch.Tensor, "flip", lambda x, axis: x.clone())
    with jt.flag_scope(device="reference"):
        reports = (report for seed in range(200) for report in families.tensors(seed, 1))
        report = next(filter(None, reports))
    assert report.startswith("Value")
    assert ".flip(" in report
    assert report.count(" = ") <= 3, report


@pytest.mark.parametrize(
    ("mistake", "result"),
    [
        (("EACH_LANE(count) p[l]", "EACH_LANE(LANES) p[l]"), "x * 2"),
        (("EACH_LANE(count) p[l]", "EACH_LANE(LANES) p[l]"), "(x * 2).stop_fuse().sum()"),
        (("if (m[l]) v[l] = p[l]", "v[l] = p[l]"), "x.sum()"),
    ],
    ids=["writing past a result", "writing past a temporary", "reading past an input"],
)
def test_the_sanitizers_see_one_element_too_many(mistake, result, tmp_path):
    environment = SETUPS["sanitized"].environment() or pytest.skip("needs GCC with libasan")
    code = f"""
import sys; sys.path.append({str(Path(__file__).parents[1])!r})
from fuzzing.setups import SETUPS, jt, toolchain
SETUPS["sanitized"].take()
honest = toolchain.CBuilder.compile
toolchain.CBuilder.compile = lambda self, unit: honest(self, unit.replace(*{mistake!r}))
x = jt.array([1.0] * 7)
({result}).sync()"""
    _, printed = start(code, JITLOOM_CACHE=tmp_path, **environment).communicate()
    assert "ERROR: AddressSanitizer" in printed


@pytest.mark.slow
@pytest.mark.parametrize(("family", "programs"), [("tensors", 10), ("large", 8), ("meta", 5)])
@pytest.mark.parametrize("setup", ["sanitized", "16-lanes-O0", "clang"])
def test_other_compilers_and_widths(setup, family, programs):
    if SETUPS[setup].environment() is None:
        pytest.skip(f"this machine lacks what {setup} needs")
    found = list(outcomes(setup, family, range(programs), cases=2))
    assert [each.report for each in found] == [None] * programs
