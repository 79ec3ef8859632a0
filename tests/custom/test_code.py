import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jitloom as jt
from jitloom._jittor.custom.code import _compiled

pytestmark = pytest.mark.usefixtures("device")

EACH = "for (int i = 0; i < in0_shape0; i++)"


def scaled(x, scale):
    source = f"""
        {EACH} for (int j = 0; j < in0_shape1; j++)
            @out(i, j) = @in0(i, j) * data["scale"] + j;  // an @ in a comment is no macro
    """
    return jt.code(x.shape, x.dtype, [x], cpu_src=source, data={"scale": scale})


def test_new_sizes_and_data_compile_nothing(rng):
    scaled(jt.array(np.ones((2, 3), np.float32)), 1)
    before = jt.stats()
    for shape, scale in (((4, 5), 2), ((1, 1), 0.25), ((0, 3), -1), ((7, 2), 8)):
        x = rng.integers(9, size=shape).astype(np.float32)
        assert_array_equal(scaled(jt.array(x), scale).numpy(), x * scale + np.arange(shape[1]))
    assert (jt.stats() - before).compiles == 0


def test_inputs_arrive_row_major_and_results_fuse_on():
    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    y = scaled(jt.array(x).transpose() + 1, 2)
    assert_array_equal((y * 2).numpy(), ((x.T + 1) * 2 + np.arange(3)) * 2)


def test_the_profiler_sees_it():
    x = jt.array(np.ones((2, 3), np.float32))
    with jt.profile_scope(log_silent=1) as report:
        scaled(x, 1).sync()
    assert [(row[0], row[2]) for row in report[1:]] == [("cpu_src", "1")]


def test_data_is_read_when_asked_for():
    source = '@out(0) = data.count("a") + data["b"];'
    assert jt.code([1], "float64", cpu_src=source, data={"b": 1 / 3}).item() == 1 / 3
    with pytest.raises(jt.JitloomError, match='data has no key "b"'):
        jt.code([1], "float64", cpu_src=source).sync()


def test_gradient_sources_sum_over_outputs():
    a, b = jt.array([1.0, 2.0]), jt.array([3.0, 4.0])
    product, exponential = jt.code(
        [a.shape, a.shape],
        [a.dtype, a.dtype],
        [a, b],
        cpu_header="@alias(a, in0) @alias(b, in1)",
        cpu_src=f"{EACH} @out0(i) = @a(i) * @b(i), @out1(i) = std::exp(@a(i));",
        cpu_grad_src=[f"{EACH} @out(i) = @dout(i) * (pout_p == pout0_p ? @b(i) : @pout(i));"],
    )
    gradient = jt.grad(product * 2 + exponential, a)
    assert_allclose(gradient.numpy(), np.exp([1, 2]) + np.array([6, 8]), rtol=1e-6)
    with pytest.warns(UserWarning, match="gradient is zero"):
        jt.grad(product, b)
    with pytest.raises(jt.GradientError, match="cannot be differentiated again"):
        jt.grad(gradient, a)


def positives(x, bound, fix=True):
    source = """
        @alias(kept, out0)
        int count = 0;
        for (int i = 0; i < in0->num; i++) count += in0_p[i] > 0;
        if (data["fix"]) kept->set_shape({count});
        for (int i = 0, n = 0; i < in0->num; i++) if (@in0(i) > 0) @kept(n++) = @in0(i);
    """
    return jt.code([-bound], x.dtype, [x], cpu_src=source, data={"fix": fix})


def test_set_shape_fixes_an_upper_bound():
    assert (positives(jt.array([3, -1, 4, 0]), 4) + 1).tolist() == [4, 5]
    assert positives(jt.array([-1]), 1).shape == [0]
    with pytest.raises(jt.JitloomError, match=r"set_shape got \[3\].*room for 2"):
        positives(jt.array([1, 2, 3]), 2)
    with pytest.raises(jt.ShapeError, match="set_shape"):
        positives(jt.array([1]), 1, fix=False)


def test_outputs_are_written_in_place_and_earlier_results_are_not():
    source = "for (int i = 1; i < in0_shape0; i++) @out(i) += @in0(i - 1);"
    x, target = jt.array([1, 2, 3]), jt.array([10, 20, 30])
    earlier, copy = target * 1, target.clone()
    assert jt.code(inputs=[x], outputs=[target], cpu_src=source)[0] is target
    assert target.tolist() == [10, 21, 32]
    assert earlier.tolist() == copy.tolist() == [10, 20, 30]
    jt.code([x], [x], source)
    assert x.tolist() == [1, 3, 6]


