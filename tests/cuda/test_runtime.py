"""Transfers, memory and failures, on the emulated GPU."""

import importlib
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from cuda_kernels import require_nvrtc
from emulated_gpu import new_gpu
from emulated_gpu.cudnn import CONVERTING_MATH, DEFAULT_MATH, FMA_MATH, TENSOR_OP_MATH
from numpy.testing import assert_allclose, assert_array_equal

import jitloom as jt
from jitloom import nn, torch
from jitloom._engine.backends import device_named
from jitloom._engine.backends.cuda import driver as libraries
from jitloom._engine.backends.cuda import exchange, memory, nvrtc
from jitloom._engine.backends.cuda.driver import driver
from jitloom._engine.errors import CompileError, DeviceError, OutOfMemoryError
from jitloom._engine.ir.dtypes import FLOAT32
from jitloom._engine.tensor.flushing import LIVE_TENSORS

MB = 1 << 20
REMEDY = r'pip install "\.\[cuda\]"'
load_bindings, load_library = libraries.bindings.__wrapped__, libraries.shared_library.__wrapped__


def ramp(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape) % 7


def test_uploads_do_not_wait_and_keep_what_they_were_given(emulated_gpu):
    host, uploaded = np.zeros(1000, np.float32), []
    for n in range(40):
        host[:] = n
        uploaded.append(jt.array(host))
    assert not emulated_gpu.calls["cuStreamSynchronize"]
    assert any(stream.waiting for stream in emulated_gpu.streams)
    assert [each.numpy().mean() for each in uploaded] == list(range(40))


def test_staging_memory_is_bounded_and_large_arrays_go_without(emulated_gpu, monkeypatch):
    monkeypatch.setattr(memory, "MAX_PINNED_BYTES", 8192)
    arrays = [ramp(n) + k for k in range(30) for n in (2000, 3000)]
    uploaded = [jt.array(each) for each in arrays]
    assert emulated_gpu.pinned.used <= 4 * 8192
    for result, array in zip(uploaded, arrays, strict=True):
        assert_array_equal(result.numpy(), array)


def test_empty_arrays_reach_no_copy_and_no_launch(emulated_gpu):
    x = jt.array(np.zeros((0, 3), np.float32))
    assert (x + 1).numpy().shape == (0, 3)
    assert_array_equal((x.transpose() @ x).numpy(), np.zeros((3, 3)))


def test_fetch_does_not_wait_and_gives_the_value_of_its_moment(emulated_gpu):
    x, seen = jt.array(ramp(8)), []
    for _ in range(3):
        x += 1
        jt.fetch(x, seen.append)
    assert seen == []
    jt.sync_all(True)
    assert_array_equal(seen, [ramp(8) + n for n in (1, 2, 3)])


def test_vars_move_between_the_host_and_the_gpu(emulated_gpu):
    with jt.flag_scope(device="reference"):
        x = (jt.array(ramp(3, 4)).transpose() + 1).sync()
    y = (x * 2).sync()
    with jt.flag_scope(device="reference"):
        assert_array_equal((y + x).numpy(), 3 * (ramp(3, 4).T + 1))


def test_threads_use_the_gpu_at_once(emulated_gpu):
    def work(n):
        a = jt.array(ramp(6, 6) + n)
        return [((a @ a).maximum(k) @ a).numpy() for k in range(8)]

    with ThreadPoolExecutor(4) as pool:
        for n, results in enumerate(pool.map(work, range(8))):
            a = ramp(6, 6) + n
            assert_array_equal(results, [np.maximum(a @ a, k) @ a for k in range(8)])


def after_an_event(device, stored):
    with pytest.MonkeyPatch.context() as patch:  # as if the capture began just after this flush
        patch.setattr(type(LIVE_TENSORS), "flush_all", lambda _: None)
        (event := torch.cuda.Event()).record()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(event.synchronize).result()
    return stored


OTHER_THREADS_WORK = {
    "read": lambda device, stored: stored,
    "upload": lambda device, _: device.upload(ramp(5), FLOAT32),
    "synchronize": lambda device, stored: device.synchronize() or stored,
    "event": after_an_event,
}


