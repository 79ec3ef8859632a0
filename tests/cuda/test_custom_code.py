"""`cuda_src`: compiled by NVRTC with its launches recorded, and run on a real or emulated GPU."""

import ctypes
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jitloom as jt
from jitloom._engine.backends.cuda.nvrtc import compile_cubin, version
from jitloom._engine.ir.dtypes import FLOAT16, FLOAT32
from jitloom._jittor.custom.code import Code
from jitloom._jittor.custom.cuda import GpuRunner, _builder
from jitloom._jittor.custom.frame import Array

PRODUCT = """
    __global__ static void product(@ARGS_DEF) {
        @PRECALC
        for (int i = blockIdx.x; i < in0_shape0; i += gridDim.x)
            for (int j = threadIdx.x; j < in0_shape1; j += blockDim.x)
                @out(i, j) = %s;
    }
    product<<<std::min(in0_shape0, 32), 32>>>(@ARGS);
"""

HEADER = """
#undef out
#include <cuda_runtime.h>
#include <cmath>
#include <vector>
#define EVERYWHERE __host__ __device__ inline
#define EACH_KERNEL_INDEX(i, n) \\
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < (n); i += blockDim.x * gridDim.x)
using namespace std;
const int THREADS = 64;
static std::vector<int> only_on_the_host;
EVERYWHERE int blocks_for(int n) { return (n + THREADS - 1) / THREADS; }

namespace {
enum Mode { PLAIN, CLAMPED };
struct Affine {
    float scale, shift;
    __device__ float operator()(float x) const { return fmaf(x, scale, shift); }
};

template <typename T, int Mode_ = PLAIN, class F>
__global__ void __launch_bounds__(THREADS) map_KERNEL(const T* __restrict__ x, T* y, long n, F f) {
    EACH_KERNEL_INDEX(i, n) {
        const float value = fminf(f(x[i]), std::numeric_limits<float>::max());
        y[i] = Mode_ == CLAMPED ? std::min(value, 10.0f) : value;
    }
}
}

template <class T> void apply(const T* x, T* y, int n, Affine f, bool clamp) {
    if (clamp) map_KERNEL<T, CLAMPED><<<blocks_for(n), THREADS, 0, 0>>>(x, y, n, f);
    else map_KERNEL<<<dim3(blocks_for(n), 1), max(THREADS, 1)>>>(x, y, n, f);
}
"""
MAP = """
    apply(in0_p, out_p, in0->num, Affine{(float)data["scale"], 1}, data["clamp"]);
    checkCudaErrors(cudaGetLastError());
"""

COMPACT = """
    @alias(x, in0)
    constexpr int WIDTH = 32;
    __device__ inline bool keeps(float value) { return value > 0; }
    __global__ void nothing() {}
    __global__ void compact(@ARGS_DEF, int* count) {
        @PRECALC
        __shared__ float staged[100];
        for (int i = threadIdx.x; i < x_shape0; i += WIDTH) staged[i] = @x(i);
        __syncthreads();
        if (threadIdx.x == 0)
            for (int i = 0; i < x_shape0; i++)
                if (keeps(staged[i])) @out(atomicAdd(count, 1)) = staged[i];
    }
    int* count, kept = 0;
    cudaMalloc(&count, sizeof(int));
    cudaMemcpy(count, &kept, sizeof(int), cudaMemcpyHostToDevice);
    cudaMemsetAsync(out_p, 0xff, out->size);
    nothing<<<1, 1>>>();
    compact<<<1, WIDTH, (size_t)data["shared"]>>>(@ARGS, count);
    cudaDeviceSynchronize();
    cudaMemcpy(&kept, count, sizeof(int), cudaMemcpyDeviceToHost);
    cudaFree(count);
    out->set_shape({kept});
"""


@pytest.fixture
def gpu(request):
    """The real one if there is one, and otherwise the emulated one."""
    emulated = None if jt.get_device_count() else request.getfixturevalue("emulated_gpu")
    _builder.cache_clear()  # its kernels belong to an earlier test's emulator
    with jt.flag_scope(device="cuda"):
        yield emulated


@pytest.fixture
def nvrtc():
    try:
        version()
    except jt.DeviceError as error:
        pytest.skip(str(error))


