import os
import tempfile
import zlib
from pathlib import Path

import numpy as np
import pytest

# Tests keep their kernels apart from the user's, but share them between runs and workers.
os.environ.setdefault(
    "JITLOOM_CACHE", str(Path(tempfile.gettempdir(), f"jitloom-tests-{os.getuid()}"))
)

import jitloom as jt

DEVICES = os.environ.get("JITLOOM_TEST_DEVICES", "cpu").split(",")


@pytest.fixture
def rng(request):
    """Seeded by the test's name, so that a failure repeats."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))


@pytest.fixture(autouse=True)
def _seeded():
    jt.seed(0)


@pytest.fixture(params=DEVICES)
def device(request):
    """Runs the test on each compiled device that JITLOOM_TEST_DEVICES names."""
    with jt.flag_scope(device=request.param):
        yield request.param
