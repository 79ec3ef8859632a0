"""The emulated GPU refuses what a real one would, and shows the faults that a real one may hide."""

import ctypes
import inspect
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from emulated_gpu import new_gpu
from numpy.testing import assert_array_equal

from jitloom._engine.backends.cuda import cublas, cudnn, nvrtc
from jitloom._engine.backends.cuda.driver import Event, driver
from jitloom._engine.errors import CompileError, DeviceError

KERNELS = """
struct alignas(16) Four { float lane[4]; };
extern "C" __global__ void __launch_bounds__(64) fill(float *p, float x) { p[threadIdx.x] = x; }
extern "C" __global__ void wide(float *p) { Four four = *(Four *)(p + 1); p[0] = four.lane[0]; }
extern "C" __global__ void overrun(float *p) { p[1024] = 0; }
extern "C" __global__ void split_barrier(float *p) {
    if (threadIdx.x) __syncthreads();
    else __syncthreads();
}
extern "C" __global__ void split_warp(float *p) {
    if (threadIdx.x) __shfl_xor_sync(~0u, 1, 1);
    __syncthreads();
}
extern "C" __global__ void reverse(float *p, int waits) {
    __shared__ float passed[64];
    passed[threadIdx.x] = threadIdx.x;
    if (waits) __syncthreads();
    p[threadIdx.x] = passed[63 - threadIdx.x];
}
extern "C" __global__ void hoard(float *p) {
    __shared__ float many[200][64];
    for (auto &row : many) row[threadIdx.x] = 1;
}
extern "C" __global__ void shuffles(float *p) {
    const float x = threadIdx.x;
    p[threadIdx.x] = __shfl_xor_sync(~0u, x, 5);
    p[threadIdx.x + 64] = __shfl_down_sync(~0u, x, 3, 8);
    p[threadIdx.x + 128] = __shfl_sync(~0u, x, 2);
}
extern "C" __global__ void dynamic(float *p) {
    extern __shared__ float wide[];
    wide[16320 + threadIdx.x] = threadIdx.x;
    __syncthreads();
    p[threadIdx.x] = wide[16383 - threadIdx.x];
}
"""
ROOM = 4096


@pytest.fixture(scope="module")
def image():
    with new_gpu().installed():
        return nvrtc.compile_cubin(KERNELS, "sm_90")[0]