def test_compile_time_macros():
    source = """
        @define(BASE, @{in0_dim * 10})
        const char* mail = "a@b";
        @for(k, 0, in0_dim,
            index_t extent@k = in0_shape@k;
        )
        int down[] = {@for(k, 2, -1, -1, @k,)};
        @out(0) = BASE + extent0 @for(k, 1, @in0_dim, * extent@k);
        @out(1) = @if(@strcmp(@in0_type, int16) == 0 && in0_dim > 2, sizeof(in0_type), -1);
        @out(2) = down[0] * 100 + down[2] + mail[1];
        @out(3) = in0->size + in0_stride0 * 1000 + @is_def(BASE) + @is_def(OTHER);
    """
    y = jt.code([4], "int32", [jt.array(np.zeros((2, 3, 4), np.int16))], cpu_src=source)
    assert y.tolist() == [54, 2, 200 + ord("@"), 12049]


def test_16_bit_floats_convert_as_numpy_does(rng):
    wide = rng.integers(1 << 32, size=1 << 16, dtype=np.uint32).view(np.float32)
    patterns = np.arange(1 << 16, dtype=np.uint16)
    inputs = [wide, patterns.view(np.float16), patterns.view(ml_dtypes.bfloat16)]
    dtypes = ["float16", "bfloat16", "float32", "float32"]
    source = (
        f"{EACH} @out0(i) = @in0(i), @out1(i) = @in0(i), @out2(i) = @in1(i), @out3(i) = @in2(i);"
    )
    results = jt.code([wide.shape] * 4, dtypes, list(map(jt.array, inputs)), cpu_src=source)
    with np.errstate(all="ignore"):
        wanted = [wide.astype(np.float16), wide.astype(ml_dtypes.bfloat16), *inputs[1:]]
        for result, want in zip(results, wanted, strict=True):
            assert_array_equal(result.numpy().astype(np.float32), want.astype(np.float32))


def test_options_reach_the_compiler_and_a_changed_header_is_noticed(tmp_path):
    def run(base):
        _compiled.cache_clear()  # as in a new process, which has only the disk cache
        (tmp_path / "mine.h").write_text(f"constexpr int base = {base};")
        header = '#include "op.h"\n#include "mine.h"\nusing namespace jittor;'
        with jt.flag_scope(compile_options={f"FLAGS: -I {tmp_path} -DEXTRA=2": 1, "other": 1}):
            return jt.code([1], "int32", cpu_header=header, cpu_src="@out(0) = base + EXTRA;")

    assert (run(10).item(), run(20).item()) == (12, 22)


def test_options_come_from_inputs_and_are_too_late_on_a_result():
    x = jt.array([1])
    x.compile_options = {"FLAGS: -DEXTRA=5": 1}
    y = jt.code([1], "int32", [x, np.array([2])], "@out(0) = @in0(0) + @in1(0) + EXTRA;")
    assert y.item() == 8
    y.compile_options = x.compile_options
    with pytest.warns(UserWarning, match="already been compiled"):
        y.compile_options = {"FLAGS: -O3": 1}
    with pytest.raises(ValueError, match="already been compiled, without -DEXTRA=6"):
        y.compile_options = {"FLAGS: -DEXTRA=6": 1}


def test_a_write_to_an_input_reaches_that_var_alone():
    a, b, c = jt.array([[1, 2], [3, 4]]).transpose(), jt.array([0, 1]), jt.array([5])
    twin, earlier = b.clone(), b * 10
    source = "@in0(0, @in1(@in1(1))) = 9; @count(0)++; in2_p[0] += 1; @out(0) = @in0(0, 1);"
    y = jt.code([1], "int32", [a, b, c], source, cpu_header="@alias(count, in1)")
    assert (a.tolist(), b.tolist(), c.item(), y.item()) == ([[1, 9], [2, 4]], [1, 1], 6, 9)
    assert (twin.tolist(), earlier.tolist()) == ([0, 1], [0, 10])


