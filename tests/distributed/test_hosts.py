"""A job across two hosts, which are namespaces with a private network between them."""

import shutil
import subprocess

import pytest
from safetensors.numpy import load_file

ISOLATED = "unshare --map-root-user --net --uts --pid --mount-proc --kill-child"


def test_a_host_that_falls_silent_ends_the_job(launch, mpiexec, is_open_mpi, programs, tmp_path):
    if is_open_mpi:
        pytest.skip("The hosts are given in MPICH's options.")
    if not all(map(shutil.which, ("unshare", "nsenter", "ip", "hostname"))):
        pytest.skip("This needs unshare, nsenter, ip and hostname.")
    probe = [*ISOLATED.split(), "sh", "-ec", "ip link add type veth; mount -t sysfs sysfs /sys"]
    if (tried := subprocess.run(probe, capture_output=True, text=True)).returncode:
        pytest.skip(f"This machine refuses network namespaces: {tried.stderr}")
    launcher = [*ISOLATED.split(), "sh", programs / "two_hosts.sh", tmp_path, mpiexec]
    settings = {"launcher": launcher, "JITLOOM_MPI_SILENCE_SECONDS": "3"}
    output = launch(2, "losing_a_host.py", tmp_path, fails=True, **settings)
    assert "Rank 0 of 2 has failed" in output, output
    assert "its host is taken to have died" in output
    assert (load_file(tmp_path / "last.safetensors")["weight"] == -2).all()