class Bench:
    """Valid calls, each of which a test can spoil in one place."""

    def __init__(self, image):
        self.gpu = gpu = driver()
        self.stream, self.module = gpu.stream, gpu.cuModuleLoadData(image)
        self.a, self.b, self.c, self.room = (int(gpu.cuMemAlloc(ROOM)) for _ in range(4))
        self.pinned = gpu.cuMemHostAlloc(ROOM, 0)
        self.host = np.frombuffer((ctypes.c_char * ROOM).from_address(self.pinned), np.float32)

    def launch(self, name, *scalars, grid=(1, 1, 1), threads=64, shared=0, asks=False):
        values = [ctypes.c_void_p(self.a), *scalars]
        addresses = (ctypes.c_size_t * len(values))(*map(ctypes.addressof, values))
        kernel = self.gpu.cuModuleGetFunction(self.module, name.encode())
        if asks:
            names = self.gpu.api.CUfunction_attribute
            limit = names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self.gpu.cuFuncSetAttribute(kernel, limit, shared)
        shape = (*grid, threads, 1, 1, shared)
        self.gpu.cuLaunchKernel(kernel, *shape, self.stream, ctypes.addressof(addresses), 0)
        values[-1].value = 0  # a launch has taken its copy
        return self

    def fill(self, value=1, **options):
        return self.launch("fill", ctypes.c_float(value), **options)

    def read(self, count=64):
        self.gpu.cuMemcpyDtoHAsync(self.pinned, self.a, 4 * count, self.stream)
        self.gpu.synchronize()
        return self.host[:count].copy()

    def capture(self, work, mode="RELAXED"):
        mode = getattr(self.gpu.api.CUstreamCaptureMode, f"CU_STREAM_CAPTURE_MODE_{mode}")
        self.gpu.cuStreamBeginCapture(self.stream, mode)
        work()
        return self.gpu.cuGraphInstantiate(self.gpu.cuStreamEndCapture(self.stream), 0)

    def multiply(self, **changes):
        library, (one, zero) = cublas.cublas(), cublas.one_and_zero(cublas.FLOAT32)
        arguments = {
            "handle": library.handle,
            "transa": 0,
            "transb": 1,
            "m": 4,
            "n": 5,
            "k": 6,
            "alpha": one,
            "a": self.a,
            "a_type": 0,
            "lda": 4,
            "a_stride": 24,
            "b": self.b,
            "b_type": 0,
            "ldb": 5,
            "b_stride": 0,
            "beta": zero,
            "c": self.c,
            "c_type": 0,
            "ldc": 4,
            "c_stride": 20,
            "count": 2,
            "compute": 68,
            "algorithm": -1,
        }
        library.cublasGemmStridedBatchedEx(*(arguments | changes).values())

    def convolve(self, w=(4, 2, 3, 3), y=(1, 4, 3, 3), pad=0, compute=0, y_type=0, **changes):
        library, ints = cudnn.cudnn(), cudnn._ints
        one, zero = cublas.one_and_zero(cublas.FLOAT32)
        source, result, weights, settings = map(
            cudnn._Descriptor, ("Tensor", "Tensor", "Filter", "Convolution")
        )
        for descriptor, kind, shape in (source, 0, (1, 2, 5, 5)), (result, y_type, y):
            strides = ints(np.empty(shape, np.int8).strides)
            library.cudnnSetTensorNdDescriptor(descriptor, kind, 4, ints(shape), strides)
        library.cudnnSetFilterNdDescriptor(weights, 0, 0, 4, ints(w))
        steps = ints([pad, pad]), ints([1, 1]), ints([1, 1])
        library.cudnnSetConvolutionNdDescriptor(settings, 2, *steps, 1, compute)
        arguments = {
            "handle": library.handle,
            "alpha": one,
            "x_descriptor": source,
            "x": self.a,
            "w_descriptor": weights,
            "weights": self.b,
            "settings": settings,
            "algorithm": 1,
            "room": self.room,
            "room_bytes": ROOM,
            "beta": zero,
            "y_descriptor": result,
            "out": self.c,
        }
        library.cudnnConvolutionForward(*(arguments | changes).values())


@pytest.fixture
def bench(image, emulated_gpu):
    return Bench(image)


def on_a_new_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def replay_after_freeing(t):
    graph = t.capture(lambda: t.gpu.cuMemsetD8Async(t.a, 0, 8, t.stream))
    t.gpu.cuMemFree(t.a)
    t.gpu.cuGraphLaunch(graph, t.stream)


def use_destroyed_event(t):
    event = t.gpu.cuEventCreate(0)
    t.gpu.cuEventDestroy(event)
    t.gpu.cuEventRecord(event, t.stream)


def capture_after_setting_the_stream(t):
    library = cublas.cublas()
    library.cublasSetStream_v2(library.handle, int(t.stream))
    t.capture(t.multiply)


def timed(t, **options):
    start, end = (Event(t.gpu, **options).record() for _ in range(2))
    return end.nanoseconds_since(start)


