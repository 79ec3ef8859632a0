import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SCRIPT = Path("scripts", "process_replay.py")
RECORDED_TEST = """
import jitloom as jt

def test_it():
    for rows in (5, 6, 7):  # so that a plan has symbolic sizes
        x = jt.rand(rows, 40)
        assert (x[jt.argsort(x[:, 0])[0]] @ x.t()).exp().cumsum(1).sum().item() > 0
"""


@pytest.mark.parametrize(
    ("before", "after", "differs"),
    [
        ("kernel_0123456789abcdef(x)", "kernel_fedcba9876543210(x)", False),
        ("total += exp(x); total", "sum += exp(x); sum", False),
        ("exp(x)", "log(x)", True),
        ("a + b", "b + a", True),
        ("a + b", "c + c", True),
        ("a + a", "c + d", True),
        ("x * 2", "x * 3", True),
        ("x", "x; y", True),
    ],
)
def test_only_names_may_change(before, after, differs):
    compare = runpy.run_path(str(ROOT / SCRIPT))["compare"]
    other = {"other": "exp(log(x))"}
    different, _ = compare({"plan": before} | other, {"plan": after} | other)
    assert different == ["plan"] * differs


def test_a_change_of_the_generated_code_is_shown(tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    for folder in ("src", "scripts"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("*.pyc"))
    (tmp_path / "test_it.py").write_text(RECORDED_TEST)
    for command in ("init", "add .", "-c user.name=test -c user.email=test commit -m first"):
        run("git", *command.split()).check_returncode()
    run(sys.executable, SCRIPT, "record", "--no-benchmark", "test_it.py").check_returncode()

    same = run(sys.executable, SCRIPT, "diff", "HEAD")
    assert same.returncode == 0
    assert same.stdout.startswith("0 of ")
    assert "; 0 raise" in same.stdout

    for path in (tmp_path / "src").rglob("*.py"):
        path.write_text(path.read_text("utf-8").replace("__restrict__", ""), "utf-8")
    changed = run(sys.executable, SCRIPT, "diff", "HEAD")
    assert changed.returncode == 1
    assert "on cuda" in changed.stdout
    assert "__restrict__" in changed.stdout
