"""The compiler, seen from a fresh process."""

import importlib.util
import sys

import pytest
from processes import run, script, start

from jitloom._engine.backends.cpu import toolchain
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
lstm = nn.LSTM(32, 48)
loss = loss + lstm(x[:, 0].transpose(0, 1))[0].mean()
grads = jt.grad(loss, [p for p in model.parameters() + lstm.parameters() if p.requires_grad])
jt.sync(grads)
print(hashlib.sha256(b"".join(g.numpy().tobytes() for g in grads)).hexdigest(), loss.item())
"""


def test_importing_compiles_nothing_and_loads_nothing_heavy(tmp_path):
    heavy = {"torch", "tqdm", "PIL", "ml_dtypes", "safetensors", "cuda"}
    code = f"import sys; from jitloom import *; Var, nn; print({heavy} & set(sys.modules))"
    assert run(code, JITLOOM_CACHE=tmp_path, CC="/no/such/compiler") == "set()"
    assert not list(tmp_path.iterdir())


def test_any_number_of_threads_gives_the_same_bits_in_every_run():
    settings = [{"OMP_NUM_THREADS": n, "PYTHONHASHSEED": n} for n in (1, 2, 5)]
    assert len({run(TRAINING, **each) for each in settings}) == 1


def test_lapack_gives_the_same_bits_on_any_number_of_threads():
    code = """
import hashlib, numpy as np, jitloom.torch as torch
from jitloom.torch import linalg
torch.manual_seed(0)
a = torch.tensor(np.random.default_rng(0).standard_normal((400, 400), dtype="float32"))
results = linalg.inv(a), *linalg.eigh(a), *linalg.svd(a), torch.nn.init.orthogonal_(a.double())
print(hashlib.sha256(b"".join(x.numpy().tobytes() for x in results)).hexdigest())"""
    assert run(code, OMP_NUM_THREADS=1) == run(code, OMP_NUM_THREADS=2)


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


@pytest.mark.parametrize(
    ("compiler", "words"), [("/no/cc", "not found"), ("false", "status 1"), ("true", "status 0")]
)
def test_a_broken_compiler_is_named(compiler, words, tmp_path):
    _, err = start(SMALL, JITLOOM_CACHE=tmp_path, CC=compiler).communicate()
    assert "CompileError" in err
    assert compiler in err
    assert words in err


@pytest.mark.parametrize(
    "failure", ["kill -SEGV $$", 'for last; do :; done; echo nonsense > "$last"; exit 0']
)
def test_what_a_broken_compiler_left_pending_is_computed_once_it_works(failure, tmp_path):
    mended, real = tmp_path / "mended", toolchain.find_compiler()[0]
    compiler = script(tmp_path / "cc", f'[ -e "{mended}" ] && exec {real} "$@"\n{failure}')
    code = f"""
import jitloom as jt
y = jt.array([1., 2.]) * 2
try:
    y.sync()
except jt.CompileError as error:
    print({str(compiler)!r} in str(error))
open({str(mended)!r}, "w").close()
print(y.tolist())"""
    assert run(code, JITLOOM_CACHE=tmp_path, CC=compiler).splitlines() == ["True", "[2.0, 4.0]"]


def test_a_slow_compile_shows_progress_on_a_terminal_only(tmp_path):
    slow = script(tmp_path / "slow-cc", f'sleep 1.5; exec {toolchain.find_compiler()[0]} "$@"')
    assert start(SMALL, JITLOOM_CACHE=tmp_path / "a", CC=slow).communicate()[1] == ""
    sized = f"import termios; termios.tcsetwinsize(2, (24, 80)); {SMALL}"
    on_terminal = f"import pty, sys; pty.spawn([sys.executable, '-c', {sized!r}])"
    shown = run(on_terminal, JITLOOM_CACHE=tmp_path / "b", CC=slow)
    assert "jitloom: compiling" in shown
