"""What the doubles of cuBLAS, cuDNN and NCCL have in common.

Their functions are real C function pointers, whose parameters are annotated as in NVIDIA's headers.
So a call goes through ctypes and the caller's own `argtypes`, and a wrong one garbles it.
"""

import ctypes
import inspect

import numpy as np

from emulated_gpu.rules import require


class CLibrary:
    """Stands for a `ctypes.CDLL` whose functions are the methods of `double`."""

    def __init__(self, double):
        self._double = double
        self._texts = {
            number: ctypes.create_string_buffer(f"{double.PREFIX}{name}".encode())
            for name, number in double.STATUSES.items()
        }

    def __getattr__(self, name):
        double = self._double
        if name == double.STATUS_TEXT:
            prototype = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int)
            callback = prototype(lambda status: ctypes.addressof(self._texts[status]))
        elif hasattr(double, name):
            method = getattr(double, name)
            types = [each.annotation for each in inspect.signature(method).parameters.values()]

            def call(*args):
                try:
                    status, _ = double.machine.call(name, method, args)
                except Exception as error:  # it cannot pass through C
                    double.machine.violations.append(f"The double of {name} raised {error!r}")
                    status = "INTERNAL_ERROR"
                return double.STATUSES[status] if status else 0

            callback = ctypes.CFUNCTYPE(ctypes.c_int, *types)(call)
        else:
            raise NotImplementedError(f"{name} has no double in tests/emulated_gpu.")
        function = ctypes.cast(callback, ctypes.CFUNCTYPE(ctypes.c_int))
        function.argtypes = None
        setattr(self, name, function)
        return function


def read_factors(machine, addresses, dtype, status):
    """Alpha and beta, which are on the host, and are doubles only for float64."""
    for address in addresses:
        is_on_host = address and not machine.memory.holds_address(address)
        require(is_on_host, status, "alpha and beta are on the host")
    kind = ctypes.c_double if dtype == np.float64 else ctypes.c_float
    return [kind.from_address(address).value for address in addresses]


def check_operands(operands, result, status):
    for each in (*operands, result):
        require(each.address % each.dtype.itemsize == 0, status, "elements are aligned")
    require(not result.overlaps_itself(), status, "the result's elements are distinct")
    is_apart = not any(result.span.overlaps(each.span) for each in operands)
    require(is_apart, status, "the result overlaps no operand")


def widened(operand, *, tf32):
    array = operand.array()
    if tf32 and array.dtype == np.float32:
        rounded = ((array.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)
        array = np.where(np.isnan(array), array, rounded)
    return array.astype(np.float64)


def blend(result, alpha, value, beta):
    """With a beta of zero the result is not read, so it may hold NaN."""
    array = result.array()
    array[...] = alpha * value + (beta * array.astype(np.float64) if beta else 0)