PAGEABLE = np.zeros(8)
VIOLATIONS = [
    ("a current context", lambda t: on_a_new_thread(lambda: t.gpu.cuMemAlloc(8))),
    ("at least one byte", lambda t: t.gpu.cuMemAlloc(0)),
    ("only live device memory", lambda t: [t.gpu.cuMemFree(t.a) for _ in range(2)]),
    ("only live pinned memory", lambda t: t.gpu.cuMemFreeHost(t.a)),
    ("of device memory", lambda t: t.gpu.cuMemcpyHtoDAsync(t.a + 1, t.pinned, ROOM, t.stream)),
    ("of pinned memory", lambda t: t.gpu.cuMemcpyDtoHAsync(t.pinned + 1, t.a, ROOM, t.stream)),
    ("is on the host", lambda t: t.gpu.cuMemcpyHtoDAsync(t.a, t.b, 8, t.stream)),
    ("a live Event", use_destroyed_event),
    ("a live Stream", lambda t: t.gpu.cuStreamSynchronize(t.module)),
    ("are timed", timed),
    ("have passed", lambda t: timed(t, timed=True)),
    ("for this GPU", lambda t: t.gpu.cuModuleLoadData(b"\x7fELF")),
    ("has the kernel", lambda t: t.launch("absent")),
    ("within the limits", lambda t: t.fill(grid=(0, 1, 1))),
    ("within the limits", lambda t: t.fill(grid=(1, 65536, 1))),
    ("within the limits", lambda t: t.launch("wide", threads=1025)),
    ("launch bounds", lambda t: t.fill(threads=65)),
    ("48 KiB", lambda t: t.fill(shared=50_000)),
    ("static shared", lambda t: t.launch("hoard").read()),
    ("a supported architecture", lambda t: nvrtc.compile_cubin("", "sm_70")),
    ("so much shared", lambda t: t.fill(shared=1 << 20, asks=True)),
    ("aligned for its type", lambda t: t.launch("wide").read()),
    ("memory that is allocated", lambda t: t.launch("overrun").read()),
    ("the same barrier", lambda t: t.launch("split_barrier").read()),
    ("all take part", lambda t: t.launch("split_warp").read()),
    ("no wait for its stream", lambda t: t.capture(t.gpu.synchronize)),
    ("no allocation", lambda t: t.capture(lambda: t.gpu.cuMemAlloc(8), "GLOBAL")),
    ("no captured event", lambda t: t.capture(lambda: Event(t.gpu).record().wait())),
    ("do not nest", lambda t: t.capture(lambda: t.capture(t.fill))),
    (
        "pageable",
        lambda t: t.capture(
            lambda: t.gpu.cuMemcpyHtoDAsync(t.a, PAGEABLE.ctypes.data, 8, t.stream)
        ),
    ),
    ("of device memory", replay_after_freeing),
    ("a current context", lambda t: (cublas.cublas(), on_a_new_thread(t.multiply))),
    ("a live CublasHandle", lambda t: t.multiply(handle=8)),
    ("no size is negative", lambda t: t.multiply(k=-1)),
    ("leading dimension", lambda t: t.multiply(lda=3)),
    ("leading dimension", lambda t: t.multiply(transa=1)),
    ("leading dimension", lambda t: t.multiply(ldc=3)),
    ("go with the compute type", lambda t: t.multiply(c_type=2)),
    ("go with the compute type", lambda t: t.multiply(a_type=2, b_type=2, compute=77)),
    ("elements are aligned", lambda t: t.multiply(b=t.b + 2)),
    ("elements are distinct", lambda t: t.multiply(c_stride=19)),
    ("overlaps no operand", lambda t: t.multiply(c=t.a)),
    ("of device memory", lambda t: t.multiply(a_stride=1001)),
    ("alpha and beta", lambda t: t.multiply(alpha=t.room)),
    ("caller's workspace", capture_after_setting_the_stream),
    ("a current context", lambda t: (cudnn.cudnn(), on_a_new_thread(t.convolve))),
    ("a live Tensor", lambda t: t.convolve(x_descriptor=cudnn._Descriptor("Filter"))),
    ("has been set", lambda t: t.convolve(x_descriptor=cudnn._Descriptor("Tensor"))),
    ("extents are positive", lambda t: t.convolve(w=(0, 2, 3, 3))),
    ("padding is not negative", lambda t: t.convolve(pad=-1)),
    ("the channels fit", lambda t: t.convolve(w=(4, 1, 3, 3))),
    ("the output has the shape", lambda t: t.convolve(pad=1)),
    ("one data type", lambda t: t.convolve(y_type=2)),
    ("compute type fits", lambda t: t.convolve(compute=1)),
    ("large enough", lambda t: t.convolve(room_bytes=999)),
    ("aligned to 16", lambda t: t.convolve(room=t.room + 4, room_bytes=1000)),
    ("overlaps no tensor", lambda t: t.convolve(room=t.c)),
    ("of device memory", lambda t: t.convolve(out=t.c + ROOM - 16)),
]


