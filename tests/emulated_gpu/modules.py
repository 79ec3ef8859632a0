"""Load what `host_compiler` makes, and run its kernels."""

import ctypes
import json
import tempfile
from functools import cache
from itertools import takewhile

from emulated_gpu.host_compiler import MAGIC, scheduler
from emulated_gpu.memory import Span

MAX_WORDS = 512
FAULTS = {
    1: ("ILLEGAL_ADDRESS", "a kernel touches only memory that is allocated"),
    2: ("MISALIGNED_ADDRESS", "an access is aligned for its type"),
    3: ("LAUNCH_FAILED", "no integer is divided by zero"),
    4: ("LAUNCH_FAILED", "the threads of a block meet at the same barrier"),
    5: ("LAUNCH_FAILED", "the threads in a shuffle's mask all take part in it"),
}
"""By the outcomes of threads.cpp."""
STATIC_SHARED_BYTES = 48 << 10


class Module:
    def __init__(self, image):
        table, code = image.removeprefix(MAGIC).split(b"\n", 1)
        self.table = json.loads(table)
        scheduler()
        with tempfile.NamedTemporaryFile(suffix=".so") as file:
            file.write(code)
            file.flush()
            self.library = ctypes.CDLL(file.name)
        start, end = (ctypes.c_size_t * 2).in_dll(self.library, "emulated_shared_memory")
        self.shared_memory = Span(start + start % 2, max(end - start - start % 2, 0))


load_module = cache(Module)


class Function:
    def __init__(self, module, name):
        entry = module.table[name]
        self.name, self.module, self.most_threads = name, module, entry["most_threads"]
        self.most_shared_bytes = STATIC_SHARED_BYTES
        self.takes_words = "words" in entry
        if self.takes_words:
            self.address = ctypes.cast(module.library[name], ctypes.c_void_p).value
            self.sizes = [8] * entry["words"]
        else:
            self.address, sizes = (ctypes.c_size_t * 2).in_dll(module.library, f"{name}_adapter")
            self.sizes = list(takewhile(bool, ctypes.cast(sizes, ctypes.POINTER(ctypes.c_int))))

    def run(self, parameters, grid, block, dynamic_shared_bytes):
        """Takes the bytes of each parameter. Returns None, or a value of `FAULTS`."""
        if self.takes_words:
            words = b"".join(parameters)
        else:
            copies = [ctypes.create_string_buffer(each, len(each) + 32) for each in parameters]
            addresses = (ctypes.c_size_t * len(copies))(*map(ctypes.addressof, copies))
            words = bytes(ctypes.c_size_t(ctypes.addressof(addresses)))
        self.module.shared_memory.spoil()
        outcome = scheduler().emulated_launch(
            ctypes.c_void_p(self.address),
            words.ljust(8 * MAX_WORDS, b"\0"),
            len(words) // 8,
            (ctypes.c_uint * 6)(*grid, *block),
        )
        if self.module.shared_memory.written() > STATIC_SHARED_BYTES + dynamic_shared_bytes:
            return "LAUNCH_OUT_OF_RESOURCES", "a kernel has 48 KiB of static shared memory"
        return FAULTS.get(outcome)
