"""`jt.export` to a shared library, which gives what the model gives, at any sizes that it takes."""

import itertools
import math
import re
import runpy
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from native_library import CProgram, Library, LibraryError, Tensor, built

import jitloom as jt
import jitloom.torch as torch
from jitloom import InputSpec, nn
from jitloom._capture.program.numbers import FUNCTIONS
from jitloom._engine.backends.cpu import host
from jitloom._engine.layers.trees import tree_leaves
from jitloom._interop import exported_model
from jitloom._interop.native import instruction_sets, writer
from jitloom.cli import main

pytestmark = pytest.mark.usefixtures("on_reference")

ROOT = Path(__file__).parents[2]
on_x86 = pytest.mark.skipif("avx2" not in instruction_sets.NAMED, reason="it is about x86")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.so"


def exported(function, path, *specs, runner=Library, **options):
    jt.export(function, path, list(specs), **options)
    return runner(path)


def assert_agree(library, function, *arrays, tolerance=1e-4):
    is_torch = isinstance(function, torch.nn.Module)
    inputs = [torch.tensor(x) if is_torch else jt.array(x, x.dtype.name) for x in arrays]
    results = tree_leaves(function(*inputs))
    wanted = [np.asarray(x.detach().numpy() if hasattr(x, "detach") else x) for x in results]
    for got, want in zip(library(*arrays), wanted, strict=True):
        np.testing.assert_allclose(got, want, tolerance, tolerance / 10, strict=True)


def floats(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def convolutional():
    layers = nn.Conv2d(2, 8, 3, padding=1), nn.BatchNorm(8), nn.Relu(), nn.MaxPool2d(2)
    net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(128, 3))
    net(jt.randn(4, 2, 8, 8)).sync()
    return net.eval()


def invented():
    layer = runpy.run_path(ROOT / "examples" / "invented_layer.py")["DistanceConv"]
    return nn.Sequential(layer(1, 8, 3), lambda x: x.max([2, 3]), nn.Linear(8, 2))