class Recorder(GpuRunner):
    """Compiles each kernel that is launched, and notes every call in place of making it."""

    def __init__(self, *parameter_types):
        super().__init__()
        self.parameter_types, self.calls = parameter_types, []

    def launch(self, name, shape, arguments):
        compile_cubin(self.program.unit, "sm_80", self.program.options, [name.decode()])
        pointers = ctypes.cast(arguments, ctypes.POINTER(ctypes.c_void_p))
        values = [t.from_address(pointers[n]).value for n, t in enumerate(self.parameter_types)]
        self.calls.append((name.decode(), shape[:7], values))

    def fill(self, target, byte, count):
        self.calls.append(("fill", target, byte, count))

    def copy(self, target, source, count, kind=3):
        self.calls.append(("copy", count, kind))

    def allocate(self, result, count):
        result[0] = 4096

    def free(self, address):
        self.calls.append(("free", address))

    def synchronize(self):
        self.calls.append(("synchronize",))

    def record(self, body, header="", shape=(100,), dtype=FLOAT32, options=(), **data):
        x, y = (Array(SimpleNamespace(address=at), shape, dtype) for at in (256, 512))
        self.run(Code(body, "cuda_src", header, "cuda_header", options), [x], [y], data)
        return self.calls


@pytest.mark.usefixtures("nvrtc")
class TestWithoutGpu:
    def test_a_kernel_is_hoisted_and_launched_with_its_arguments(self):
        recorder = Recorder(*[ctypes.c_int64, ctypes.c_int, ctypes.c_int] * 2)
        assert recorder.record(PRODUCT % "@in0(i, j)", shape=(5, 7)) == [
            ("::jittor::product", [5, 1, 1, 32, 1, 1, 0], [256, 5, 7, 512, 5, 7])
        ]

    def test_templates_are_deduced_and_arguments_converted(self):
        recorder = Recorder(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_float)
        recorder.record(MAP, HEADER, scale=2.5, clamp=0)
        recorder.record(MAP, HEADER, dtype=FLOAT16, scale=2.5, clamp=1)
        (plain, *launch), (clamped, *_) = recorder.calls
        assert launch == [[2, 1, 1, 64, 1, 1, 0], [256, 512, 100, 2.5]]
        assert "map_KERNEL<float, (int)0, " in plain
        assert "Half>, (int)1, " in clamped

    def test_runtime_calls_arrive_in_order(self):
        assert Recorder().record(COMPACT, shared=400) == [
            ("copy", 4, 1),
            ("fill", 512, 255, 400),
            ("::jittor::nothing", [1, 1, 1, 1, 1, 1, 0], []),
            ("::jittor::compact", [1, 1, 1, 32, 1, 1, 400], []),
            ("synchronize",),
            ("copy", 4, 2),
            ("free", 4096),
        ]

    def test_the_users_headers_and_options_reach_both_compilers(self, tmp_path):
        (tmp_path / "mine.cuh").write_text(
            "#pragma once\n__global__ void fill(float* y) { y[threadIdx.x] = COUNT; }"
        )
        header = '#include "mine.cuh"\n#include "mine.cuh"\n#include "executor.h"'
        options = (f"-I{tmp_path}", "-DCOUNT=3", "--use_fast_math", "--extended-lambda")
        calls = Recorder().record("fill<<<1, COUNT>>>(out_p);", header, options=options)
        assert calls == [("::fill", [1, 1, 1, 3, 1, 1, 0], [])]

    @pytest.mark.parametrize(
        ("body", "quote"),
        [
            (PRODUCT % "missing", r"line 6: @out\(i, j\) = missing;"),
            (PRODUCT % "0" + "missing();", r"line 9: missing\(\);"),
            ("\n#include <thrust/sort.h>", "line 2: #include <thrust/sort.h>\n.*needs nvcc"),
            ("__device__ int total;", "line 1: .*\n.*cannot share a __device__ variable"),
            ("\n__global__ void k(int) {}", "line 2: .*\n.*each parameter of k needs a name"),
        ],
    )
    def test_errors_of_both_compilers_quote_the_users_line(self, body, quote):
        with pytest.raises(jt.CompileError, match=f"^cuda_src, {quote}"):
            Recorder().record(body, shape=(2, 2))