@pytest.mark.parametrize(("rule", "misuse"), VIOLATIONS, ids=[rule for rule, _ in VIOLATIONS])
def test_a_violation_fails_the_call_and_the_test(rule, misuse, image):
    def commit():
        with new_gpu().installed(), pytest.raises((DeviceError, CompileError), match="failed"):
            misuse(Bench(image))

    with pytest.raises(AssertionError, match=f"broke the rule that .*{rule}"):
        commit()


def test_the_unspoilt_calls_are_accepted(bench):
    bench.multiply()
    bench.convolve()
    bench.capture(bench.multiply)
    assert_array_equal(bench.fill(2).read(), 2)


def test_fresh_memory_holds_garbage(bench):
    assert np.isnan(bench.host).all()
    assert np.isnan(bench.read()).all()


def test_work_runs_only_when_it_is_waited_for_and_no_further(bench):
    gpu, marks = bench.gpu, []
    for value in (1, 2):
        bench.fill(value)
        gpu.cuMemcpyDtoHAsync(bench.pinned, bench.a, 4, bench.stream)
        marks.append(Event(gpu).record())
    assert not marks[0].query()
    assert np.isnan(bench.host[0])
    for value, mark in enumerate(marks, 1):
        mark.wait()
        assert bench.host[0] == value


def test_pinned_memory_that_is_reused_too_early_spoils_the_copy(bench):
    bench.host[:] = 1
    bench.gpu.cuMemcpyHtoDAsync(bench.a, bench.pinned, ROOM, bench.stream)
    bench.host[:] = 2
    assert_array_equal(bench.read(), 2)


def test_a_graph_runs_only_when_launched_with_the_parameters_of_its_capture(bench):
    graph = bench.capture(lambda: bench.fill(3))
    assert np.isnan(bench.read()).all()
    bench.fill(4).gpu.cuGraphLaunch(graph, bench.stream)
    assert_array_equal(bench.read(), 3)


def test_a_missing_barrier_gives_a_wrong_result(bench):
    assert_array_equal(bench.launch("reverse", ctypes.c_int(1)).read(), np.arange(64)[::-1])
    assert np.isnan(bench.launch("reverse", ctypes.c_int(0)).read()).any()


def test_a_kernel_gets_the_dynamic_shared_memory_that_it_asks_for(bench):
    bench.launch("dynamic", shared=1 << 16, asks=True)
    assert_array_equal(bench.read(), np.arange(64)[::-1])


def test_shuffles_stay_within_their_warp_and_width(bench):
    n = np.arange(64)
    expected = [n ^ 5, np.where(n % 8 < 5, n + 3, n), n // 32 * 32 + 2]
    assert_array_equal(bench.launch("shuffles").read(192).reshape(3, 64), expected)


@pytest.mark.parametrize("module", ["driver", "nvrtc"])
def test_the_doubles_take_as_many_arguments_as_the_real_functions(module, emulated_gpu):
    bindings = emulated_gpu.bindings[module]
    names = [name for name in dir(bindings._double) if re.match("(cu|nvrtc)[A-Z]", name)]
    assert len(names) > 8
    for name in names:
        ours, real = (getattr(each, name) for each in (bindings._double, bindings._real))
        counts = {len(inspect.signature(each).parameters) for each in (ours, real)}
        assert len(counts) == 1, name
