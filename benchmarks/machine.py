"""What this machine is, and the most that it can compute and read in a second."""

import ctypes
import platform
import re
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib import metadata
from pathlib import Path

import numpy as np

from jitloom._engine.backends.cpu.host import instruction_set, thread_count
from jitloom._engine.backends.host import find_compiler

MULTIPLY_ADDS = 2 * 10**9
BYTES_READ = 1 << 30
DOT_PRODUCTS = {"vdpbf16ps": "AVX512BF16", "vpdpbusd": "AVX512VNNI"}


@cache
def _loops():
    isa = instruction_set()
    shape = f"-DLANES={isa.lanes}", f"-DCHAINS={isa.registers * 3 // 4}"
    flags = "-O2", "-ffp-contract=fast", "-shared", "-fPIC", *isa.flags, *shape
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("limits.c"), Path(folder, "limits.so")
        subprocess.run([*find_compiler(), *flags, source, "-o", library], check=True)
        loops = ctypes.CDLL(library)
    loops.multiply_add.argtypes = ctypes.c_long, ctypes.c_float
    loops.read_all.argtypes = ctypes.c_void_p, ctypes.c_long
    return loops


def _seconds_in_parallel(function, calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        start = time.perf_counter()
        list(pool.map(lambda arguments: function(*arguments), calls))
        return time.perf_counter() - start


def multiply_add_peak():
    """Multiply-adds in a second, on all threads, just now."""
    calls = [(MULTIPLY_ADDS, 1e-12)] * thread_count()
    return len(calls) * MULTIPLY_ADDS / _seconds_in_parallel(_loops().multiply_add, calls)


def dot_product_peak(instruction):
    """The same for one of `DOT_PRODUCTS`, or None on a processor without it."""
    if DOT_PRODUCTS[instruction] not in instruction_set().extensions:
        return None
    calls = [(ctypes.c_long(4 * MULTIPLY_ADDS),)] * thread_count()
    return len(calls) * 4 * MULTIPLY_ADDS / _seconds_in_parallel(_loops()[instruction], calls)


def read_bandwidth():
    """Bytes in a second, from an array far larger than the caches."""
    parts = np.array_split(np.ones(BYTES_READ // 4, np.float32), thread_count())
    calls = [(part.ctypes.data, part.nbytes) for part in parts]
    return BYTES_READ / min(_seconds_in_parallel(_loops().read_all, calls) for _ in range(5))


def _gpu():
    """Its name, and the bytes that PyTorch's copy reads and writes in a second."""
    import torch  # noqa: PLC0415 - it takes seconds

    source, target = torch.randn(2, 1 << 27, device="cuda")

    def seconds(copies):
        start = time.perf_counter()
        for _ in range(copies):
            target.copy_(source)
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / copies

    return torch.cuda.get_device_name(), 2 * source.nbytes / min(seconds(200) for _ in range(3))


def _processor():
    info = Path("/proc/cpuinfo")
    name = info.exists() and re.search(r"model name\s*: (.*)", info.read_text())
    return name[1] if name else platform.machine(), read_bandwidth()


def describe(device):
    hardware, bandwidth = _gpu() if device == "cuda" else _processor()
    software = f"Python {platform.python_version()}, PyTorch {metadata.version('torch')}"
    return {
        "hardware": hardware if device == "cuda" else f"{hardware}, {thread_count()} threads",
        "software": software,
        "bandwidth": bandwidth,
    }