@pytest.mark.gpu
@pytest.mark.usefixtures("gpu")
class TestOnGpu:
    def test_values_and_gradients_for_several_sizes(self, rng):
        for number, shape in enumerate([(40, 70), (3, 5), (0, 4)]):
            before = jt.stats()
            a, b = rng.standard_normal((2, *shape)).astype(np.float32)
            x, y = jt.array(a), jt.array(b)
            z = jt.code(
                shape,
                "float32",
                [x, y],
                cuda_src=PRODUCT % "@in0(i, j) * @in1(i, j)",
                cuda_grad_src=[PRODUCT % f"@dout(i, j) * @in{n}(i, j)" for n in (1, 0)],
            )
            assert_array_equal(z.numpy(), a * b)
            assert number == 0 or (jt.stats() - before).compiles == 0
            by_x, by_y = jt.grad(z * 2, [x, y])
            assert_array_equal(by_x.numpy(), 2 * b)
            assert_array_equal(by_y.numpy(), 2 * a)

    @pytest.mark.parametrize("dtype", ["float32", "float16"])
    def test_template_kernels_in_a_header(self, dtype):
        values = np.arange(200).reshape(20, 10)
        x = jt.array(values, dtype).transpose()
        for clamp, limit in ((0, None), (1, 10)):
            data = {"scale": 0.5, "clamp": clamp}
            y = jt.code(x.shape, dtype, [x], cuda_header=HEADER, cuda_src=MAP, data=data)
            assert_allclose(y.numpy(), np.clip(values.T * 0.5 + 1, 0, limit))

    def test_runtime_calls_and_set_shape(self):
        x = jt.array([3.0, -1.0, 4.0, 0.0, 5.0])
        y = jt.code([-5], "float32", [x], cuda_src=COMPACT, data={"shared": 0})
        assert (y + 1).tolist() == [4, 5, 6]

    def test_writing_into_outputs(self):
        x, target = jt.array([[1.0, 2.0]]), jt.array([[10.0, 20.0]])
        earlier = target.clone()
        jt.code([x], [target], cuda_src=PRODUCT % "@out(i, j) + @in0(i, j)")
        assert (target.tolist(), earlier.tolist()) == ([[11, 22]], [[10, 20]])

    @pytest.mark.parametrize(
        "source",
        [
            "__global__ void k(float* p, float* q) { p[1] = *q + 6; }\nk<<<1, 1>>>(in0_p, in1_p);",
            "__global__ void k(@ARGS_DEF) { in0_p[1] = in1_p[0] + 6; }\nk<<<1, 1>>>(@ARGS);",
        ],
    )
    def test_a_write_to_an_input_reaches_that_var_alone(self, source):
        x = jt.array([1.0, 2.0])
        twin = x.clone().sync()
        jt.code([1], "float32", [x, twin], cuda_src=source)
        assert (x.tolist(), twin.tolist()) == ([1, 7], [1, 2])

    def test_an_op_with_only_cpu_src_runs_on_the_host(self):
        x = jt.array([1.0, 2.0]) * 2
        y = jt.code([1], "float32", [x], "@out(0) = @in0(0) + @in0(1);", ["@out(1) = @dout(0);"])
        assert ((y * 2).item(), jt.grad(y * 3, x).tolist()) == (12, [0, 3])

    def test_an_op_recorded_for_the_gpu_runs_there_in_a_plan_of_the_cpu(self):
        x = jt.array([[1.0, 2.0]])
        y = jt.code(x.shape, x.dtype, [x], cuda_src=PRODUCT % "@in0(i, j) * 3")
        with jt.flag_scope(device="cpu"):
            assert (y + 1).tolist() == [[4, 7]]

    def test_a_gradient_source_may_not_write_to_an_input(self):
        x, write = jt.array([[1.0]]), "cudaMemset(in0_p, 0, 4);"
        y = jt.code(x.shape, x.dtype, [x], cuda_src=PRODUCT % "1", cuda_grad_src=[write])
        with pytest.raises(jt.GradientError, match="wrote to an input"):
            jt.grad(y, x).sync()
        assert x.item() == 1

    def test_a_bad_launch_is_named_and_leaves_the_gpu_usable(self, gpu):
        source = "__global__ void wide() {}\nwide<<<1, 4096>>>();"
        with pytest.raises(
            jt.DeviceError, match=r"wide cannot be launched .* block \[4096, 1, 1\]"
        ):
            jt.code([1], "float32", cuda_src=source).sync()
        assert (jt.ones(2) * 2).tolist() == [2, 2]
        if gpu:
            assert "within the limits" in gpu.violations.pop()


def test_a_kernel_may_ask_for_more_shared_memory_than_the_default():
    if not jt.get_device_count():
        pytest.skip("there is no GPU, and the emulated one has no dynamic shared memory")
    source = """
        __global__ void last(int* y) {
            extern __shared__ int wide[];
            if (threadIdx.x) wide[16383] = 7;
            __syncthreads();
            if (!threadIdx.x) *y = wide[16383];
        }
        last<<<1, 2, 16384 * sizeof(int)>>>(out_p);
    """
    with jt.flag_scope(device="cuda"):
        assert jt.code([1], "int32", cuda_src=source).item() == 7
