"""Every row of every op table: its kernels run on the emulated GPU, and compile with NVRTC."""

import importlib
import zlib
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from cuda_kernels import assert_nvrtc_compiles, run_emulated
from op_table import check_case

TABLES = Path(__file__).parents[1] / "ops"
FAMILIES = sorted(p.stem for p in TABLES.glob("test_*.py") if "\nCASES" in p.read_text())


def check_row(case):
    """With the numbers that the row gets in its own file."""
    seed = zlib.crc32(f"test_values_and_gradients[cpu-{case}]".encode())
    check_case(case, np.random.default_rng(seed))


@pytest.fixture(scope="module", params=FAMILIES, ids=lambda name: name.removeprefix("test_"))
def outcome(request):
    rows = enumerate(importlib.import_module(f"ops.{request.param}").CASES)
    return run_emulated({f"row {n}, {case}": partial(check_row, case) for n, case in rows})


def test_the_tables_are_found():
    assert {"test_arithmetic", "test_convolution", "test_reductions"} <= set(FAMILIES)


def test_values_and_gradients(outcome):
    outcome.raise_failures()


def test_kernels_compile(outcome):
    assert_nvrtc_compiles(outcome.sources, optimised=False)
