"""Planning and every kind of kernel fit the 128 KiB that musl gives a thread."""

import os
import platform
import subprocess
import sys

import pytest

from jitloom._engine.backends.cpu import gemm, host, launch, toolchain, winograd
from jitloom._engine.backends.host import find_compiler
from jitloom._engine.ir.dtypes import FLOAT64

PROGRAM = """
import ctypes, threading
from concurrent.futures import ThreadPoolExecutor
import numpy as np
import jitloom as jt
from jitloom import nn

STACK = 128 << 10
threading.stack_size(STACK)
libc, attributes = ctypes.CDLL(None), (ctypes.c_long * 16)()
assert not libc.pthread_attr_init(attributes)
assert not libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(STACK))
assert not libc.pthread_setattr_default_np(attributes)  # for the pool


def convolutions():
    x, weight = jt.rand(3, 70, 19, 18), jt.rand(67, 70, 3, 3)
    x[0, 0, 0, 0] = 1e9  # which is summed directly
    y = nn.conv2d(x, weight, padding=1)
    return [y, *jt.grad(y.sqr(), [x, weight])]


def products():
    return [jt.rand(300, 8) @ jt.rand(8, 3000), jt.rand(700, 300).t() @ jt.rand(700, 300)]


def rows():
    x = jt.rand(8, 20000)
    return [x.sort()[0], x.cumsum(1), x.softmax(1)]


def a_long_chain():
    x = y = jt.rand(100000)
    for _ in range(300):
        y = y * 0.5 + x
    return [y, jt.grad(y, x)]


def compute(make):
    results = make()
    jt.sync(results)
    return all(np.isfinite(each.numpy()).all() for each in results)


with ThreadPoolExecutor(1) as thread:
    print(*thread.map(compute, [convolutions, products, rows, a_long_chain]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux sets a default stack size.")
def test_threads_with_small_stacks_compute():
    done = subprocess.run(
        [sys.executable, "-X", "faulthandler", "-c", PROGRAM],
        env=os.environ | {"OMP_NUM_THREADS": "3"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, done.stdout.split()) == (0, ["True"] * 4), done.stderr[-3000:]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="The widest vectors are x86's.")
def test_the_library_calls_have_small_frames_with_the_widest_vectors(monkeypatch, tmp_path):
    """This host may not run them, but it can compile them."""
    with monkeypatch.context() as patch:
        patch.setattr(launch, "instruction_set", lambda: host.AVX512)
        for module in (gemm, winograd):
            patch.setattr(module, "library_source", launch.library_source.__wrapped__)
        sources = [
            winograd._source("forward", "winograd_conv", 4),
            winograd._source("gradient", "winograd_weight_grad", 4),
            gemm._source("gemm", FLOAT64),
            gemm._source("streaming_gemm", FLOAT64),
        ]
    flags = [*(flag for flag in toolchain.FLAGS if flag != "-w"), *host.AVX512.flags, "-DLANES=16"]
    for source in sources:
        (tmp_path / "kernel.c").write_text(source.prelude + source.text)
        done = subprocess.run(
            [*find_compiler(), *flags, "-Wframe-larger-than=20000", "kernel.c"],
            cwd=tmp_path,
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == 0, done.stderr[-3000:]
        assert "frame" not in done.stderr
