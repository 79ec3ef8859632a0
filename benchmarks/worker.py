"""What runs in a contender's own process."""

import resource
import sys
import time
from pathlib import Path

from benchmarks.contenders import make_tasks, step_of
from benchmarks.workloads import WORKLOADS

BURST_SECONDS = 0.15
MOST_COMPARED = 1 << 22
"""Elements of a result. A larger one is compared at even steps."""


def peak_bytes():
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Here `ru_maxrss` would start from the parent's.
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


class Worker:
    def __init__(self, name, contender, device):
        self.workload = WORKLOADS[name]
        self.began = time.perf_counter()
        self.tasks = make_tasks(self.workload, contender, device)
        self.bytes_at_import = peak_bytes()
        self.step = step_of(self.tasks)
        self.early_compiles = 0

    def first_steps(self, count):
        """Their results, and for each the seconds since before the framework was imported."""
        results, seconds = [], []
        for _ in range(count):
            elements = self.tasks.read(self.step()).reshape(-1)
            seconds.append(time.perf_counter() - self.began)
            results.append(elements[:: elements.size // MOST_COMPARED | 1].copy())
        self.early_compiles = self.tasks.compiles()
        return results, seconds

    def burst(self):
        """Seconds for each step."""
        steps, batch, start = 0, 1, time.perf_counter()
        while True:
            for _ in range(batch):
                self.step()
            self.tasks.wait()
            steps, elapsed = steps + batch, time.perf_counter() - start
            if elapsed >= BURST_SECONDS:
                return elapsed / steps
            batch = max(int((BURST_SECONDS - elapsed) * steps / elapsed), 1)

    def late_compiles(self):
        return self.tasks.compiles() - self.early_compiles

    def memory(self):
        """How far the peak resident size has grown since the import."""
        return peak_bytes() - self.bytes_at_import
