"""Published libraries, compared with themselves on PyTorch.

Every test runs twice, and just imports `torch`. With `--record` that is PyTorch, and what the test
hands to the `pytorch` fixture is stored. Without, it is jitloom, and must agree with the record.
"""

import hashlib
import importlib.util
import os
import pickle
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pytest

from jitloom._alias import alias_with_children

RECORDS = Path(__file__).parents[2] / "build" / "library-records"

os.environ.setdefault(
    "JITLOOM_CACHE", str(Path(tempfile.gettempdir(), f"jitloom-tests-{os.getuid()}"))
)
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.update(
    YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=str(RECORDS.parent)
)


def pytest_addoption(parser):
    parser.addoption("--record", action="store_true", help="run on PyTorch, and store its results")


def pytest_configure(config):
    config.addinivalue_line("markers", "jitloom_only: is not run on PyTorch")
    if not config.getoption("--record"):
        alias_with_children("torch")
    import torch  # noqa: PLC0415 - which one it is has just been decided

    if config.getoption("--record") and torch.__spec__.name != "torch":
        raise pytest.UsageError("--record needs PyTorch itself, but `torch` is jitloom here.")
    if config.getoption("--record"):
        let_torchvision_import(torch)


def let_torchvision_import(torch):
    """Its binary on PyPI needs PyTorch's CUDA build, and without it two ops must be declared."""
    folder = Path(importlib.util.find_spec("torchvision").origin).parent
    try:
        torch.ops.load_library(folder / "_C.so")
    except OSError:
        for name in "nms", "qnms":
            schema = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
            torch.library.define(f"torchvision::{name}", schema)


def pytest_runtest_setup(item):
    if item.get_closest_marker("jitloom_only") and item.config.getoption("--record"):
        pytest.skip("it is about jitloom alone")


@pytest.fixture(autouse=True)
def _seeded_in_an_empty_folder(tmp_path, monkeypatch):
    sys.modules["torch"].manual_seed(0)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def rng():
    """The same numbers in both runs, which `torch.rand` does not give."""
    return np.random.default_rng(0)


def leaves(value, path="value"):
    """What a nest of mappings and sequences holds, by path, as data that needs no `torch`."""
    if isinstance(value, sys.modules["torch"].Tensor):
        dtype = str(value.dtype)
        value = value.detach().cpu()
        yield f"{path}.dtype", dtype
        yield path, np.array((value.float() if dtype == "torch.bfloat16" else value).numpy())
    elif isinstance(value, Mapping | list | tuple):
        yield f"len({path})", len(value)
        for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(each, f"{path}[{key!r}]")
    elif isinstance(value, np.ndarray | np.generic | float):
        yield path, np.array(value)
    elif isinstance(value, str | bytes | int | None):
        yield path, value
    else:
        raise TypeError(f"{path} is a {type(value).__name__}, which cannot be compared.")


class Record:
    """The values that one test has on PyTorch, in the order in which it reaches them."""

    def __init__(self, stored):
        self.is_recording = stored is None
        self.values = stored or []

    def value(self, value):
        """PyTorch's `value`, which must be plain data or NumPy arrays."""
        if self.is_recording:
            self.values.append(pickle.dumps(value))
            return value
        assert self.values, "The test did not get this far on PyTorch. Run it with --record."
        return pickle.loads(self.values.pop(0))

    def copy_weights(self, module):
        """Give `module` the parameters and buffers that it has on PyTorch, and return it."""
        torch, state = sys.modules["torch"], module.state_dict()
        stored = self.value({key: dict(leaves(x))["value"] for key, x in state.items()})
        module.load_state_dict({key: torch.tensor(x) for key, x in stored.items()})
        return module

    def check(self, value, rtol=1e-4, atol=1e-5):
        """Assert that `value` is what it is on PyTorch. Only floats may differ, by rounding."""
        __tracebackhide__ = True
        found = dict(leaves(value))
        expected = self.value(found)
        assert found.keys() == expected.keys()
        for path, wanted in expected.items():
            if not isinstance(wanted, np.ndarray):
                assert found[path] == wanted, path
            elif wanted.dtype.kind in "fc":
                np.testing.assert_allclose(
                    found[path], wanted, rtol, atol, err_msg=path, strict=True
                )
            else:
                np.testing.assert_array_equal(found[path], wanted, err_msg=path, strict=True)


@pytest.fixture
def pytorch(request):
    path = RECORDS / hashlib.sha256(request.node.nodeid.encode()).hexdigest()[:32]
    if request.config.getoption("--record"):
        yield (record := Record(None))
        RECORDS.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(record.values))
    else:
        if not path.exists():
            pytest.fail("There is no record of this test. Run it with --record first.")
        yield Record(pickle.loads(path.read_bytes()))
