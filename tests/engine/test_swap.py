"""`cpu_mem_limit` and `device_mem_limit`: the unlimited results, in less memory."""

import json
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from processes import run

import jitloom as jt
from jitloom import nn
from jitloom._engine.backends.cuda.cublas import WORKSPACE_BYTES

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the host's limit needs Linux")
MB = 1 << 20

TRAINING = """
import json, time, zlib, jitloom as jt
from jitloom import nn

def size(key):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if key in line) << 10

jt.flags.cpu_mem_limit = {limit}
jt.seed(1)
model = nn.Sequential(*[x for _ in range(24) for x in (nn.Linear(2048, 2048), nn.Tanh())])
x, found = jt.randn(8, 2048), []
with jt.no_grad():
    found += [zlib.crc32(model(x).numpy()) for _ in range(3)]
nn.SGD(model.parameters(), 0.1, momentum=0.9).step(model(x).sqr().sum())
found += [zlib.crc32(each.numpy()) for each in model.parameters()]
for _ in range(1000):
    if not 0 <= {limit} < size("VmRSS"):
        break
    time.sleep(0.01)
print(json.dumps([found, size("VmRSS"), size("VmHWM")]))
"""


LIMIT = 192 * MB


@on_linux
def test_a_model_of_twice_the_limit_gives_the_same_bits_within_it():
    (want, unlimited, _), (got, resident, peak) = (
        json.loads(run(TRAINING.format(limit=each))) for each in (-1, LIMIT)
    )
    assert got == want
    assert unlimited > 4 * LIMIT
    assert resident <= LIMIT
    assert peak < unlimited


@on_linux
@pytest.mark.slow
def test_the_peak_is_within_a_fifth_of_the_limit():
    """The slow tests run alone. Beside others, the thread that drops pages waits for a core."""
    *_, peak = json.loads(run(TRAINING.format(limit=LIMIT)))
    assert peak < 1.2 * LIMIT


@on_linux
def test_a_full_disk_raises_and_loses_nothing():
    program = """
import resource, pytest, jitloom as jt

kept = [jt.full([1 << 20], float(n)).sync() for n in range(8)]
(kept[0] * 2).sync()
resource.setrlimit(resource.RLIMIT_FSIZE, (10 << 20, -1))
with pytest.raises(MemoryError, match="cannot be swapped to .*too large"):
    jt.flags.cpu_mem_limit = 1 << 20
assert jt.flags.cpu_mem_limit == -1
resource.setrlimit(resource.RLIMIT_FSIZE, (33 << 20, -1))
jt.flags.cpu_mem_limit = 1 << 20
doubled = kept[3] * 2
with pytest.raises(MemoryError, match="cannot be swapped"):
    doubled.sync()
del kept[4:]
print([each.max().item() for each in (*kept, doubled.sync())])
"""
    assert run(program) == "[0.0, 1.0, 2.0, 3.0, 6.0]"


@on_linux
def test_a_child_and_its_parent_do_not_see_each_others_writes():
    program = """
import os, time, jitloom as jt

jt.flags.cpu_mem_limit = 0
x = jt.ones(1 << 23).sync()
x += 1
x.max().item()
written, done = os.pipe()
if not (child := os.fork()):
    os.read(written, 1)
    x += 10
    os._exit(int(x.max().item()))
x += 1
x.sync()
os.write(done, b".")
status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
time.sleep(0.05)
print(status, x.min().item(), x.max().item())
"""
    assert run(program, PYTHONWARNINGS="ignore") == "12 3.0 3.0"


@pytest.mark.parametrize("convert", [lambda f: f, jt.to_static], ids=["plain", "converted"])
def test_a_gpu_keeps_within_its_limit(convert, emulated_gpu):
    def train():
        jt.seed(1)
        model = nn.Sequential(*[x for _ in range(16) for x in (nn.Linear(64, 64), nn.Tanh())])
        optimizer, x = nn.SGD(model.parameters(), 0.1), jt.randn(2, 64)
        forward = convert(lambda x: model(x))
        output = forward(x).numpy()
        optimizer.step(forward(x).sqr().sum())
        return [output, *(each.numpy() for each in model.parameters())]

    with jt.flag_scope(device="reference"):
        want = train()
    emulated_gpu.memory.limit = (limit := 128 << 10) * 1.2 + WORKSPACE_BYTES
    with jt.flag_scope(device_mem_limit=limit):
        for got, each in zip(train(), want, strict=True):
            assert_allclose(got, each, atol=1e-5)


def test_a_new_limit_moves_arrays_off_the_gpu(emulated_gpu):
    arrays = [jt.array(np.full(1 << 14, n, np.float32)) for n in range(8)]
    with jt.flag_scope(device_mem_limit=2 << 16):
        assert emulated_gpu.memory.used <= 2 << 16
        assert_array_equal(sum(arrays).numpy(), 28)


@pytest.mark.parametrize("flag", ["cpu_mem_limit", "device_mem_limit"])
def test_a_limit_is_a_number_of_bytes(flag):
    with pytest.raises(TypeError, match=f"{flag} is a number of bytes"):
        setattr(jt.flags, flag, "8G")
