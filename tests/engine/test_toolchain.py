"""The compiler and the kernel cache, each seen from a fresh process."""

import importlib.util
import os
import subprocess
import sys

import pytest

from jitloom._engine.devices.cpu import toolchain
from jitloom._engine.errors import CompileError

SMALL = "import jitloom as jt; print((jt.array([1., 2.]) * 2).tolist(), jt.stats().compiles)"

TRAINING = """
import hashlib, numpy as np, jitloom as jt
from jitloom import nn
jt.seed(0)
features = [nn.Conv(3, 24, 3), nn.BatchNorm(24), nn.GELU(), nn.Flatten()]
model = nn.Sequential(features, nn.Linear(24 * 30 * 30, 7))
x, labels = jt.randn(16, 3, 32, 32), jt.array(np.arange(16) % 7)
loss = nn.cross_entropy_loss(model(x), labels)
grads = jt.grad(loss, [p for p in model.parameters() if p.requires_grad])
jt.sync(grads)
print(hashlib.sha256(b"".join(g.numpy().tobytes() for g in grads)).hexdigest(), loss.item())
"""


def start(code, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", code], env=os.environ | {k: str(v) for k, v in environment.items()},
        stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True,
    )  # fmt: skip


def finish(process):
    out, err = process.communicate(timeout=300)
    assert process.returncode == 0, err
    return out.strip()


def run(code, **environment):
    return finish(start(code, **environment))


def test_a_second_process_compiles_nothing(tmp_path):
    cache = tmp_path / "a cache, ünïcode"
    assert run(SMALL, JITLOOM_CACHE=cache) == "[2.0, 4.0] 2"
    assert run(SMALL, JITLOOM_CACHE=cache) == "[2.0, 4.0] 0"
    assert (cache / "kernels").stat().st_mode & 0o077 == 0


def test_processes_can_fill_one_cache_together(tmp_path):
    processes = [start(SMALL, JITLOOM_CACHE=tmp_path) for _ in range(4)]
    assert all(finish(process).startswith("[2.0, 4.0]") for process in processes)
    assert not list(tmp_path.rglob("*.partial"))


def test_a_damaged_cache_is_compiled_again(tmp_path):
    run(SMALL, JITLOOM_CACHE=tmp_path)
    for binary in tmp_path.rglob("*.bin"):
        binary.write_bytes(binary.read_bytes()[:1000])
    assert run(SMALL, JITLOOM_CACHE=tmp_path) == "[2.0, 4.0] 2"


def test_a_cache_that_cannot_be_written_warns_and_works(tmp_path):
    (tmp_path / "file").touch()
    out, err = start(SMALL, JITLOOM_CACHE=tmp_path / "file").communicate()
    assert out.startswith("[2.0, 4.0]")
    assert "JITLOOM_CACHE" in err


def test_importing_compiles_nothing_and_loads_nothing_heavy(tmp_path):
    heavy = {"torch", "tqdm", "PIL", "ml_dtypes", "safetensors", "cuda"}
    code = f"import sys; from jitloom import *; Var, nn; print({heavy} & set(sys.modules))"
    assert run(code, JITLOOM_CACHE=tmp_path, CC="/no/such/compiler") == "set()"
    assert not list(tmp_path.iterdir())


def test_any_number_of_threads_gives_the_same_bits():
    assert len({run(TRAINING, OMP_NUM_THREADS=threads) for threads in (1, 2, 5)}) == 1


def test_a_forked_child_can_run_threaded_kernels():
    code = """
import os, numpy as np, jitloom as jt
x = jt.array(np.ones(1 << 22, "f"))
(x * 2).sum().item()
if not os.fork():
    os._exit(int((x * 2).sum().item() != 1 << 23))
print(os.wait()[1])"""
    assert run(code, OMP_NUM_THREADS=2) == "0"


@pytest.mark.skipif(not importlib.util.find_spec("ziglang"), reason="the cc extra is not installed")
def test_without_a_system_compiler_ziglang_is_used():
    loss = float(run(TRAINING, PATH="", CC="").split()[1])
    assert loss == pytest.approx(float(run(TRAINING).split()[1]), rel=1e-5)


def test_without_any_compiler_one_message_says_how_to_get_one(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(CompileError, match="pip install ziglang"):
        toolchain.find_compiler()


@pytest.mark.parametrize(("compiler", "words"), [("/no/cc", "not found"), ("false", "status 1")])
def test_a_broken_compiler_is_named(compiler, words, tmp_path):
    _, err = start(SMALL, JITLOOM_CACHE=tmp_path, CC=compiler).communicate()
    assert "CompileError" in err
    assert compiler in err
    assert words in err


def test_a_slow_compile_shows_progress_on_a_terminal_only(tmp_path):
    slow = tmp_path / "slow-cc"
    slow.write_text(f'#!/bin/sh\nsleep 1.5\nexec {toolchain.find_compiler()[0]} "$@"\n')
    slow.chmod(0o755)
    assert start(SMALL, JITLOOM_CACHE=tmp_path / "a", CC=slow).communicate()[1] == ""
    sized = f"import termios; termios.tcsetwinsize(2, (24, 80)); {SMALL}"
    on_terminal = f"import pty, sys; pty.spawn([sys.executable, '-c', {sized!r}])"
    shown = run(on_terminal, JITLOOM_CACHE=tmp_path / "b", CC=slow)
    assert "jitloom: compiling" in shown


LONG_PROGRAM = """
import jitloom as jt
from jitloom._engine.devices.cpu import device

planned = []
compile_graph = device.compile_graph
device.compile_graph = lambda *args: planned.append(1) or compile_graph(*args)
x, weight = jt.array([[0.5] * 100] * 20), jt.array([[0.01] * 100] * 100)
for last in (1, 1, 1, 99):
    y = x
    for _ in range(60):
        y = (y @ weight).tanh()
    try:
        print(y[jt.array([last])].sum().item())
    except IndexError as error:
        print(error)
print(len(planned))
"""


def test_a_second_process_takes_a_large_plan_from_disk(tmp_path):
    def run(**settings):
        environment = os.environ | {"JITLOOM_CACHE": str(tmp_path), "OMP_NUM_THREADS": "1"}
        command = [sys.executable, "-c", LONG_PROGRAM]
        return subprocess.check_output(command, env=environment | settings, text=True).splitlines()

    first, second, other_threads = run(), run(), run(OMP_NUM_THREADS="3")
    assert "99 is out of range" in first[3]
    assert first[:-1] == second[:-1] == other_threads[:-1]
    assert [lines[-1] for lines in (first, second, other_threads)] == ["1", "0", "1"]