@pytest.mark.parametrize("work", OTHER_THREADS_WORK)
def test_a_graph_captures_no_work_of_another_thread(work, emulated_gpu, monkeypatch):
    begin, copies = emulated_gpu.driver.cuStreamBeginCapture, []
    device = device_named("cuda")
    stored = device.upload(ramp(5), FLOAT32)

    def work_and_read():
        return device.read(OTHER_THREADS_WORK[work](device, stored), FLOAT32, 5)

    with ThreadPoolExecutor(1) as pool:

        def begin_and_let_it_work(stream, mode):
            begin(stream, mode)
            if not copies:
                copies.append(pool.submit(work_and_read))
                emulated_gpu.lock.release()  # a real driver would let the other thread in
                wait(copies, timeout=0.3)
                emulated_gpu.lock.acquire()

        monkeypatch.setattr(emulated_gpu.driver, "cuStreamBeginCapture", begin_and_let_it_work)
        a = jt.array(ramp(6, 6))
        for _ in range(8):
            ((a @ a).maximum(1) @ a).sync()
        assert_array_equal(copies[0].result(), ramp(5))


def test_cached_memory_is_freed_before_an_allocation_fails(emulated_gpu):
    emulated_gpu.memory.limit = 10 * MB
    for megabytes in (6, 7, 8):
        assert jt.array(np.ones(megabytes * MB, np.uint8)).numpy().all()
    assert emulated_gpu.calls["cuMemFree"] == 2


def test_out_of_memory_gives_the_sizes_and_leaves_the_process_usable(emulated_gpu):
    emulated_gpu.memory.limit = 10 * MB
    kept = jt.array(ramp(MB))
    with pytest.raises(OutOfMemoryError, match=r"allocate 8,388,608 bytes, with 4,19\d,\d+ in use"):
        jt.array(ramp(2 * MB))
    too_large = jt.concat([kept, kept]) + 1
    with pytest.raises(OutOfMemoryError, match="8,388,608"):
        too_large.sync()
    assert (kept + 1).max().item() == 7
    emulated_gpu.memory.limit = 20 * MB
    assert_array_equal(too_large.numpy(), np.tile(ramp(MB), 2) + 1)


def test_cached_memory_is_freed_for_a_librarys_workspace(emulated_gpu):
    a = jt.array(ramp(4, 4))
    jt.array(np.zeros(40 * MB, np.uint8))
    emulated_gpu.memory.limit = 50 * MB
    assert_array_equal((a @ a).numpy(), ramp(4, 4) @ ramp(4, 4))


def every_kind_of_work():
    """Enough rounds for a graph to be captured and replayed."""
    x, w = jt.array(ramp(2, 3, 6, 6)), jt.array(ramp(4, 3, 3, 3))
    rows = jt.array([1, 0, 1])
    for _ in range(6):
        y = nn.conv2d(x, w)[rows].reshape(3, -1) / 64
        result = (y @ y.transpose() + 1).log().numpy()
    return result


DRIVER_CALLS = [
    "cuModuleLoadData",
    "cuModuleGetFunction",
    "cuMemAlloc",
    "cuMemHostAlloc",
    "cuMemcpyHtoDAsync",
    "cuMemcpyDtoHAsync",
    "cuMemsetD8Async",
    "cuLaunchKernel",
    "cuEventCreate",
    "cuEventRecord",
    "cuEventQuery",
    "cuEventSynchronize",
    "cuStreamBeginCapture",
    "cuGraphInstantiate",
    "cuGraphLaunch",
]
CUBLAS_CALLS = [
    "cublasCreate_v2",
    "cublasSetStream_v2",
    "cublasSetWorkspace_v2",
    "cublasSetMathMode",
    "cublasGemmStridedBatchedEx",
]
CUDNN_CALLS = [
    "cudnnCreate",
    "cudnnSetStream",
    "cudnnCreateTensorDescriptor",
    "cudnnSetTensorNdDescriptor",
    "cudnnSetFilterNdDescriptor",
    "cudnnSetConvolutionNdDescriptor",
    "cudnnGetConvolutionForwardAlgorithm_v7",
    "cudnnConvolutionForward",
]


def assert_reported_and_survived(message):
    with pytest.raises(DeviceError, match=message):
        every_kind_of_work()
    with jt.flag_scope(device="reference"):
        expected = every_kind_of_work()
    assert_allclose(every_kind_of_work(), expected, 1e-5)


@pytest.mark.parametrize("function", DRIVER_CALLS + CUBLAS_CALLS + CUDNN_CALLS)
def test_a_failing_call_is_named_with_its_status(function, emulated_gpu):
    status = "UNKNOWN" if function in DRIVER_CALLS else "INTERNAL_ERROR"
    emulated_gpu.fail(function, status)
    assert_reported_and_survived(f"{function} failed.*_{status}")


