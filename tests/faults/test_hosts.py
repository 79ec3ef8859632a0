"""Containers: a share of the CPUs' time, and a user whom the system does not know."""

import math
import os

import pytest
from processes import run

from jitloom._engine.backends import host

V1 = "4:memory:/a\n3:cpu,cpuacct:/pods/a\n0::/\n"


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "cpus"),
    [
        ("0::/\n", {"cpu.max": "150000 100000\n"}, 2),
        ("0::/\n", {"cpu.max": "5000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 64),
        ("0::/\n", {"cpu.max": "9900000 100000\n"}, 64),
        ("0::/a/b:c\n", {"a/cpu.max": "300000 100000", "a/b:c/cpu.max": "800000 100000"}, 3),
        (V1, version_1("cpu,cpuacct/pods/a", 400000) | version_1("cpu,cpuacct", -1), 4),
        (V1, version_1("cpu", 200000), 2),
        (V1, version_1("cpu/pods/a", -1) | version_1("cpu/pods/b", 100000), 64),
        ("", {}, 64),
    ],
)
def test_a_quota_bounds_the_usable_cpus(membership, files, cpus, tmp_path, monkeypatch):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(host, "CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert host.usable_cpus() == cpus


def test_a_system_without_cgroups_has_no_quota(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "MEMBERSHIP", tmp_path / "absent")
    assert host.cpu_quota() == math.inf


HOMELESS = """
import os, pwd
pwd.getpwuid = {}.__getitem__
for name in ("HOME", "JITLOOM_CACHE", "XDG_CACHE_HOME", "TORCH_HOME"):
    os.environ.pop(name, None)
import jitloom as jt, jitloom.dataset, jitloom.torch.hub
folders = jt.dataset.dataset_root, jt.torch.hub.get_dir()
assert all(each.startswith(os.environ["TMPDIR"]) for each in folders), folders
print((jt.array([1., 2.]) * 2).tolist(), jt.stats().compiles > 0)
"""


def test_a_user_without_a_home_computes_and_keeps_the_kernels(tmp_path):
    results = [run(HOMELESS, TMPDIR=tmp_path) for _ in range(2)]
    assert results == ["[2.0, 4.0] True", "[2.0, 4.0] False"]


@pytest.mark.parametrize("planted", ["link", "open folder"])
def test_a_stand_in_home_that_others_could_write_to_is_avoided(planted, tmp_path):
    usual = tmp_path / f"jitloom-home-{os.geteuid()}"
    if planted == "link":
        usual.symlink_to(tmp_path)
    else:
        usual.mkdir()
        usual.chmod(0o777)
    assert host._stand_in_home(str(tmp_path)).resolve() not in (usual, tmp_path)
