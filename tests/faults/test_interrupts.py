"""Ctrl-C raises KeyboardInterrupt at once and loses nothing; neither does kill -9 lose a file.

The work that is interrupted would take hours, so no test depends on the speed of the machine.
"""

import signal

import numpy as np
import pytest
from processes import run, script, start

import jitloom as jt
from jitloom._engine.backends.host import find_compiler

PRESSING = """
import os, signal, threading, time, numpy as np, jitloom as jt
from jitloom import nn
from jitloom._engine.backends.cpu.runner import BACKGROUND

signal.signal(signal.SIGINT, signal.default_int_handler)

def interrupted(work, is_under_way, delay=0):
    pressed = []
    def press():
        while not is_under_way():
            time.sleep(0.001)
        time.sleep(delay)
        pressed.append(time.monotonic())
        os.kill(os.getpid(), signal.SIGINT)
    threading.Thread(target=press, daemon=True).start()
    try:
        work()
    except KeyboardInterrupt:
        return time.monotonic() - pressed[0] < 2

def flushing():
    before = jt.stats().flushes
    return lambda: jt.stats().flushes > before
"""


@pytest.mark.parametrize(("threads", "delay"), [(1, 0.05), (3, 0.05), (1, 0.6), (3, 0.6)])
def test_one_endless_kernel_is_cancelled(threads, delay):
    code = f"""{PRESSING}
x = jt.array(np.linspace(0, 1, 1 << 23, dtype="f"))
bystander, endless = x * 2, (x[:, None] - x[None]).abs().sum(1)
print(interrupted(endless.sync, flushing(), {delay}), bystander[-1].item())"""
    assert run(code, OMP_NUM_THREADS=threads) == "True 2.0"


def test_an_endless_loop_is_cancelled_whether_it_is_sharded_or_not():
    code = f"""{PRESSING}
for rows in (1, 16):
    endless, _ = jt.scan(lambda h, _: (h.cos(), None), jt.ones(rows, 4), length=1 << 40)
    print(interrupted(endless.sync, flushing(), 0.3), end=" ")
    del endless
    print(jt.array([1.0]).exp().log().round().item())"""
    assert run(code, OMP_NUM_THREADS=2).split() == ["True", "1.0"] * 2


def test_a_program_ends_at_once_although_its_kernel_cannot_be_divided():
    code = f"""{PRESSING}
x = jt.array([1.0, 2.0, 3.0])
endless = x.reindex([1 << 44], ["i0*i0%3"]).reindex_reduce("add", [3], ["i0*i0%2"])
print(interrupted(endless.sync, flushing(), 0.1))"""
    assert run(code) == "True"


def test_a_loop_that_is_interrupted_between_its_regions_loses_nothing():
    code = f"""{PRESSING}
def pending():
    y = jt.array(np.linspace(0, 1, 1 << 21)).stop_grad().float64().sync()
    for _ in range(600):
        y = y + y.sin() / 1000
    return y

expected, y = pending().numpy(), pending()
print(interrupted(y.sync, flushing()), np.allclose(y.numpy(), expected, rtol=1e-12, atol=0))"""
    assert run(code) == "True True"


@pytest.mark.parametrize("threads", [1, 3])
def test_a_flush_that_is_overwriting_its_input_ends_in_the_background(threads):
    code = f"""{PRESSING}
from jitloom._engine.runtime import regions
regions.QUICK_CALLS = regions.MAX_CALLS  # one plan for the whole loop

def pending():
    y = jt.array(np.linspace(0, 1, 1 << 21)).stop_grad().float64().sync()
    for _ in range(600):
        y = (y + y.sin() / 1000).stop_fuse()
    return y

expected, y = pending().numpy(), pending()
print(interrupted(y.sync, flushing(), 0.05), not BACKGROUND.run._progress.is_cancelled)
print(np.array_equal(y.numpy(), expected), (y * 0 + 1).max().item())"""
    assert run(code, OMP_NUM_THREADS=threads).split() == ["True", "True", "True", "1.0"]


