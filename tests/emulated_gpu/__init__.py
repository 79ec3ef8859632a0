"""An NVIDIA GPU emulated on the host, so that the CUDA back end is tested without one.

The driver, cuBLAS, cuDNN and NCCL are doubles that refuse whatever NVIDIA's documentation forbids.
Kernels are compiled from their own text by g++, and run with real barriers and shuffles. Queued
work runs only when something waits for it, and fresh memory holds garbage.

    JITLOOM_TEST_DEVICES=emulated pytest tests/ops

It says nothing about speed, about the rounding of a GPU's maths functions, or about inline PTX.
"""

import shutil
import sys

import pytest


def new_gpu(**options):
    """An `EmulatedGpu`. Skips the test where there can be none."""
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("The emulated GPU needs Linux and g++.")
    pytest.importorskip("cuda.bindings", reason="The emulated GPU needs cuda-bindings.")
    from emulated_gpu.gpu import EmulatedGpu  # noqa: PLC0415 - it imports cuda-bindings

    return EmulatedGpu(**options)
