"""A double of `cuda.bindings.driver`."""

# ruff: noqa: N802 - NVIDIA's names

import ctypes
import math
from dataclasses import replace

from cuda.bindings import driver as real

from emulated_gpu.bindings import Bindings, gives
from emulated_gpu.host_compiler import MAGIC, MAX_SHARED_BYTES
from emulated_gpu.memory import Span
from emulated_gpu.modules import MAX_WORDS, Function, Module, load_module
from emulated_gpu.rules import Refusal, Violation, require
from emulated_gpu.streams import Event, Graph, GraphExec, Stream, Work

MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)
POLLS_UNTIL_DONE = 8
"""Work that is only ever polled must finish too."""
ATTRIBUTES = {
    "COMPUTE_CAPABILITY_MAJOR": 9,
    "COMPUTE_CAPABILITY_MINOR": 0,
    "MULTIPROCESSOR_COUNT": 132,
}
_NEED_NO_INIT = ("cuInit", "cuDriverGetVersion")
_NEED_NO_CONTEXT = (*_NEED_NO_INIT, "cuDevice", "cuCtxSetCurrent")


class Context:
    pass


def _parameters(function, given):
    """A copy of each, from an array of their addresses or from a pair of values and ctypes."""
    if isinstance(given, tuple):
        copies = [bytes(kind(x) if kind else x) for x, kind in zip(*given, strict=True)]
        sizes = list(map(len, copies))
        require(sizes == function.sizes, "INVALID_VALUE", "the parameters are the kernel's")
        return copies
    require(given or not function.sizes, "INVALID_VALUE", "the kernel gets its parameters")
    addresses = (ctypes.c_size_t * len(function.sizes)).from_address(int(given or 0))
    return list(map(ctypes.string_at, addresses, function.sizes))


