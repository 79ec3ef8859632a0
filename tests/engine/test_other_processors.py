"""The generated C, with every library call, compiles for processors that this machine may lack."""

import importlib.util
import json
import platform
import shutil
import subprocess
import sys
from functools import cache

import pytest
from processes import run

from jitloom._engine.backends.compiled import header
from jitloom._engine.backends.cpu import host
from jitloom._engine.backends.cpu.toolchain import FLAGS

UNITS = """
import contextlib, json, jitloom as jt, numpy as np
from jitloom import nn
from jitloom._engine.backends import kernel_cache as building
from jitloom._engine.backends.cpu import host

host.BASELINE = host.AVX2 = host.AVX512 = host.NEON = host.{instructions}
features = np._core._multiarray_umath.__cpu_features__
features.update(dict.fromkeys(["AVX512_SKX", *host.AVX512.extensions], True))
sources = []

def collect(_, wanted):
    sources.extend(wanted)
    raise StopIteration

building.Builder.build = collect
new = lambda *shape, dtype="float32": jt.array(np.ones(shape), dtype)
image, weight, x = new(2, 64, 24, 24), new(64, 64, 3, 3), new(37, 21)
convolved = nn.relu(nn.conv2d(image, weight, padding=1))
whole = new(19, dtype="int8") // new(19, dtype="int64")
results = [
    *jt.grad(convolved, [image, weight]), convolved, nn.softmax(x @ new(21, 900), 1),
    new(30, 30, dtype="float64") @ new(30, 30, dtype="float64"), x.argsort(1)[0], x.cumsum(1),
    (x.sin() + x.cos()).log1p().expm1().floor().erf().sqrt() ** x, x[whole].max(1),
    (x.float16() + jt.rand(37, 21).bfloat16()) > 0, new(100_000).tanh().sum(),
    x.t() + new(21, 37), x[:, ::2] + x[:, 10:], x.uint8()[:, ::3].float64()[::-1, ::-1].erf(),
    x.tan().asin().sinh().atanh() % x, x.float64().sin().expm1().log1p(),
    x.bfloat16() @ new(21, 90, dtype="bfloat16"),
    x.int8().int32() @ new(21, 90, dtype="int8").int32(),
]
attended = nn.scaled_dot_product_attention(x, x, x, new(37, 37, dtype="bool"), dropout_p=0.1)
results += [attended, jt.grad(attended.sqr(), x)]
for compute in (
    lambda: jt.sync([*results, jt.fft.rfft(x).real]),
    lambda: jt.linalg.inv(new(20, 3, 3)),
    lambda: jt.linalg.qr(x),
):
    with contextlib.suppress(StopIteration):
        compute()
print(json.dumps([building._unit(each) for each in building._batches(set(sources), 1)]))
"""


@cache
def units(instructions):
    return json.loads(run(UNITS.format(instructions=instructions)))


ZIG = [sys.executable, "-m", "ziglang", "cc"] if importlib.util.find_spec("ziglang") else None
IS_X86 = platform.machine() == "x86_64"


def found(name):
    return [name] if shutil.which(name) else None


@pytest.mark.parametrize(
    ("instructions", "compiler"),
    [
        pytest.param("AVX512", IS_X86 and found("gcc"), id="AVX-512 by GCC"),
        pytest.param("AVX512", IS_X86 and ZIG, id="AVX-512 by Clang"),
        pytest.param("NEON", found("aarch64-linux-gnu-gcc"), id="aarch64 by GCC"),
        pytest.param("NEON", ZIG and [*ZIG, "-target", "aarch64-linux-gnu"], id="aarch64 by Clang"),
    ],
)
def test_every_kind_of_kernel_compiles(instructions, compiler, tmp_path):
    if not compiler:
        pytest.skip("that compiler is not installed")
    text = "".join(units(instructions))
    for name in ("gemm", "winograd_conv", "winograd_weight_grad", "fft", "small_matrices", "qr"):
        assert f"    {name}(args" in text
    assert "    attention_gradient(args" in text
    assert "    quantized_gemm(args" in text
    assert ("#define FMA VDPBF16PS" in text) == (instructions == "AVX512")
    chosen, source = getattr(host, instructions), tmp_path / "kernels.c"
    # Unless it is an error, a builtin that the target lacks becomes a call of nothing.
    flags = [*(flag for flag in FLAGS if flag != "-w"), "-Werror=implicit-function-declaration"]
    flags += [*chosen.flags, f"-DLANES={chosen.lanes}", "-c", "-o", tmp_path / "kernels.o"]
    for unit in units(instructions):
        source.write_text(unit)
        result = subprocess.run([*compiler, *flags, source], capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[:3000]


@pytest.mark.skipif(not (IS_X86 and found("gcc")), reason="needs GCC for x86-64")
@pytest.mark.parametrize(("instructions", "masked"), [("AVX2", "vmaskmovps"), ("AVX512", "{%k")])
@pytest.mark.parametrize(
    "body", ["*v = load_masked_f32(p, tail_mask(n));", "store_partial_f32(p, *v, n);"]
)
def test_part_of_a_vector_moves_in_one_masked_instruction(instructions, masked, body):
    chosen = getattr(host, instructions)
    source = header("cpu/base.h", "index.h", "scalar.h", "cpu/vector.h")
    source += f"void move(f32_t *p, f32 *v, int n) {{ {body} }}"
    command = ["gcc", *FLAGS, *chosen.flags, f"-DLANES={chosen.lanes}", "-S", "-xc", "-o-", "-"]
    assembly = subprocess.check_output(command, input=source, text=True)
    assert any(masked in line and "(%rdi)" in line for line in assembly.splitlines())
    assert "\tj" not in assembly  # no loop over the lanes
