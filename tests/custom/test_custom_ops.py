import pytest

import jitloom as jt

pytestmark = pytest.mark.usefixtures("device")

HEADER = """
struct StepRampOp : Op {
    Var* output;
    double step;
    StepRampOp(NanoVector shape, NanoString dtype=ns_float32, float64 step=1);
    const char* name() const override { return "step_ramp"; }
    DECLARE_jit_run;
};
"""
SOURCE = """
#include <numeric>
#ifndef JIT
StepRampOp::StepRampOp(NanoVector shape, NanoString dtype, float64 step) : step(step) {
    flags.set(NodeFlags::_cpu, 1);
    CHECK(step != 0) << "a ramp needs a step";
    output = create_output(shape, dtype);
}
void StepRampOp::jit_prepare(JK& jk) {
    add_jit_define(jk, "T", output->dtype());
    jk << "«DIM=" << JK::hex1(output->shape.size());
}
#else
void StepRampOp::jit_run() {
    auto* xp = output->ptr<T>();
    index_t xstride0 = 1;
    for (index_t i = 0; i < output->num; i++) @x(i) = i * step @for(d, 0, DIM, + 100);
}
#endif
"""


def test_an_op_is_compiled_for_what_it_defines():
    ramp = jt.compile_custom_op(HEADER, SOURCE, "step_ramp")
    assert ramp([3], step=0.5).tolist() == [100, 100.5, 101]
    whole = ramp((2, 2), jt.int64)
    assert (whole.dtype, whole.tolist()) == ("int64", [[200, 201], [202, 203]])
    before = jt.stats()
    assert ramp(2, "float").tolist() == [100, 101]
    assert (jt.stats() - before).compiles == 0
    with pytest.raises(jt.JitloomError, match=r"source:6: .* a ramp needs a step"):
        ramp([3], step=0)
    with pytest.raises(TypeError, match="shape"):
        ramp()


def test_ops_from_files(tmp_path):
    files = {
        "extremes_op.h": """#pragma once
            #include "op.h"
            int larger(int a, int b);
            namespace jittor {
            struct ExtremesOp : Op {
                Var *x, *largest, *total;
                vector<Var*> rest;
                ExtremesOp(Var* x, const vector<Var*>& rest);
                void infer_shape() override;
                void run() override;
            };
            }""",
        "extremes_op.cc": """#include "var.h"
            #include "extremes_op.h"
            namespace jittor {
            ExtremesOp::ExtremesOp(Var* x, const vector<Var*>& rest) : x(x), rest(rest) {
                largest = create_output(nullptr, x->dtype());
                total = create_output({1}, ns_int64);
            }
            void ExtremesOp::infer_shape() { largest->set_shape(x->shape); }
            void ExtremesOp::run() {
                for (int i = 0; i < x->num; i++)
                    largest->ptr<int>()[i] = larger(x->ptr<int>()[i], rest[1]->ptr<int>()[i]);
                *total->ptr<int64>() = rest.size() + OFFSET;
            }
            }""",
        "helper.cc": "int larger(int a, int b) { return a > b ? a : b; }",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    paths = [tmp_path / name for name in files]
    module = jt.compile_custom_ops(paths, "-DOFFSET=40", return_module=True)
    largest, total = module.ops.extremes(jt.array([1, 9]), [jt.array([0, 0]), jt.array([5, 5])])
    assert (largest.tolist(), total.item()) == ([5, 9], 42)

    (tmp_path / "helper.cc").write_text("int larger(int a, int b) { return a + b; }")
    ops = jt.compile_custom_ops(paths, "-DOFFSET=40")
    assert ops.extremes(jt.array([1]), [jt.array([0]), jt.array([5])])[0].item() == 6


def test_a_write_to_an_input_reaches_that_var_alone():
    header = """
    struct MarkOp : Op {
        Var *x, *y;
        MarkOp(Var* x, Var* y) : x(x), y(y) { create_output({1}, ns_int32); }
        void run() override { x->ptr<int>()[1] = y->ptr<int>()[0] + 6; }
    };"""
    x = jt.array([[1, 2], [3, 4]]).transpose()
    twin, earlier = x.clone(), x * 10
    jt.compile_custom_op(header, "", "mark")(x, twin)
    assert x.tolist() == [[1, 7], [2, 4]]
    assert (twin.tolist(), earlier.tolist()) == ([[1, 3], [2, 4]], [[10, 30], [20, 40]])


def test_grad_is_built_of_other_ops_and_can_be_differentiated_again():
    header = """
    struct PowerOp : Op {
        Var *x, *y;
        int n;
        PowerOp(Var* x, int n, Var*) : x(x), n(n) { y = create_output(x->shape, x->dtype()); }
        void run() override {
            for (int i = 0; i < x->num; i++) y->ptr<float>()[i] = std::pow(x->ptr<float>()[i], n);
        }
        VarPtr grad(Var* out, Var* dout, Var* v, int v_index) override;
    };"""
    source = """
    #include "ops/op_register.h"
    static auto power = get_op_info("power").get_constructor<VarPtr, Var*, int, Var*>();
    static auto binary = get_op_info("binary").get_constructor<VarPtr, Var*, Var*, NanoString>();
    static auto number = get_op_info("number").get_constructor<VarPtr, float, Var*>();
    static auto absent = get_op_info("absent").get_constructor<VarPtr, Var*, Var*, NanoString>();
    VarPtr PowerOp::grad(Var* out, Var* dout, Var* v, int v_index) {
        if (v_index == 1) return nullptr;
        if (n < 0) return absent(out, out, ns_add);
        VarPtr slope = binary(power(x, n - 1, x), number(n, out), ns_multiply);
        return binary(slope, dout, ns_multiply);
    }"""
    power = jt.compile_custom_op(header, source, "power")
    x, other = jt.array([1.0, 2.0]), jt.array([0.0])
    y = power(x, 3, other)
    first = jt.grad(y * 2, x)
    assert (first.tolist(), jt.grad(first, x).tolist()) == ([6, 24], [12, 24])
    with pytest.warns(UserWarning, match="gradient is zero"):
        jt.grad(y, other)
    with pytest.raises(jt.GradientError, match="the op 'absent', which does not exist"):
        jt.grad(power(x, -1, other), x)


def test_an_output_without_a_shape_has_one_element():
    header = """
    struct FillOp : Op {
        Var* x;
        FillOp(Var* x) : x(x) { create_output(nullptr, x->dtype()); }
        void run() override { x->ptr<int>()[1] = 7; }
    };"""
    x = jt.array([1, 2])
    assert (jt.compile_custom_op(header, "", "fill")(x).shape, x.tolist()) == ([1], [1, 7])


def test_errors_name_their_cause(tmp_path):
    with pytest.raises(jt.CompileError, match="needs a struct OtherOp"):
        jt.compile_custom_op(HEADER, SOURCE, "other")
    with pytest.raises(jt.CompileError, match="type Thing, which Python cannot pass"):
        jt.compile_custom_op("struct AOp : Op { AOp(Thing t); };", "", "a")
    with pytest.raises(jt.CompileError, match=r"^source, line 2: nonsense;"):
        jt.compile_custom_op("struct AOp : Op { AOp() {} };", "\nnonsense;", "a")
    with pytest.raises(FileNotFoundError):
        jt.compile_custom_ops([tmp_path / "absent_op.cc"])