class Driver:
    def __init__(self, machine):
        self.machine = machine
        self.version, self.device_count = 13000, 1
        self.attributes = dict(ATTRIBUTES)
        self.is_initialised = False
        self.retained = None
        """The device whose context is in use."""
        self.context = machine.register(Context())

    def call(self, name, method, args):
        def checked(*args):
            if name not in _NEED_NO_INIT:
                require(self.is_initialised, "NOT_INITIALIZED", "cuInit comes first")
            if not name.startswith(_NEED_NO_CONTEXT):
                self.machine.require_context("INVALID_CONTEXT")
            self._raise_kernel_fault()
            result = method(*args)
            self._raise_kernel_fault()
            return result

        return self.machine.call(name, checked, args)

    def _raise_kernel_fault(self):
        if self.machine.kernel_fault:
            raise Refusal(self.machine.kernel_fault)

    def _stream(self, handle):
        stream = self.machine.stream(handle, "INVALID_HANDLE")
        if stream.capture is not None and stream.capture.is_invalidated:
            raise Refusal("STREAM_CAPTURE_INVALIDATED")
        return stream

    def _event(self, handle):
        return self.machine.find(handle, Event, "INVALID_HANDLE")

    def _forbid_capture(self, streams, what):
        for stream in streams:
            if stream.capture is not None:
                stream.capture.is_invalidated = True
                raise Violation("STREAM_CAPTURE_UNSUPPORTED", f"a capture allows no {what}")

    def _forbid_strict_capture(self, what):
        strict = [s for s in self.machine.streams if s.capture and not s.capture.is_relaxed]
        self._forbid_capture(strict, f"{what} unless it is relaxed")

    def _check_device(self, device):
        require(0 <= int(device) < self.device_count, "INVALID_DEVICE", "the device exists")

    # Devices and contexts

    def cuInit(self, flags):
        require(flags == 0, "INVALID_VALUE", "the flags are 0")
        if not self.device_count:
            raise Refusal("NO_DEVICE")
        self.is_initialised = True

    @gives(1)
    def cuDriverGetVersion(self):
        return self.version

    @gives(1)
    def cuDeviceGetCount(self):
        return self.device_count

    @gives(1)
    def cuDeviceGet(self, ordinal):
        self._check_device(ordinal)
        return real.CUdevice(ordinal)

    @gives(1)
    def cuDeviceGetName(self, length, device):
        self._check_device(device)
        return b"Emulated GPU".ljust(length, b"\0")[:length]

    @gives(1)
    def cuDeviceGetAttribute(self, attribute, device):
        self._check_device(device)
        return self.attributes[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    @gives(1)
    def cuDevicePrimaryCtxRetain(self, device):
        self._check_device(device)
        self.retained = int(device)
        return real.CUcontext(self.context)

    def cuDevicePrimaryCtxRelease(self, device):
        require(int(device) == self.retained, "INVALID_CONTEXT", "its context is retained")

    def cuCtxSetCurrent(self, context):
        found = self.machine.find(context, Context, "INVALID_CONTEXT") if int(context) else None
        self.machine.thread.context = found

    def cuCtxSynchronize(self):
        self._forbid_capture(self.machine.streams, "wait for the context")
        self.machine.finish()

    # Memory

    @gives(2)
    def cuMemGetInfo(self):
        heap = self.machine.memory
        return heap.limit - heap.used, heap.limit

    @gives(1)
    def cuMemAlloc(self, nbytes):
        self._forbid_strict_capture("allocation")
        return real.CUdeviceptr(self.machine.memory.allocate(nbytes))

    def cuMemFree(self, address):
        self._forbid_strict_capture("freeing")
        self.machine.keep_until_idle(self.machine.memory.free(int(address)))

    @gives(1)
    def cuMemHostAlloc(self, nbytes, flags):
        require(0 <= flags < 8, "INVALID_VALUE", "the flags are known")
        self._forbid_strict_capture("allocation")
        return self.machine.pinned.allocate(nbytes)

    def cuMemFreeHost(self, address):
        self._forbid_strict_capture("freeing")
        self.machine.keep_until_idle(self.machine.pinned.free(int(address)))

    def _is_pinned(self, span, stream):
        machine = self.machine
        is_on_host = not machine.memory.holds_address(span.address)
        require(is_on_host, "INVALID_VALUE", "the host side is on the host")
        if not machine.pinned.holds_address(span.address):
            self._forbid_capture([stream], "copy with pageable memory")
            return False
        machine.pinned.check(span, "INVALID_VALUE", "the host side")
        return True

    def _copy(self, stream, target, read, on_device):
        def run():
            target.bytes()[:] = read()

        self.machine.queue(stream, Work("a copy", run, on_device), "INVALID_VALUE")

    def cuMemcpyHtoDAsync(self, to, start, nbytes, stream):
        """Pinned memory is read when the copy runs, and pageable memory at the call."""
        target, source, queue = Span(int(to), nbytes), Span(start, nbytes), self._stream(stream)
        content = source.bytes() if self._is_pinned(source, queue) else source.bytes().copy()
        self._copy(queue, target, lambda: content, [target])

    def cuMemcpyDtoHAsync(self, to, start, nbytes, stream):
        """For pageable memory the documentation says only that it might wait, so it does not."""
        target, source, queue = Span(to, nbytes), Span(int(start), nbytes), self._stream(stream)
        self._is_pinned(target, queue)
        self._copy(queue, target, source.bytes, [source])

    def cuMemcpyDtoDAsync(self, to, start, nbytes, stream):
        target, source = Span(int(to), nbytes), Span(int(start), nbytes)
        require(not target.overlaps(source), "INVALID_VALUE", "the two sides do not overlap")
        self._copy(self._stream(stream), target, source.bytes, [target, source])

    def cuMemcpyAsync(self, to, start, nbytes, stream):
        heap = self.machine.memory
        sides = ["D" if heap.holds_address(int(each)) else "H" for each in (start, to)]
        if "D" in sides:
            getattr(self, "cuMemcpy{}to{}Async".format(*sides))(to, start, nbytes, stream)
        else:
            self._copy(self._stream(stream), Span(to, nbytes), Span(start, nbytes).bytes, [])

    def cuMemsetD8Async(self, to, byte, count, stream):
        target = Span(int(to), count)
        self._copy(self._stream(stream), target, lambda: byte, [target])

    # Streams and events

    @gives(1)
    def cuStreamCreate(self, flags):
        require(flags in (0, 1), "INVALID_VALUE", "the flags are known")
        return real.CUstream(self.machine.register(Stream()))

    def cuStreamDestroy(self, stream):
        self.machine.destroy(stream, Stream, "INVALID_HANDLE")

    def cuStreamSynchronize(self, stream):
        queue = self._stream(stream)
        self._forbid_capture([queue], "wait for its stream")
        queue.run_until(queue.queued)

    def cuStreamWaitEvent(self, stream, event, flags):
        require(flags == 0, "INVALID_VALUE", "the flags are 0")
        self._stream(stream).add(Work("a wait", replace(self._event(event)).wait))

    @gives(1)
    def cuEventCreate(self, flags):
        require(0 <= flags < 8, "INVALID_VALUE", "the flags are known")
        is_timed = not flags & real.CUevent_flags.CU_EVENT_DISABLE_TIMING
        return real.CUevent(self.machine.register(Event(is_timed)))

    def cuEventDestroy(self, event):
        self.machine.destroy(event, Event, "INVALID_HANDLE")

    def cuEventRecord(self, event, stream):
        mark, queue = self._event(event), self._stream(stream)
        queue.add(Work("an event", lambda: None))
        mark.stream, mark.position, mark.polls = queue, queue.queued, 0
        mark.is_captured = queue.capture is not None

    def _uncaptured_event(self, handle):
        mark = self._event(handle)
        require(not mark.is_captured, "CAPTURED_EVENT", "the host asks about no captured event")
        return mark

    def cuEventQuery(self, event):
        mark = self._uncaptured_event(event)
        mark.polls += 1
        if mark.polls < POLLS_UNTIL_DONE and not mark.is_reached:
            raise Refusal("NOT_READY")
        mark.wait()

    def cuEventSynchronize(self, event):
        self._uncaptured_event(event).wait()

    @gives(1)
    def cuEventElapsedTime(self, start, end):
        """Each piece of work takes a microsecond."""
        marks = self._uncaptured_event(start), self._uncaptured_event(end)
        are_timed = all(mark.is_timed and mark.stream for mark in marks)
        require(are_timed, "INVALID_HANDLE", "both events are timed and have been recorded")
        require(all(mark.is_reached for mark in marks), "NOT_READY", "both events have passed")
        return (marks[1].position - marks[0].position) / 1000

    # Kernels

    @gives(1)
    def cuModuleLoadData(self, image):
        require(bytes(image).startswith(MAGIC), "INVALID_IMAGE", "the image is for this GPU")
        return real.CUmodule(self.machine.register(load_module(bytes(image))))

    @gives(1)
    def cuModuleGetFunction(self, module, name):
        found = self.machine.find(module, Module, "INVALID_HANDLE")
        require(name.decode() in found.table, "NOT_FOUND", "the module has the kernel")
        return real.CUfunction(self.machine.register(Function(found, name.decode())))

    def cuFuncSetAttribute(self, kernel, attribute, value):
        assert attribute.name == "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES"
        require(value <= MAX_SHARED_BYTES, "INVALID_VALUE", "the GPU has so much shared memory")
        self.machine.find(kernel, Function, "INVALID_HANDLE").most_shared_bytes = value

    def cuLaunchKernel(self, kernel, gx, gy, gz, bx, by, bz, shared_bytes, stream, given, extra):
        machine, grid, block = self.machine, (gx, gy, gz), (bx, by, bz)
        function = machine.find(kernel, Function, "INVALID_HANDLE")
        limits = zip(grid + block, MAX_GRID + MAX_BLOCK, strict=True)
        for holds, rule in (
            (all(1 <= n <= most for n, most in limits), f"{grid} x {block} is within the limits"),
            (math.prod(block) <= function.most_threads, "the block is within the launch bounds"),
            (shared_bytes <= function.most_shared_bytes, "shared memory over 48 KiB is asked for"),
            (sum(function.sizes) <= 8 * MAX_WORDS, "the parameters take at most 4 KiB"),
            (not extra, "the parameters are given once"),
        ):
            require(holds, "INVALID_VALUE", rule)
        parameters = _parameters(function, given)

        def run():
            if machine.kernel_fault:
                return
            if fault := function.run(parameters, grid, block, shared_bytes):
                machine.kernel_fault = fault[0]
                machine.violations.append(f"{function.name} broke the rule that {fault[1]}")

        self._stream(stream).add(Work(function.name, run))

    # Graphs

    def cuStreamBeginCapture(self, stream, mode):
        queue = self._stream(stream)
        require(int(stream), "STREAM_CAPTURE_UNSUPPORTED", "the default stream is not captured")
        require(queue.capture is None, "ILLEGAL_STATE", "captures do not nest")
        queue.capture = Graph(is_relaxed=mode.name == "CU_STREAM_CAPTURE_MODE_RELAXED")

    @gives(1)
    def cuStreamEndCapture(self, stream):
        queue = self.machine.stream(stream, "INVALID_HANDLE")
        require(queue.capture is not None, "ILLEGAL_STATE", "a capture has begun")
        graph, queue.capture = queue.capture, None
        if graph.is_invalidated:
            raise Refusal("STREAM_CAPTURE_INVALIDATED")
        return real.CUgraph(self.machine.register(graph))

    @gives(1)
    def cuGraphInstantiate(self, graph, flags):
        require(0 <= flags < 16, "INVALID_VALUE", "the flags are known")
        nodes = self.machine.find(graph, Graph, "INVALID_VALUE").nodes
        return real.CUgraphExec(self.machine.register(GraphExec(tuple(nodes))))

    def cuGraphLaunch(self, graph, stream):
        nodes, queue = (
            self.machine.find(graph, GraphExec, "INVALID_VALUE").nodes,
            self._stream(stream),
        )
        self._forbid_capture([queue], "launch of a graph")
        for work in nodes:
            self.machine.queue(queue, work, "ILLEGAL_ADDRESS")

    def cuGraphDestroy(self, graph):
        self.machine.destroy(graph, Graph, "INVALID_VALUE")

    def cuGraphExecDestroy(self, graph):
        self.machine.destroy(graph, GraphExec, "INVALID_VALUE")


def driver_bindings(double):
    def status_named(status):
        return getattr(real.CUresult, f"CUDA_ERROR_{status}" if status else "CUDA_SUCCESS")

    return Bindings("driver", double, double.call, status_named)
