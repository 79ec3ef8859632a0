import os
import tempfile
import zlib
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

# Tests keep their kernels apart from the user's, but share them between runs and workers.
os.environ.setdefault(
    "JITLOOM_CACHE", str(Path(tempfile.gettempdir(), f"jitloom-tests-{os.getuid()}"))
)

from emulated_gpu import new_gpu

import jitloom as jt
from jitloom._engine.backends import device_named
from jitloom._engine.backends.memory import HOST_POOL
from jitloom._engine.backends.settings import SETTINGS
from jitloom._engine.errors import DeviceError

collect_ignore = ["libraries"]  # `make test-libraries` runs them
DEVICES = os.environ.get("JITLOOM_TEST_DEVICES", "cpu").split(",")
jt.flags.debug_passes += " verify"  # after each pass


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that take minutes")
    parser.addoption(
        "--without-torch", action="store_true", help="skip the files that need a missing PyTorch"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: takes minutes or gigabytes, and needs --slow")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    lacks_torch = report.failed and "No module named 'torch'" in report.longreprtext
    if lacks_torch and collector.config.getoption("--without-torch"):
        report.outcome, report.longrepr = "skipped", (str(collector.path), 1, "needs PyTorch")
    return report


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("`make test-slow` runs it")


@pytest.fixture
def rng(request):
    """Seeded by the test's name, so that a failure repeats."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))


@pytest.fixture(autouse=True)
def _seeded():
    jt.seed(0)


@pytest.fixture(autouse=True)
def _exact_blocks():
    """Or the bytes in use would depend on the sizes that earlier tests have had."""
    HOST_POOL._sizes_change = False


@pytest.fixture(scope="session")
def _lasting_emulated_gpu():
    """One for all tests, as a real one would be, so that Vars may outlive a test."""
    return new_gpu()


@pytest.fixture(params=[pytest.param(d, marks=[pytest.mark.gpu] * (d == "cuda")) for d in DEVICES])
def device(request):
    """Runs the test on each device that JITLOOM_TEST_DEVICES names, and gives that device's name.

    "emulated" is the "cuda" device on the GPU of tests/emulated_gpu.
    """
    name = request.param
    with ExitStack() as scopes:
        if name == "emulated":
            scopes.enter_context(request.getfixturevalue("_lasting_emulated_gpu").installed())
            name = "cuda"
        elif name == "cuda":
            try:
                device_named(name).check_available()
            except DeviceError as error:
                pytest.skip(f"No GPU can be used: {error}")
        if name == "cuda":  # results are compared with the CPU's
            patch = scopes.enter_context(pytest.MonkeyPatch.context())
            patch.setattr(SETTINGS, "cudnn_allow_tf32", False)
        scopes.enter_context(jt.flag_scope(device=name))
        yield name


@pytest.fixture
def emulated_gpu():
    """Runs the test on a fresh emulated GPU, whatever JITLOOM_TEST_DEVICES says, and gives that."""
    with new_gpu().installed() as gpu, jt.flag_scope(device="cuda"):
        yield gpu
