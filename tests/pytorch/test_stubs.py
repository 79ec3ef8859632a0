"""What type checkers and editors know of the PyTorch front end."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROGRAM = """
from typing import assert_type
import jitloom.torch as torch
from jitloom.torch import Tensor

x = torch.zeros(2, 3, dtype=torch.float32, device="cpu")
assert_type(x.sum(dim=1, keepdim=True), Tensor)
assert_type(x.add_(x, alpha=2), Tensor)
assert_type(2 * x + x @ x.T, Tensor)
assert_type(x == x, Tensor)
assert_type(x[0].float().exp(), Tensor)
assert_type(torch.sum(x, 0, out=x), Tensor)
assert_type(torch.topk(x, 1, out=(x, x)).values, Tensor)
assert_type(torch.reshape(x, (6,)).view(2, 3), Tensor)
assert_type(torch.pow(2, x), Tensor)
assert_type(torch.linalg.inv(x).inverse(), Tensor)
assert_type(x.size(), torch.Size)
assert_type(x.size(0) + x.numel(), int)
x.sum(dims=1)  # call-arg
x.add_()  # call-arg
x.softmax("last")  # arg-type
x.unfold(0, 1)  # call-arg
torch.cat(x.ndim)  # arg-type
x.no_such_method()  # attr-defined
torch.no_such_function(x)  # attr-defined
"""


def test_the_stubs_are_current():
    stubs = runpy.run_path(str(ROOT / "scripts/torch_stubs.py"))["STUBS"]
    for path, generate in stubs.items():
        assert path.read_text("utf-8") == generate(), "Run scripts/torch_stubs.py."


@pytest.mark.slow
def test_a_type_checker_knows_the_ops(tmp_path, monkeypatch):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    monkeypatch.setenv("MYPYPATH", str(ROOT / "src"))
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", program]
    report = subprocess.run(command, capture_output=True, text=True, cwd=ROOT).stdout
    found = re.findall(r"program.py:(\d+): error: .*\[(.+)\]", report)
    lines = enumerate(PROGRAM.splitlines(), 1)
    assert found == [(str(n), line.partition("# ")[2]) for n, line in lines if "#" in line]
