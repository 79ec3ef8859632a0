"""`jt.export` to ONNX: ONNX Runtime gives what the model gives, at any sizes that it takes."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from onnx_runtime import Session

import jitloom as jt
from jitloom import InputSpec, nn
from jitloom._engine.layers.trees import tree_leaves
from jitloom._interop.onnx import writer
from jitloom.cli import main

pytestmark = pytest.mark.usefixtures("on_reference")

TESTS = Path(__file__).parents[1]
SHAPE_OPS = {"Shape", "Gather", "Unsqueeze", "Concat", "Reshape", "Identity"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def exported(function, path, *specs, **options):
    jt.export(function, path, list(specs), **options)
    return Session(path)


def assert_agree(session, function, *arrays):
    results = tree_leaves(function(*[jt.array(each, each.dtype.name) for each in arrays]))
    wanted = [np.asarray(x.numpy() if isinstance(x, jt.Var) else x) for x in results]
    for got, want in zip(session(*arrays), wanted, strict=True):
        np.testing.assert_allclose(got, want, 1e-4, 1e-5, strict=True)


def floats(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def convolutional():
    layers = nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm(4), nn.Relu(), nn.MaxPool2d(2)
    net = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))
    net(jt.randn(4, 2, 8, 8)).sync()
    return net.eval()


@pytest.mark.parametrize("opset", [11, 13, 17, None])
def test_known_layers_are_ops_of_onnx(path, rng, opset):
    net = convolutional()
    session = exported(net, path, InputSpec(["batch", 2, None, None]), opset=opset)
    wanted = ["Conv", "BatchNormalization", "Relu", "MaxPool", "GlobalAveragePool", "Gemm"]
    assert [op for op in session.ops if op not in SHAPE_OPS] == wanted
    assert (session.dims("x"), session.dims("output")) == (["batch", 2, "x_2", "x_3"], ["batch", 3])
    for shape in (3, 2, 8, 11), (1, 2, 2, 2):
        assert_agree(session, net, floats(rng, *shape))


def test_an_invented_layer_goes_by_its_primitives(path, rng):
    invented = runpy.run_path(TESTS.parent / "examples" / "invented_layer.py")["DistanceConv"]
    net = nn.Sequential(invented(1, 8, 3), lambda x: x.max([2, 3]), nn.Linear(8, 2))
    jt.jit.save(net, saved := path.with_suffix(".jit"), [InputSpec([None, 1, 10, 10])])
    assert main(["export", str(saved), str(path), "--output-names", "logits"]) == 0
    session = Session(path)
    assert "Gemm" in session.ops
    assert session.dims("logits") == ["x_0", 2]
    for batch in 4, 1:
        assert_agree(session, net, x := floats(rng, batch, 1, 10, 10))
        assert_agree(session, jt.jit.load(saved), x)


def test_an_invented_product_is_a_matrix_product(path, rng):
    def product(a, b):
        return (a.unsqueeze(2) * b.unsqueeze(0)).sum(1)

    def einsum(a, b):
        return jt.linalg.einsum("ij,jk->ki", a, b)

    for function in product, einsum:
        session = exported(function, path, InputSpec([None, 3]), InputSpec([3, 4]))
        assert_agree(session, function, floats(rng, 5, 3), floats(rng, 3, 4))
    assert "MatMul" in session.ops


def written(x, n):
    y, z = x.clone(), x.clone()
    y[1:, ::2], z[:, 1] = -1, x[:, 0]
    z[:, n] = x[:, :3]
    return y, z, x.scatter(1, n.broadcast([x.shape[0], 3]), x, "add")


def integers(x, n):
    k = (x * 9).int32()
    bits = k & 5, k | 5, k ^ 5, ~k, k << 2, k >> 1, k.int8() * 50, k.uint8() // 3
    return *bits, k // -4, k % -4, k // n[1], (k > 0) ^ (k < 3), (k > 0).any(1), (k > -9).all(0)


FUNCTIONS = {
    "maths": lambda x, n: [f(x) for f in (jt.expm1, jt.erf, jt.round, jt.tan, lambda x: x % -0.3)],
    "edges": lambda x, n: (jt.log1p(x.abs() * 1e-6) * 1e6, jt.atan2(x, x.flip(1)), x // 0.25),
    "integers": integers,
    "views": lambda x, n: (x.t().reshape(-1), x[::-1, 1::2], x[-1], x[:2], jt.roll(x, 1, 0)),
    "lookups": lambda x, n: (x[:, n], x[:, -n], x.gather(1, n.broadcast([x.shape[0], 3]))),
    "masks": lambda x, n: (x.tril(), x.reindex([4, 3], ["i0 - i1", "i0"], overflow_value=7)),
    "pads": lambda x, n: [nn.pad(x[None], [1, 2], mode) for mode in ("constant", "reflect")],
    "writes": written,
    "windows": lambda x, n: x.reindex_reduce("maximum", [3, 2], ["i0 % 3", "i1 / 2"]),
    "reductions": lambda x, n: (x.prod(0), x.argmax(1), x.std(), (x / (x > 0)).sqrt().max(1)),
    "rows": lambda x, n: (x.cumsum(0), x.cumprod(1), x.sqrt().argsort(1, descending=True)[0]),
    "numbers": lambda x, n: (x * x.shape[0] ** -0.5, x.shape[0] // 2, x[: n[0].item()]),
    "adaptive": lambda x, n: nn.AdaptiveAvgPool2d((2, 3))(x[None, None]),
    "gradient": lambda x, n: jt.grad(nn.softmax(x @ x.t(), 1)[:, 0].sum(), x),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_primitives(path, rng, name):
    session = exported(FUNCTIONS[name], path, InputSpec([None, 5]), InputSpec([3], "int32"))
    for rows in 7, 4, 2, 1:
        assert_agree(session, FUNCTIONS[name], floats(rng, rows, 5), np.int32([2, 0, 4]))


def test_a_library_with_caches_of_shapes(path, rng):
    def pooled(x):
        return jt.einops.reduce(x, "b (h d) -> h b", "max", h=2)

    pooled(jt.ones(2, 4))  # its first call registers the class of the array
    assert_agree(exported(pooled, path, InputSpec([None, 4])), pooled, floats(rng, 3, 4))


def halved(x):
    history, count = [x], 0
    while x.abs().max() > 1:
        x = x / 2 if x.sum() > 0 else x / -3
        history.append(x)
        count += 1
    return jt.stack(history), count


def chosen(x):
    if x.sum() > 0:
        return {"y": x[:1], "count": 1}
    for i in range(x.shape[0]):
        x = x + x[i] * i
    return {"y": x, "count": 2}


def scanned(x):
    return jt.scan(lambda total, row: (total * 0.5 + row, total.sum()), x[0], x, reverse=True)


@pytest.mark.parametrize(("function", "op"), [(halved, "If"), (chosen, "If"), (scanned, "Loop")])
def test_control_flow(path, rng, function, op):
    session = exported(function, path, InputSpec([None, 2]))
    assert op in session.ops or "Loop" in session.ops
    for rows, scale in (3, 0.1), (3, -9), (3, 9), (1, 30), (5, -2):
        assert_agree(session, function, np.abs(floats(rng, rows, 2)) * scale)


def test_what_the_function_refuses_the_runtime_refuses(path):
    def picked(x, y, n):
        assert x.min() >= 0, "negative"
        return x[n] + y[0], x + y

    specs = InputSpec(["n"]), InputSpec(["n"]), InputSpec([1], "int32")
    session, ones = exported(picked, path, *specs), np.ones(3, np.float32)
    assert_agree(session, picked, ones, ones, np.int32([-3]))
    for x, y, n, text in [
        (-ones, ones, 0, "negative"),
        (ones, ones, 3, "out of range, in select, at test_onnx.py"),
        (ones, ones[:1], 0, "inputs differ in n"),
    ]:
        with pytest.raises(Exception, match=text):
            session(x, y, np.int32([n]))


def test_random_numbers_differ_between_runs(path):
    session = exported(lambda x: x + jt.randn(x.shape), path, InputSpec([None]))
    (a,), (b,) = (session(np.zeros(4000, np.float32)) for _ in range(2))
    np.testing.assert_allclose([a.mean(), a.std(), (a * b).mean()], [0, 1, 0], atol=0.1)


def test_large_weights_go_beside_the_file(path, rng, monkeypatch):
    layer = nn.Linear(40, 30)
    monkeypatch.setattr(writer, "MAX_BYTES", 2000)
    with pytest.raises(ValueError, match="need external data"):
        exported(layer, path, InputSpec([2, None, 40]), external_data=False)
    assert not list(path.parent.iterdir())
    assert_agree(exported(layer, path, InputSpec([2, None, 40])), layer, floats(rng, 2, 3, 40))
    assert path.stat().st_size < 2000 < 4800 <= Path(f"{path}.data").stat().st_size


@pytest.mark.parametrize(
    ("function", "options", "cause"),
    [
        (lambda n: n.reindex_reduce("bitwise_xor", [1], ["0"]), {}, "xor, in .*, at test_onnx.py"),
        (lambda n: n & 3, {"opset": 17}, "needs opset 18, not 17, in .*, at test_onnx.py"),
        (lambda n: print(n), {}, "cannot be exported, because .*test_onnx.py"),
        (lambda n: n if n.sum() > 0 else (n, n), {}, "count of results depends on data"),
        (lambda n: n if n.sum() > 0 else n[None], {}, "rank or the dtype"),
        (nn.BatchNorm(2), {}, "changes running_.* Call eval"),
    ],
)
def test_what_cannot_be_exported_leaves_the_old_file(path, function, options, cause):
    path.write_text("old")
    spec = InputSpec([None, 2], "float32" if isinstance(function, nn.Module) else "int32")
    with pytest.raises(jt.ConversionError, match=cause):
        exported(function, path, spec, **options)
    assert [each.read_text() for each in path.parent.iterdir()] == ["old"]


def test_bad_arguments(path, capsys):
    for target, options, error, text in [
        (path.with_suffix(".pb"), {}, ValueError, "writes .onnx"),
        (path, {"opset": 9}, ValueError, "opsets 11 to"),
        (path, {"input_names": ["a", "b"]}, ValueError, "for 1 inputs"),
        (path, {"input_names": ["a"], "output_names": ["a"]}, ValueError, "distinct"),
        (path, {"opsets": 17}, TypeError, "opsets"),
    ]:
        with pytest.raises(error, match=text):
            jt.export(nn.Relu(), target, [InputSpec([2])], **options)
    assert main(["export", str(path), str(path)]) == 1
    assert "No such file" in capsys.readouterr().err


def test_a_graph_of_the_first_version(path, rng):
    saved = TESTS / "static" / "fixtures" / "version-1-layers.jit"
    jt.export(saved, path)
    for batch in 3, 1:
        assert_agree(Session(path), jt.jit.load(saved), floats(rng, batch, 2, 8, 8))