@pytest.mark.parametrize(
    "source",
    [
        "int* p = in0_p; p[1] = 7;",
        "in0->ptr<int>()[1] = 7;",
        "*(int*)&@in0(1) = 7;",
        "int seven = 7; std::swap(@in0(1), seven);",
        "#define SET(x) (x) = 7\nSET(@in0(1));",
    ],
)
def test_a_write_by_any_route_reaches_that_var_alone(source):
    x = jt.array([1, 2])
    twin, earlier = x.clone(), x * 10
    y = jt.code([1], "int32", [x, x, twin], source + "@out(0) = @in1(1) * 10 + @in2(1);")
    assert (x.tolist(), y.item()) == ([1, 7], 72)
    assert (twin.tolist(), earlier.tolist()) == ([1, 2], [10, 20])


def test_an_input_that_is_only_subscripted_is_not_copied():
    x = jt.array(np.ones(1 << 16, np.float32)).sync()
    original = x._stored
    seen = jt.code([1], "int64", [x], "@out(0) = (int64)in0_p;").item()
    const = "@out(0) = std::is_const_v<std::remove_reference_t<decltype(@in0(0))>>;"
    assert seen != original.memory.address
    assert jt.code([1], "bool", [x], const).item()


def test_an_unwritten_input_keeps_its_numpy_view():
    x = jt.array([1.0, float("nan")])
    view = x.data
    jt.code([1], "float32", [x], "float* p = in0_p; @out(0) = p[0];")
    view[0] = 5
    assert x[0].item() == 5


def test_gradients_see_a_written_input_and_may_not_write_one():
    x, note = jt.array([2.0]), jt.zeros(1)
    forward = "*in1_p = 3; @out(0) = @in0(0) * 3;"
    y = jt.code([1], "float32", [x, note], forward, ["*dout_p *= @in1(0); @out(0) = @dout(0);"])
    assert jt.grad(y, x).item() == 3
    y = jt.code([1], "float32", [x, note], forward, ["*in0_p = 0;"])
    with pytest.raises(jt.GradientError, match="wrote to an input"):
        jt.grad(y, x).sync()
    assert x.item() == 2
    with pytest.raises(jt.ShapeError, match="changed the shape of input 0"):
        jt.code([1], "float32", [x], "in0->set_shape({1, 1});")


def test_a_failed_check_raises_with_its_line():
    y = jt.code([1], "int32", [jt.array([1, 2, 3])], '\nCHECKop(in0->num,<,2) << "too long";')
    with pytest.raises(jt.JitloomError, match=r"cpu_src:2: check failed.* with 3 and 2 too long"):
        y.sync()


def test_a_compiler_error_quotes_the_users_line():
    source = "@for(k, 0, 3,\n  int x@k = 0;\n)\n/* two\nlines */\n@out(0) = missing;"
    with pytest.raises(jt.CompileError, match=r"^cpu_src, line 6: @out\(0\) = missing;") as error:
        jt.code([1], "int32", cpu_src=source)
    assert "cpu_src:6:" in str(error.value)


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("@in1(0);", "@in1 is not defined; the arrays are in0, out0"),
        ("@in0(0, 1);", "@in0 has 1 axes, but got 2"),
        ("@in0(0;", "never closed"),
        ("@nothing;", "@nothing is not defined"),
        ("@alias(a, in7)", "in7, which is no input or output"),
        ("@alias(a, in0) @alias(a, out0)", "already an alias of in0"),
        ("@for(i, 0, in0_shape0, ;)", "not an integer that is known when compiling"),
        ("@for(i, 0, 99999, ;)", "repeat more than"),
        ("@if(1)", "takes 2 arguments"),
    ],
)
def test_a_bad_macro_is_named(source, problem):
    with pytest.raises(jt.CompileError, match=rf"(?s)^cpu_src, line 2: .*{problem}"):
        jt.code([1], "int32", [jt.array([1])], cpu_src=f"\n{source}")


def test_bad_arguments():
    x = jt.array([1.0])
    with pytest.raises(ValueError, match="needs cpu_src or cuda_src"):
        jt.code([1], "float32", [x])
    with pytest.raises(TypeError, match="cpu_grad_src as a list"):
        jt.code([1], "float32", [x], ";", cpu_grad_src=";")
    with pytest.raises(TypeError, match="names and numbers"):
        jt.code([1], "float32", [x], ";", data={"a": "b"})
    with pytest.raises(TypeError, match="takes Vars as inputs"):
        jt.code([1], "float32", [1.0], ";")
    with pytest.raises(jt.ShapeError, match="only its first extent"):
        jt.code([2, -1], "float32", [x], ";")
    with jt.flag_scope(use_cuda=0), pytest.raises(jt.DeviceError, match="only cuda_src"):
        jt.code([1], "float32", [x], cuda_src=";")