MODELS = {
    "convolutional": (convolutional, [2, 8, 8]),
    "encoder": (
        lambda: torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(),
        [5, 8],
    ),
    "lstm": (lambda: torch.nn.LSTM(8, 4, batch_first=True), [5, 8]),
    "invented": (invented, [1, 10, 10]),
    "quantised": (lambda: jt.quantize(nn.Sequential(nn.Linear(64, 16)), "int4"), [64]),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_from_a_c_program(path, rng, name):
    build, shape = MODELS[name]
    model = build()
    program = exported(model, path, InputSpec(["batch", *shape]), runner=CProgram)
    for batch in 1, 2, 19, 32:
        assert_agree(program, model, floats(rng, batch, *shape))


def test_the_manuals_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    section = (ROOT / "docs/deployment.md").read_text("utf-8").partition("## A native library")[2]
    python, c = (re.search(rf"(?s)```{x}\n(.*?)```", section)[1] for x in ("python", "c"))
    exec(python, names := {})
    (source := tmp_path / "main.c").write_text(c)
    printed = subprocess.check_output(built(source, tmp_path / "iris.so"), env={}).split()
    wanted = names["model"](jt.array([[5.1, 3.5, 1.4, 0.2], [6.7, 3.0, 5.2, 2.3]])).numpy()
    np.testing.assert_allclose(np.float32(printed), wanted.ravel(), atol=1e-4)


def halved(x):
    history, count = [x], 0
    while x.abs().max() > 1:
        x = x / 2 if x.sum() > 0 else x / -3
        history.append(x)
        count += 1
    return jt.stack(history).transpose(1, 2), count, x[: (x > 0).sum().item()], x, x


def test_control_flow_and_sizes_that_depend_on_data(path, rng):
    library = exported(halved, path, InputSpec([None, 2]))
    for rows, scale in itertools.product((1, 2, 7), (0.1, -1.5, 3000)):
        assert_agree(library, halved, np.abs(floats(rng, rows, 2)) * scale)


def test_a_sharded_loop_serves_several_threads_with_the_same_bits(path, rng):
    weight = jt.randn(4, 4) / 2

    def recurrent(x):
        return jt.scan(lambda h, row: (((h + row) @ weight).tanh(), h), x[0], x)

    pooled, alone = exported(recurrent, path, InputSpec([None, 64, 4])), Library(path, threads=1)
    inputs = [floats(rng, steps, 64, 4) for steps in range(1, 2000, 80)]
    assert_agree(alone, recurrent, inputs[1])
    with ThreadPoolExecutor(4) as threads:
        results = [*zip(threads.map(pooled, inputs), threads.map(alone, inputs), strict=True)]
    for x, (first, second) in zip(inputs, results, strict=True):
        np.testing.assert_equal((first, second), (alone(x), first))


def test_a_models_weights_are_held_once_and_packed(path, rng):
    net = nn.Sequential(*[nn.Linear(256, 256, bias=False) for _ in range(3)])
    weights = [each.numpy() for each in net.parameters()]
    library = exported(net, path, InputSpec(["batch", 256]), specialize=[{"batch": 3}])
    for batch in 1, 3, 300:
        x = floats(rng, batch, 256)
        wanted = x @ weights[0].T @ weights[1].T @ weights[2].T
        np.testing.assert_allclose(library(x)[0], wanted, atol=1e-4)
    content = path.read_bytes()
    assert len(content) < 4 * weights[0].nbytes
    assert not any(each[0].tobytes() in content for each in weights)


def test_bad_inputs_give_a_status_and_a_message(path):
    def picked(x, y, n, u):
        assert x.min() >= 0, 'not "negative" %s??/'
        return x[n] + y[0], u + x, n, jt.rand(x.shape)

    specs = InputSpec(["n"]), InputSpec(["n"]), InputSpec([1], "int32"), InputSpec([None])
    library, ones, zero = exported(picked, path, *specs), np.ones(3, np.float32), np.int32([0])
    for arrays, text in [
        ((-ones, ones, zero, ones), r'FAILED: AssertionError: not "negative" %s\?\?/'),
        (
            (ones, ones, zero + 3, ones),
            r"BAD_INDEX: .*3 is out of range for size 3, at test_native",
        ),
        ((ones, ones[:1], zero, ones), "BAD_INPUT: m got both 3 and, in y, 1 as n"),
        ((ones, ones, ones[:1], ones), r"BAD_INPUT: m expects n to be int32\[1\], but got float32"),
        ((ones[None], ones, zero, ones), r"float32\[n\], but got float32\[1, 3\]"),
        ((ones, ones, zero, ones[:2]), r"BAD_INPUT: .*, int32\[1\], float32\[2\]"),
    ]:
        with pytest.raises(LibraryError, match=text):
            library(*arrays)
    for field, value in ("data", None), ("shape", None), ("rank", -1), ("dtype", 99):
        setattr(bad := Tensor.of(ones), field, value)
        with pytest.raises(LibraryError, match="BAD_INPUT"):
            library.run(bad, *map(Tensor.of, (ones, zero, ones)))
    first, second = (library(ones, ones, zero - 3, ones) for _ in range(2))
    np.testing.assert_equal(first[:3], [[2], [2, 2, 2], [-3]])
    assert not np.array_equal(first[3], second[3])


def test_numbers_are_pythons(tmp_path):
    """One library works out the call that its input picks."""
    calls = [(name, args) for name in FUNCTIONS for args in _arguments(name)]
    calls = [(name, args, _result(name, args)) for name, args in calls]
    calls = [each for each in calls if each[2] is not TypeError]
    block = [("read", 0, 1)]
    for number, (name, args, _) in enumerate(calls):
        call = "calculate", name, [("value", x) for x in args], 3
        block += ("calculate", "eq", [("variable", 1), ("value", number)], 2), ("if", 2, [call], [])
    picker = exported_model.Input("n", InputSpec([], "int64"), 0, ())
    result = exported_model.Output("y", ("variable", 3))
    model = exported_model.ExportedModel("numbers", [picker], [], (), tuple(block), [result])
    writer.write(model, tmp_path / "m.so")
    library = Library(tmp_path / "m.so")
    assert {name for name, _, _ in calls} == set(FUNCTIONS)
    for number, (name, args, wanted) in enumerate(calls):
        try:
            found = library(np.int64(number))[0].item()
        except LibraryError:
            found = ArithmeticError
        assert repr(found) == repr(wanted), (name, args)


def _arguments(name):
    if name.startswith("slice"):
        return itertools.product([5], *[(None, -7, 2)] * 2, (None, -2))
    if name in ("range_length", "choose"):
        return itertools.product((0, 1), (-5, 8), (3, -2))
    pairs = (7, -2), (-7, 2), (True, True), (7, 0), (-2.55, 1), (7, -0.75), (math.inf, 2)
    return [*zip((0, -2, 2.5, -0.75, math.inf)), *(pairs if name != "int" else ())]


def _result(name, args):
    try:
        result = FUNCTIONS[name](*args)
    except (ArithmeticError, ValueError):
        return ArithmeticError
    except TypeError:
        return TypeError
    return ArithmeticError if isinstance(result, complex) else result


def test_two_models_link_into_one_program(tmp_path):
    paths = tmp_path / "twice.so", tmp_path / "2 halves.so"
    for path, factor in zip(paths, (jt.array([2.0]), jt.array([0.5])), strict=True):
        jt.export(lambda x, factor=factor: x * factor, path, [InputSpec([1])])
    (source := tmp_path / "main.c").write_text("""
        #include "twice.h"
        #include "2 halves.h"
        int main(void) {
            jitloom_tensor x = {(float[]){8}, JITLOOM_FLOAT32, 1, (int64_t[]){1}}, y, z;
            twice_model *a;
            model_2_halves_model *b;
            if (twice_create(&a, 0) || twice_run(a, &x, &y)) return 1;
            if (model_2_halves_create(&b, 0) || model_2_halves_run(b, &x, &z)) return 1;
            return *(float *)y.data + *(float *)z.data;
        }""")
    assert subprocess.call(built(source, *paths)) == 20
    symbols = subprocess.check_output(["nm", "-Dj", "--defined-only", paths[0]], text=True).split()
    assert symbols == [f"twice_{x}" for x in ("create", "free", "free_outputs", "message", "run")]


@on_x86
def test_the_command_builds_for_a_named_instruction_set(path, rng, capsys):
    layer, saved = nn.Linear(128, 72), path.with_suffix(".jit")
    jt.jit.save(layer, saved, [InputSpec([None, 128])])
    command = ["export", str(saved), str(path), "--instruction-set", "baseline", "--specialize"]
    assert main([*command, "rows=2"]) == 1
    assert "every one of ['x_0']" in capsys.readouterr().err
    assert main([*command, "x_0=2"]) == 0
    for batch in 1, 2, 9:
        assert_agree(Library(path), layer, floats(rng, batch, 128))
    assert not re.search(rb"%[yz]mm", subprocess.check_output(["objdump", "-d", path]))


@on_x86
def test_it_refuses_a_processor_that_lacks_a_feature(path, monkeypatch):
    if not (features := instruction_sets.features(host.instruction_set())):
        pytest.skip("this processor has only the baseline")
    reserved_bit = "has_cpuid(1, 0, ECX, 16, 6)"
    monkeypatch.setitem(instruction_sets.FEATURE_TESTS, min(features), reserved_bit)
    with pytest.raises(LibraryError, match=f"BAD_PROCESSOR: .* avx.* lacks {min(features)}"):
        exported(lambda x: x, path, InputSpec([1]))


def test_every_feature_has_a_test():
    for target in instruction_sets.NAMED.values():
        assert instruction_sets.features(target) <= instruction_sets.FEATURE_TESTS.keys()


def test_what_cannot_be_exported_leaves_the_old_file(path, monkeypatch):
    def custom(x):
        return jt.code(x.shape, x.dtype, [x], cpu_src="@out(0) = @in0(0);")

    path.write_text("old")
    for function, options, error, text in [
        (custom, {}, jt.ConversionError, "code.*test_native.py"),
        (jt.exp, {"instruction_set": "sse9"}, ValueError, "instruction sets .* but got 'sse9'"),
        (jt.exp, {"specialize": {"x_0": 1}}, ValueError, "list of dicts"),
        (jt.exp, {"opset": 17}, TypeError, "opset"),
    ]:
        with pytest.raises(error, match=text):
            exported(function, path, InputSpec([None]), **options)
    monkeypatch.setenv("CC", "false")
    with pytest.raises(jt.CompileError):
        exported(jt.exp, path, InputSpec([None]))
    assert [each.read_text() for each in path.parent.iterdir()] == ["old"]
