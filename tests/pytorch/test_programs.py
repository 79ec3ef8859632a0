"""Whole programs, run unchanged on PyTorch and on jitloom."""

import re
import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest

pytest.importorskip("torch")

HERE = Path(__file__).parent


def python(*arguments):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (
            "char_gpt",
            "--steps 30 --batch 4 --length 16 --width 16 --layers 1 --sample 0 --rate 0.02",
        ),
        ("lstm_lm", "--epochs 2 --batch 8 --length 4 --width 16 --vocabulary 50 --rate 0.02"),
    ],
    ids=["gpt", "lstm"],
)
def test_an_example_follows_pytorchs_loss_curve(name, options, tmp_path, monkeypatch, capsys):
    def on_pytorch(*arguments):
        monkeypatch.setattr(sys, "argv", [*map(str, arguments)])
        runpy.run_path(sys.argv[0], run_name="__main__")
        return capsys.readouterr().out

    text, weights = tmp_path / "text", tmp_path / "weights.pt"
    text.write_text(topics["assignment"][:3000])
    script = HERE.parents[1] / "examples" / f"pytorch_{name}.py"
    arguments = script, *options.split(), "--text", text, "--dropout", 0, "--every", 1
    on_pytorch(*arguments, "--rate", 0, "--save", weights)
    expected, found = (
        np.float64(re.findall(r": \w+ (\d+\.\d+)", run(*arguments, "--load", weights)))
        for run in (on_pytorch, partial(python, "-m", "jitloom", "run", "--as", "torch"))
    )
    assert len(expected) >= 25
    assert expected[-4:-1].mean() < 0.9 * expected[0]
    np.testing.assert_allclose(found, expected, rtol=1e-3)
