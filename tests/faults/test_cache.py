"""The kernel cache, whatever state it is in and whoever else uses it."""

import errno
import gc
import os
import signal
import sys
import time
from pathlib import Path

import pytest
from processes import finish, run, script, start

from jitloom._engine.backends import kernel_cache
from jitloom._engine.backends.cpu.toolchain import CBuilder
from jitloom._engine.backends.host import find_compiler
from jitloom._engine.backends.kernel_cache import DiskCache, KernelSource, digest
from jitloom._engine.errors import CompileError

SMALL = "import jitloom as jt; print((jt.array([1., 2.]) * 2).tolist(), jt.stats().compiles)"
COMPILED, FOUND = "[2.0, 4.0] 2", "[2.0, 4.0] 0"
KEY = digest("a kernel")


def test_a_second_process_compiles_nothing(tmp_path):
    odd = tmp_path / "a cache, ünïcode; $(false) 'x"
    odd.mkdir()
    assert [run(SMALL, JITLOOM_CACHE=odd, TMPDIR=odd) for _ in range(2)] == [COMPILED, FOUND]


def test_processes_can_fill_one_cache_together(tmp_path):
    processes = [start(SMALL, JITLOOM_CACHE=tmp_path) for _ in range(4)]
    assert all(finish(process).startswith("[2.0, 4.0]") for process in processes)
    assert not list(tmp_path.rglob("*.partial"))


def test_a_processor_with_other_instructions_gets_kernels_of_its_own(tmp_path):
    other = (
        "from jitloom._engine.backends.cpu import host\n"
        "host.BASELINE = host.AVX2 = host.AVX512 = host.NEON = "
        f"host.InstructionSet('other', 4, 16, ('-DOTHER',))\n{SMALL}"
    )
    results = [run(code, JITLOOM_CACHE=tmp_path) for code in (SMALL, other, SMALL)]
    assert results == [COMPILED, COMPILED, FOUND]


def test_a_damaged_cache_is_compiled_again(tmp_path):
    run(SMALL, JITLOOM_CACHE=tmp_path)
    for binary in tmp_path.rglob("*.bin"):
        binary.write_bytes(binary.read_bytes()[:1000])
    assert [run(SMALL, JITLOOM_CACHE=tmp_path) for _ in range(2)] == [COMPILED, FOUND]


@pytest.mark.parametrize("damage", [b"", b"0" * 7, b"\xff\0", b"../../elsewhere"])
@pytest.mark.parametrize("suffix", ["entry", "bin"])
def test_a_damaged_file_is_a_miss(suffix, damage, tmp_path):
    DiskCache(tmp_path).store([KEY], b"code")
    assert DiskCache(tmp_path).find(KEY).read_bytes() == b"code"
    next(tmp_path.glob(f"*.{suffix}")).write_bytes(damage)
    assert DiskCache(tmp_path).find(KEY) is None


@pytest.mark.parametrize("moment", ["compiling", "storing"])
def test_a_process_that_is_killed_leaves_a_cache_that_works(moment, tmp_path):
    armed, real = tmp_path / "armed", find_compiler()[0]
    killer = f'[ -e "{armed}" ] && kill -9 $PPID && exit 1\nexec {real} "$@"'
    settings = {"JITLOOM_CACHE": tmp_path, "TMPDIR": tmp_path}
    settings["CC"] = script(tmp_path / "cc", killer)
    code = SMALL
    if moment == "compiling":
        armed.touch()
    else:
        code = f"import os; os.replace = lambda *_: os.kill(os.getpid(), 9)\n{SMALL}"
    with start(code, **settings) as process:
        assert process.wait() == -signal.SIGKILL
    armed.unlink(missing_ok=True)
    assert run(SMALL, **settings) == COMPILED


def test_a_cache_that_cannot_be_written_warns_and_works(tmp_path):
    (tmp_path / "file").touch()
    out, err = start(SMALL, JITLOOM_CACHE=tmp_path / "file").communicate()
    assert out.strip() == COMPILED
    assert "JITLOOM_CACHE" in err


def refuse_writes(monkeypatch, number, under):
    def replace(source, target, real=os.replace):
        if Path(target).is_relative_to(under):
            raise OSError(number, os.strerror(number))
        real(source, target)

    monkeypatch.setattr(os, "replace", replace)


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS, errno.EDQUOT])
def test_a_full_or_read_only_cache_gives_way_to_a_temporary_one(number, tmp_path, monkeypatch):
    DiskCache(tmp_path).store([KEY], b"old")
    before, cache = set(tmp_path.iterdir()), DiskCache(tmp_path)
    refuse_writes(monkeypatch, number, tmp_path)
    assert cache.find(KEY).read_bytes() == b"old"
    with pytest.warns(UserWarning, match=os.strerror(number)):
        assert cache.store([digest("other")], b"new").read_bytes() == b"new"
    assert set(tmp_path.iterdir()) == before


def test_with_no_room_anywhere_the_error_says_so(tmp_path, monkeypatch):
    refuse_writes(monkeypatch, errno.ENOSPC, "/")
    with pytest.raises(CompileError, match=r"No space left.*JITLOOM_CACHE"):
        DiskCache(tmp_path).store([KEY], b"code")


def test_the_cache_is_private_even_if_its_folder_was_not(tmp_path):
    tmp_path.chmod(0o777)
    DiskCache(tmp_path).store([KEY], b"code")
    assert all(path.stat().st_mode & 0o077 == 0 for path in (tmp_path, *tmp_path.iterdir()))