def test_a_failure_during_a_capture_ends_the_capture(emulated_gpu, monkeypatch):
    begin = emulated_gpu.driver.cuStreamBeginCapture

    def begin_and_plant(stream, mode):
        if emulated_gpu.calls["cuStreamBeginCapture"] == 1:
            emulated_gpu.fail("cuLaunchKernel", "UNKNOWN")
        begin(stream, mode)

    monkeypatch.setattr(emulated_gpu.driver, "cuStreamBeginCapture", begin_and_plant)
    assert_reported_and_survived("cuLaunchKernel failed")


@pytest.mark.parametrize(
    ("function", "status"),
    [
        ("cublasGemmStridedBatchedEx", "ALLOC_FAILED"),
        ("cudnnConvolutionForward", "INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
    ],
)
def test_a_librarys_failed_allocation_is_out_of_memory(function, status, emulated_gpu):
    emulated_gpu.fail(function, status)
    with pytest.raises(OutOfMemoryError, match=function):
        every_kind_of_work()


def test_cudnn_falls_back_to_its_next_algorithm(emulated_gpu):
    emulated_gpu.fail("cudnnGetConvolutionForwardWorkspaceSize", "NOT_SUPPORTED")
    assert np.isfinite(every_kind_of_work()).all()
    assert emulated_gpu.calls["cudnnGetConvolutionForwardWorkspaceSize"] == 2


@pytest.mark.parametrize(
    ("dtype", "tf32", "offered", "taken"),
    [
        ("float16", 0, [DEFAULT_MATH], DEFAULT_MATH),
        ("float32", 1, [CONVERTING_MATH, DEFAULT_MATH, TENSOR_OP_MATH], DEFAULT_MATH),
        ("float32", 0, [TENSOR_OP_MATH], FMA_MATH),
    ],
)
def test_cudnn_gets_its_algorithms_math_type_if_that_is_exact_enough(
    dtype, tf32, offered, taken, emulated_gpu
):
    emulated_gpu.cudnn.math_types = offered
    x, weight = jt.array(ramp(2, 3, 6, 6), dtype), jt.array(ramp(4, 3, 3, 3), dtype)
    with jt.flag_scope(cuda_allow_tf32=tf32):
        nn.conv2d(x, weight).sync()
    assert emulated_gpu.cudnn.math_types_run == {taken}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_convolution_that_cudnn_refuses_runs_as_loop_nests(dtype, emulated_gpu):
    def passes():
        x, w = jt.array(ramp(2, 4, 7, 6) % 2, dtype), jt.array(ramp(6, 2, 3, 2) % 2, dtype)
        y = nn.conv2d(x, w, None, (2, 1), (1, 2), (1, 2), groups=2)
        jt.sync(results := [y, *jt.grad(y * jt.array(ramp(*y.shape) % 2, dtype), [x, w])])
        return [each.numpy() for each in results]

    emulated_gpu.cudnn.algorithms = {"Forward": {7: "transform"}, "BackwardData": {1: "absent"}}
    emulated_gpu.cudnn.algorithms["BackwardFilter"] = {}
    emulated_gpu.fail("cudnnGetConvolutionBackwardFilterAlgorithm_v7", "NOT_SUPPORTED")
    with jt.flag_scope(device="reference"):
        expected = passes()
    for _ in range(4):
        for got, want in zip(passes(), expected, strict=True):
            assert_array_equal(got, want)
    assert emulated_gpu.calls["cuGraphLaunch"]
    assert emulated_gpu.calls["cudnnGetConvolutionBackwardDataAlgorithm_v7"]
    assert not emulated_gpu.cudnn.algorithms_run


def test_a_compile_error_carries_nvrtcs_log():
    require_nvrtc()
    with pytest.raises(CompileError, match='identifier "absent" is undefined'):
        nvrtc.compile_cubin('extern "C" __global__ void k() { absent(); }', "sm_80")


def capability(major, minor):
    return {"COMPUTE_CAPABILITY_MAJOR": major, "COMPUTE_CAPABILITY_MINOR": minor}


def raise_not_found(*_):
    """As the bindings do when they cannot open their library."""
    raise RuntimeError("Failed to dlopen")


@pytest.mark.parametrize(
    ("attribute", "value", "message"),
    [
        ("cuInit", raise_not_found, "No NVIDIA driver.*Install one"),
        ("device_count", 0, "No NVIDIA GPU.*CUDA_VISIBLE_DEVICES"),
        ("version", 12040, r"supports CUDA 12\.4.*Update it"),
        ("attributes", capability(7, 0), r"capability 7\.0.*only for 7\.5, 8\.0.*newer GPU"),
        ("attributes", capability(19, 0), r"capability 19\.0.*Update the nvidia-cuda-nvrtc"),
    ],
)
def test_an_unusable_driver_is_named_with_its_remedy(attribute, value, message):
    with new_gpu().installed() as gpu:
        setattr(gpu.driver, attribute, value)
        before = jt.flags.device
        with pytest.raises(DeviceError, match=message):
            jt.flags.device = "cuda"
        assert (jt.flags.device, jt.get_device_count()) == (before, 0)


def test_missing_bindings_are_named_with_their_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    with pytest.raises(DeviceError, match=f"cuda-bindings.*{REMEDY}"):
        load_bindings("driver")


def test_missing_nvrtc_is_named_with_its_remedy(emulated_gpu):
    emulated_gpu.bindings["nvrtc"].nvrtcVersion = raise_not_found
    with pytest.raises(DeviceError, match=f"nvidia-cuda-nvrtc.*{REMEDY}"):
        (jt.array([1.0]) + 1).sync()


@pytest.mark.parametrize(("op", "wheel"), [(jt.matmul, "cublas"), (nn.conv2d, "cudnn-cu13")])
def test_a_missing_library_is_named_with_its_remedy(op, wheel, emulated_gpu):
    finder = importlib.import_module("cuda.pathfinder")

    def not_found(name):
        raise finder.DynamicLibNotFoundError(name)

    x = jt.array(ramp(4, 4, 4, 4))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(libraries, "shared_library", load_library)
        patch.setattr(finder, "load_nvidia_dynamic_lib", not_found)
        with pytest.raises(DeviceError, match=f"nvidia-{wheel} package.*{REMEDY}"):
            op(x, x if op is jt.matmul else x[:, :, :2, :2]).sync()
    assert (x + 1).max().item() == 7


def test_nothing_of_the_emulation_outlasts_it():
    device = device_named("cuda")
    before = jt.get_device_count(), device.pool, libraries.bindings
    with new_gpu().installed(), jt.flag_scope(device="cuda"):
        pending = jt.array([1.0]) + 1
        assert device.pool is not before[1]
        assert "emulated" in device.runner.builder.identity
    jt.sync_all()
    assert pending.shape == (1,)
    assert (jt.get_device_count(), device.pool, libraries.bindings) == before


def contents(capsule):
    return exchange._Tensor.from_address(exchange._capsule_pointer(capsule, b"dltensor"))


def test_dlpack_names_the_gpu_that_this_rank_uses(emulated_gpu, monkeypatch):
    monkeypatch.setattr(driver(), "ordinal", 3)
    x = jt.array([1.0, 2.0])
    capsule = x.__dlpack__(dl_device=(2, 3))
    tensor = contents(capsule)
    assert x.__dlpack_device__() == (tensor.device_type, tensor.device_id) == (2, 3)
    with pytest.raises(BufferError, match=r"\(2, 3\) cannot be exported to \(2, 0\)"):
        x.__dlpack__(dl_device=(2, 0))


def test_an_empty_var_is_exported_with_a_null_address(emulated_gpu):
    x = jt.zeros((0, 3))
    tensor = contents(_capsule := x.__dlpack__())
    assert (tensor.data, tensor.shape[:2]) == (None, [0, 3])
    assert x.__cuda_array_interface__["data"] == (0, False)


@pytest.mark.parametrize("is_donated", [False, True])
def test_a_consumers_queued_work_meets_no_reused_block(is_donated, emulated_gpu):
    device, gpu = device_named("cuda"), driver()
    x, theirs, stream = jt.array(ramp(8)), device.pool.allocate(32), gpu.new_stream()
    capsule = x.__dlpack__(stream=int(stream))
    gpu.cuMemcpyDtoDAsync(theirs.address, contents(capsule).data, 32, stream)
    y = x + 1 if is_donated else jt.ones(8)
    del x, capsule
    jt.sync([y, *[jt.array(-ramp(8)) for _ in range(3)]], True)
    gpu.cuStreamSynchronize(stream)
    assert_array_equal(device.read(theirs, FLOAT32, 8), ramp(8))
    assert not device.runner.returned_loans
