"""The state of one emulated GPU, which the doubles of the driver and the libraries share."""

import threading
from collections import Counter
from itertools import count

from emulated_gpu.memory import Heap
from emulated_gpu.rules import Refusal, Violation, require
from emulated_gpu.streams import Stream, Work

_HANDLES = count(0x1000, 0x10)
"""No number is given twice, so a stale handle never names something else."""


class Machine:
    def __init__(self, memory=2 << 30):
        self.memory = Heap("device", memory)
        self.pinned = Heap("pinned", 2 << 30)
        self.default_stream = Stream()
        self.objects = {}
        self.thread = threading.local()
        self.lock = threading.RLock()
        self.calls = Counter()
        self.violations = []
        self.kernel_fault = None
        """Once a kernel has faulted, every call fails with this status."""
        self._planted = {}

    def fail(self, function, status, *, after=0):
        """Have one call of `function` return `status`, once `after` more have succeeded."""
        self._planted[function, self.calls[function] + after + 1] = status

    def call(self, name, function, args):
        """The name of the status, or None for success, and the function's result."""
        with self.lock:
            self.calls[name] += 1
            if status := self._planted.pop((name, self.calls[name]), None):
                return status, None
            try:
                return None, function(*args)
            except Refusal as refusal:
                if isinstance(refusal, Violation):
                    self.violations.append(f"{name} broke the rule that {refusal}")
                return refusal.status, None

    def register(self, thing):
        handle = next(_HANDLES)
        self.objects[handle] = thing
        return handle

    def find(self, handle, kind, status):
        thing = self.objects.get(int(handle or 0))
        require(isinstance(thing, kind), status, f"the handle is that of a live {kind.__name__}")
        return thing

    def destroy(self, handle, kind, status):
        self.find(handle, kind, status)
        return self.objects.pop(int(handle))

    def require_context(self, status):
        context = getattr(self.thread, "context", None)
        require(context is not None, status, "the calling thread has a current context")

    def stream(self, handle, status):
        return self.find(handle, Stream, status) if int(handle or 0) else self.default_stream

    @property
    def streams(self):
        made = [thing for thing in list(self.objects.values()) if isinstance(thing, Stream)]
        return [self.default_stream, *made]

    def queue(self, stream, work, status):
        for span in work.spans:
            self.memory.check(span, status, f"what {work.name} touches")
        stream.add(work)

    def keep_until_idle(self, pages):
        """Freeing waits for the work that has been queued, so that may still use the pages."""
        for stream in self.streams:
            if stream.waiting:
                stream.add_uncaptured(Work("free", lambda: pages))

    def finish(self):
        with self.lock:
            for stream in self.streams:
                stream.run_until(stream.queued)