@pytest.mark.parametrize("suffix", ["entry", "bin"])
def test_a_file_that_others_may_write_is_not_loaded(suffix, tmp_path):
    DiskCache(tmp_path).store([KEY], b"code")
    next(tmp_path.glob(f"*.{suffix}")).chmod(0o666)
    assert DiskCache(tmp_path).find(KEY) is None


def test_the_cache_of_another_user_is_neither_read_nor_written(tmp_path, monkeypatch):
    DiskCache(tmp_path).store([KEY], b"theirs")
    before, cache = set(tmp_path.iterdir()), DiskCache(tmp_path)
    me = os.geteuid()
    monkeypatch.setattr(os, "geteuid", lambda: me + (cache.folder == tmp_path))
    assert cache.find(KEY) is None
    with pytest.warns(UserWarning, match="belongs to another user"):
        assert cache.store([KEY], b"mine").read_bytes() == b"mine"
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize(("limit", "most"), [("LIMIT_BYTES", 6400), ("LIMIT_FILES", 128)])
def test_the_cache_stays_within_its_limits_while_a_process_runs(limit, most, tmp_path, monkeypatch):
    monkeypatch.setattr(kernel_cache, limit, most)
    cache, bystander = DiskCache(tmp_path), tmp_path / "notes.txt"
    bystander.touch()
    os.utime(bystander, (time.time() - 1e6,) * 2)
    for number in range(300):
        assert cache.store([digest(str(number))], b"%68d" % number).exists()
        sizes = [path.stat().st_size for path in tmp_path.iterdir()]
        assert (sum(sizes) if limit == "LIMIT_BYTES" else len(sizes)) <= most * 9 / 8
    assert bystander.exists()


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    cache = DiskCache(tmp_path)
    monkeypatch.setattr(kernel_cache, "kernel_cache", lambda: cache)
    return cache


def returning(number):
    return KernelSource(f"int KERNEL(void) {{ return {number}; }}", "")


def test_a_kernel_that_was_pruned_after_it_was_found_is_compiled_again(own_cache):
    for _ in range(2):
        CBuilder().build([returning(1)])
    gc.collect()
    next(own_cache.folder.glob("*.bin")).unlink()
    assert CBuilder().build([returning(1)])[returning(1)]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_kernels_that_nothing_holds_are_unloaded(own_cache, monkeypatch):
    monkeypatch.setattr(kernel_cache, "MAX_LOADED", 2)
    builder = CBuilder()
    held = builder.build([returning(0)])[returning(0)]
    for number in range(1, 7):
        builder.build([returning(number)])
    gc.collect()
    lines = Path("/proc/self/maps").read_text().splitlines()
    mapped = {line.split(maxsplit=5)[-1] for line in lines if str(own_cache.folder) in line}
    assert len(mapped) == 3
    assert held.library._name in mapped


@pytest.mark.parametrize("damage", [b"", b"\n", b"\xff" * 40, "cut short", "renamed", "writable"])
def test_a_damaged_plan_is_a_miss(damage, tmp_path):
    cache, other = DiskCache(tmp_path), digest("another plan")
    cache.store_plan(KEY, b"a plan\nof two lines")
    assert cache.read_plan(KEY) == b"a plan\nof two lines"
    (path,) = tmp_path.iterdir()
    if damage == "renamed":
        path.rename(tmp_path / f"{other}.plan")
    elif damage == "writable":
        path.chmod(0o666)
    else:
        path.write_bytes(path.read_bytes()[:-1] if damage == "cut short" else damage)
    assert cache.read_plan(KEY) is cache.read_plan(other) is None


def test_a_read_only_cache_keeps_serving_kernels_when_a_plan_is_new(tmp_path, monkeypatch):
    cache = DiskCache(tmp_path)
    cache.store([KEY], b"code")
    refuse_writes(monkeypatch, errno.EROFS, tmp_path)
    cache.store_plan(KEY, b"a plan")
    assert cache.find(KEY).read_bytes() == b"code"


CHANGING_LENGTHS = """
import jitloom as jt, numpy as np
from jitloom._engine.backends.cpu import device, toolchain

calls = []
def count(owner, name):
    function = getattr(owner, name)
    setattr(owner, name, lambda *args: calls.append(name) or function(*args))

count(device, "compile_graph"), count(toolchain, "run_compiler")
rng = np.random.default_rng(0)
# Only the passes ask whether a row's exponentials fit the scratch memory. The fourth's do not.
for length in (5, 70, 33, 300_000, 9):
    y = jt.nn.softmax(jt.array(rng.standard_normal((8, length))), 1)
    print(hash(tuple(y.numpy()[:, :5].flat)))
print(calls.count("compile_graph"), jt.stats().plans, calls.count("run_compiler") > 0)
"""


def test_a_second_process_plans_and_compiles_nothing_as_lengths_change(tmp_path):
    def lines():
        return run(CHANGING_LENGTHS, JITLOOM_CACHE=tmp_path).splitlines()

    *results, work = lines()
    assert work == "3 3 True"
    assert lines() == [*results, "0 0 False"]
    # The third is missed only if the second has come from disk with its guard.
    max(tmp_path.rglob("*.plan"), key=os.path.getmtime).write_bytes(b"damaged")
    assert lines() == [*results, "1 1 False"]


LONG_PROGRAM = """
import jitloom as jt
from jitloom._engine.backends.cpu import device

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
    first, second, other_threads = (
        run(LONG_PROGRAM, JITLOOM_CACHE=tmp_path, OMP_NUM_THREADS=n).splitlines() for n in (1, 1, 3)
    )
    assert "99 is out of range" in first[3]
    assert first[:-1] == second[:-1] == other_threads[:-1]
    assert [lines[-1] for lines in (first, second, other_threads)] == ["1", "0", "1"]