JITTOR_STEP = """
parameters = [jt.array(np.zeros(3 + n, "f")) for n in range(12)]
optimizer = jt.nn.SGD(parameters, 1.0)
def step():
    optimizer.step(sum(p.sum() for p in parameters))
"""
PYTORCH_STEP = """
import jitloom.torch as torch
parameters = [torch.zeros(3 + n, requires_grad=True) for n in range(12)]
optimizer = torch.optim.SGD(parameters, 1.0)
def step():
    sum(p.sum() for p in parameters).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.parametrize(
    "training",
    [JITTOR_STEP, f"{JITTOR_STEP}step = jt.to_static(step, full_graph=True)", PYTORCH_STEP],
    ids=["lazy", "static", "PyTorch's"],
)
def test_a_step_that_is_interrupted_anywhere_is_whole_or_undone(training, tmp_path):
    """SGD on the sum of the parameters lowers each by one, so they must always agree."""
    code = f"""
import random, signal, sys, numpy as np, jitloom as jt

signal.signal(signal.SIGALRM, signal.default_int_handler)
sys.unraisablehook = lambda _: None
{training}
for _ in range(3):
    step()
random.seed(0)
for attempt in range(400):
    try:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 3e-3))
        while signal.getitimer(signal.ITIMER_REAL)[0]:
            step()
        step()
        print("lost")
    except KeyboardInterrupt:
        optimizer.zero_grad()
    seen = set().union(*(p.tolist() for p in parameters))
    assert len(seen) == 1, (attempt, seen)
print(seen.pop() < -3)"""
    (program := tmp_path / "train.py").write_text(code)  # to_static reads its source
    *lost, has_moved = run(f"import runpy; runpy.run_path({str(program)!r})").split()
    assert has_moved == "True"
    assert len(lost) < 8  # Python drops an interrupt that arrives in a weak reference's callback


def test_a_compile_is_interrupted_and_done_later(tmp_path):
    began, released = tmp_path / "began", tmp_path / "released"
    waits = f'touch "{began}"; until [ -e "{released}" ]; do sleep 0.05; done'
    compiler = script(tmp_path / "cc", f'{waits}\nexec {find_compiler()[0]} "$@"')
    code = f"""{PRESSING}
y = jt.array([1.0, 2.0]) * 2
try:
    print(interrupted(y.sync, lambda: os.path.exists({str(began)!r})))
finally:
    open({str(released)!r}, "w").close()
print(y.tolist())"""
    assert run(code, JITLOOM_CACHE=tmp_path, CC=compiler).splitlines() == ["True", "[2.0, 4.0]"]


@pytest.mark.parametrize(
    "loader",
    [
        "from jitloom.dataset import Dataset\n"
        "class Items(Stuck, Dataset): pass\n"
        "loader = Items().set_attrs(total_len=4, batch_size=2, num_workers=2)",
        "from jitloom.torch.utils.data import DataLoader\n"
        "loader = DataLoader(Stuck(), batch_size=2, num_workers=2)",
    ],
    ids=["Dataset", "DataLoader"],
)
def test_a_loader_is_interrupted_and_starts_again(loader, tmp_path):
    code = f"""{PRESSING}
began = {str(tmp_path / "began")!r}
class Stuck:
    hours = 1
    def __len__(self):
        return 4
    def __getitem__(self, n):
        open(began, "w").close()
        time.sleep(3600 * self.hours)
        return np.float32(n)
{loader}
print(interrupted(lambda: list(loader), lambda: os.path.exists(began)))
Stuck.hours = 0
print(sum(batch.sum().item() for batch in loader))"""
    assert run(code).split() == ["True", "6.0"]


@pytest.mark.parametrize("extension", ["pkl", "pth", "safetensors"])
def test_a_process_that_is_killed_in_a_save_leaves_the_old_file(extension, tmp_path):
    """SIGXFSZ ends it as suddenly as SIGKILL would, and at a known byte of the new file."""
    path = tmp_path / f"model.{extension}"
    jt.save({"w": jt.array([1.0, 2.0])}, path)
    code = f"""
import resource, signal, numpy as np, jitloom as jt
state = {{"w": jt.array(np.ones(1 << 20, "f"))}}
save = jt.save
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 21, 1 << 21))
save(state, {str(path)!r})"""
    with start(code) as process:
        assert process.wait() == -signal.SIGXFSZ
    np.testing.assert_array_equal(np.asarray(jt.load(path)["w"]), [1, 2])
