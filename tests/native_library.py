"""Run exported libraries: in this process, or from a C program that is linked against them."""

import ctypes
import io
import math
import re
import subprocess
from pathlib import Path

import numpy as np

from jitloom._engine.backends.host import find_compiler
from jitloom._engine.ir.dtypes import dtype_named

STATUSES = "OK", "BAD_INPUT", "BAD_INDEX", "FAILED", "NO_MEMORY", "BAD_PROCESSOR"
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = None, "float32", "float64", "float16", "bfloat16", *_INTEGERS, "bool"


class LibraryError(Exception):
    pass


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
    )

    @classmethod
    def of(cls, x):
        shape = (ctypes.c_int64 * x.ndim)(*x.shape)
        return cls(x.ctypes.data, DTYPES.index(x.dtype.name), x.ndim, shape)


def _array(dtype, shape, read):
    dtype = dtype_named(DTYPES[dtype]).numpy
    return np.frombuffer(read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)


class Library:
    """Takes and gives NumPy arrays. The system loads each path only once."""

    def __init__(self, path, threads=0):
        self._library, self._prefix = ctypes.CDLL(str(path)), Path(path).stem
        header = Path(path).with_suffix(".h").read_text()
        self._outputs = int(re.search(r"_OUTPUTS = (\d+)", header)[1])
        self._model = ctypes.c_void_p()
        self._checked(self._own("create")(ctypes.byref(self._model), threads))

    def __call__(self, *arrays):
        arrays = [np.asarray(x, order="C") for x in arrays]
        return self.run(*map(Tensor.of, arrays))

    def run(self, *tensors):
        inputs, outputs = (Tensor * len(tensors))(*tensors), (Tensor * self._outputs)()
        self._checked(self._own("run")(self._model, inputs, outputs))
        results = [
            _array(y.dtype, y.shape[: y.rank], lambda count, y=y: ctypes.string_at(y.data, count))
            for y in outputs
        ]
        self._own("free_outputs")(outputs)
        return results

    def __del__(self):
        self._own("free")(self._model)

    def _own(self, name):
        return self._library[f"{self._prefix}_{name}"]

    def _checked(self, status):
        if status:
            (message := self._own("message")).restype = ctypes.c_char_p
            raise LibraryError(f"{STATUSES[status]}: {message().decode()}")


def built(source, *libraries, options=()):
    """The program, beside the first library."""
    program, folder = libraries[0].with_suffix(""), libraries[0].parent
    strict = "-std=c11", "-Wall", "-Wextra", "-Werror", f"-I{folder}"
    command = [*find_compiler(), *strict, *options, source, *libraries, "-o", program]
    subprocess.run(command, check=True)
    return program


class CProgram:
    """As `Library`, in a process with an empty environment, and so no Python or compiler."""

    def __init__(self, path):
        options = f"-DMODEL={path.stem}", "-include", path.with_suffix(".h")
        self._program = built(Path(__file__).with_suffix(".c"), path, options=options)

    def __call__(self, *arrays):
        request = b"".join(
            np.int64([DTYPES.index(x.dtype.name), x.ndim, *x.shape]).tobytes() + x.tobytes()
            for x in arrays
        )
        done = subprocess.run(
            self._program, input=request, capture_output=True, env={}, check=False
        )
        assert done.returncode == 0, done.stderr
        reply, results = io.BytesIO(done.stdout), []
        while head := reply.read(16):
            dtype, rank = np.frombuffer(head, np.int64)
            results.append(_array(dtype, np.frombuffer(reply.read(8 * rank), np.int64), reply.read))
        return results
