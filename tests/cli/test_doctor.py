import re
import sys
import sysconfig
from importlib import metadata

import pytest

from jitloom._engine.backends.cpu import host
from jitloom._engine.backends.cuda.driver import driver
from jitloom._engine.backends.kernel_cache import DiskCache
from jitloom._engine.errors import DeviceError
from jitloom.cli import _cache, _doctor, main


@pytest.fixture
def cache(tmp_path, monkeypatch):
    own = DiskCache(tmp_path / "cache" / "kernels")
    for module in (_cache, _doctor):
        monkeypatch.setattr(module, "kernel_cache", lambda: own)
    return own


@pytest.fixture
def doctor(cache, capsys, monkeypatch):
    """Runs one check, and gives the exit status and the finding as one line."""

    def check(name):
        with monkeypatch.context() as patch:
            patch.setattr(_doctor, "CHECKS", {name: _doctor.CHECKS[name]})
            status = main(["doctor"])
        return status, " ".join(capsys.readouterr().out.split(f"\n{name}")[1].split())

    return check


def test_a_working_machine_passes_and_nothing_is_started_or_made(cache, capsys):
    before = set(sys.modules)
    assert main(["doctor"]) == 0
    states = dict(re.findall(r"(?m)^(\S.*?) +(ok|lacking|broken) ", capsys.readouterr().out))
    assert list(states) == list(_doctor.CHECKS)
    assert states["C compiler"] == states["Cache"] == "ok"
    assert not [name for name in set(sys.modules) - before if name.startswith("mpi4py")]
    assert not cache.folder.exists()


@pytest.mark.parametrize(("compiler", "remedy"), [("false", "Set CC"), ("absent", "Correct CC")])
def test_a_bad_compiler_fails_with_a_remedy(compiler, remedy, doctor, monkeypatch):
    monkeypatch.setenv("CC", compiler)
    status, finding = doctor("C compiler")
    assert (status, finding.split()[0]) == (1, "broken")
    assert remedy in finding


def test_each_lack_has_its_remedy_and_is_no_failure(doctor, cache, monkeypatch):
    def no_driver():
        raise DeviceError("No driver.", hint="Install one.")

    monkeypatch.setattr(_doctor, "driver", no_driver)
    monkeypatch.setattr(host, "instruction_set", lambda: host.BASELINE)
    monkeypatch.setenv("OMP_NUM_THREADS", "many")
    monkeypatch.setenv("CXX", "absent")
    cache.folder.parent.write_text("a file in the way")
    for name, remedy in [
        ("GPU", "Install one."),
        ("Vectors", "CPU model"),
        ("Threads", "OMP_NUM_THREADS=many"),
        ("C++ compiler", "Correct CXX"),
        ("Cache", "Set JITLOOM_CACHE"),
    ]:
        status, finding = doctor(name)
        assert (status, finding.split()[0]) == (0, "lacking")
        assert remedy in finding


def test_a_gpu_is_named(doctor, emulated_gpu):
    assert re.match(r"ok Emulated GPU \(sm_\d+, .*cuDNN", doctor("GPU")[1])


def test_a_gpu_that_nvrtc_has_dropped_is_lacking(doctor, emulated_gpu, monkeypatch):
    monkeypatch.setattr(driver(), "capability", 70)
    assert re.match(r"lacking .*capability 7\.0.*newer GPU", doctor("GPU")[1])


def test_mpi_needs_the_package_and_a_launcher(doctor, monkeypatch, tmp_path):
    def absent(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "version", absent)
    assert ".[mpi]" in doctor("MPI")[1]
    monkeypatch.setattr(metadata, "version", lambda name: "4.1")
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path / "nothing"))
    assert "pip install mpich" in doctor("MPI")[1]
    (tmp_path / "mpiexec").touch(0o755)
    assert doctor("MPI") == (0, f"ok mpi4py 4.1, {tmp_path / 'mpiexec'}")


def test_the_cache_is_shown_and_cleared_of_its_own_files_only(cache, capsys):
    def said(action):
        assert main(["cache", action]) == 0
        return capsys.readouterr().out

    assert "0 kernels, 0 B" in said("clear")
    keys = ["a" * 32, "b" * 32]
    cache.store(keys, bytes(2048 - 64))
    (cache.folder / "weights.bin").write_text("the user's")
    assert said("info").startswith(f"{cache.folder}\n2 kernels, 2.0 KiB")
    assert cache.find(keys[0])
    assert said("clear").startswith("Cleared 2 kernels, 2.0 KiB")
    assert [path.name for path in cache.folder.iterdir()] == ["weights.bin"]
    assert cache.find(keys[0]) is None


def test_an_unreadable_cache_gives_one_line(cache, capsys):
    cache.folder.parent.write_text("a file in the way")
    assert main(["cache", "info"]) == 1
    assert re.fullmatch("jitloom cache: .* cannot be read: .*\n", capsys.readouterr().err)
