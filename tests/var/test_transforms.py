"""`jt.vmap`, `jt.jvp`, `jt.jacobian` and `jt.hessian`, against loops and `jt.grad`."""

import numpy as np
import pytest

import jitloom as jt


@pytest.fixture
def on_reference():
    with jt.flag_scope(device="reference"):
        yield


def grid(*shape):
    return jt.array(np.sin(np.arange(1, 1 + np.prod(shape))).reshape(shape), "float32")


def assert_close(got, want):
    assert got.shape == want.shape
    np.testing.assert_allclose(got.numpy(), want.numpy(), 1e-4, 1e-5)


def by_rows(function, x):
    y = function(x)
    rows = [jt.grad(each, x) for each in y.flatten()]
    return jt.stack(rows).reshape(y.shape + x.shape)


def test_per_sample_gradients_of_a_network(device):
    model = jt.nn.Sequential(
        jt.nn.Conv2d(1, 2, 3), jt.nn.ReLU(), jt.nn.Flatten(), jt.nn.Linear(8, 3)
    )

    def gradients(image, label):
        return jt.grad(jt.nn.cross_entropy_loss(model(image[None]), label), model.parameters())

    images, labels = grid(3, 1, 4, 4), jt.array([2, 0, 1])
    looped = [jt.stack(each) for each in zip(*map(gradients, images, labels), strict=True)]
    mapped = jt.vmap(gradients)(images, labels)
    jt.sync([*mapped, *looped])
    for got, want in zip(mapped, looped, strict=True):
        assert_close(got, want)


def test_nested_arguments_axes_and_gradients(on_reference):
    def function(given, scale):
        total = jt.zeros(3)
        total += given["x"] * scale
        total[0] = given["w"].sum()
        return {"total": total, "w": given["w"] * 2}

    x, w = grid(3, 4), grid(2)
    mapped = jt.vmap(function, ({"x": 1, "w": None}, None), {"total": -1, "w": None}, chunk_size=3)
    got = mapped({"x": x, "w": w}, 2.0)
    want = jt.stack([function({"x": x[:, n], "w": w}, 2.0)["total"] for n in range(4)], -1)
    assert_close(got["total"], want)
    assert_close(got["w"], w * 2)
    for pair in zip(*(jt.grad(y.sqr(), [x, w]) for y in (got["total"], want)), strict=True):
        assert_close(*pair)


def test_writes_reach_a_mapped_var_and_no_shared_one(on_reference):
    x, shared = jt.arange(3).float32(), jt.zeros(1)
    jt.vmap(lambda each: each.add_(1))(x)
    assert x.tolist() == [1, 2, 3]
    with pytest.raises(jt.JitloomError, match="does not map over"):
        jt.vmap(lambda each: shared.add_(1).add_(each))(x)
    assert shared.item() == 1


def test_randomness(on_reference):
    x = jt.ones(2, 16)
    for draw in (lambda x: jt.nn.dropout(x, 0.5, True), lambda x: x * jt.randn(16)):
        with pytest.raises(jt.JitloomError, match="randomness"):
            jt.vmap(draw)(x)
        same, different = (jt.vmap(draw, randomness=how)(x) for how in ("same", "different"))
        assert same[0].tolist() == same[1].tolist()
        assert different[0].tolist() != different[1].tolist()


class Steep(jt.Function):
    def execute(self, x):
        self.x = x
        return x.sqr()

    def grad(self, grad):
        return grad * self.x * 7


def in_numpy(x):
    def forward(np, data):
        np.copyto(data["outputs"][0], data["inputs"][0] * 3)

    def backward(np, data):
        np.copyto(data["outputs"][0], data["dout"] * 3)

    return jt.numpy_code(x.shape, x.dtype, [x.sin()], forward, [backward])


FUNCTIONS = {
    "more results": lambda x: (x[:, None] * x).tanh(),
    "fewer results": lambda x: x.cumsum(0)[1:].exp(),
    "a gradient in Python": lambda x: Steep()(x.sin()),
    "a host op": lambda x: jt.linalg.inv(x[:, None] * x + jt.init.eye(3)),
    "an external op": in_numpy,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_jacobians(name, on_reference):
    function, x, v = FUNCTIONS[name], grid(3), grid(3).cos()
    want = by_rows(function, x)
    assert_close(jt.jacobian(function, x), want)
    assert_close(jt.jacobian(function, x, chunk_size=2), want)
    if function is not in_numpy:
        assert_close(jt.jvp(function, x, v)[1], (want * v).sum(-1))
        both = jt.stack([x, v])
        mapped = jt.vmap(jt.jacobian(function))(both)
        assert_close(mapped, jt.stack([want, by_rows(function, v)]))
        assert_close(jt.grad(mapped[0].sqr(), both)[0], jt.grad(want.sqr(), x))


def test_hessians_and_several_inputs(on_reference):
    def function(a, b):
        return (a[:2] * b).sin().sum() * a[2]

    a, b = grid(3), grid(2)
    blocks = jt.hessian(function, (a, b))
    assert_close(blocks[0][1], by_rows(lambda b: jt.grad(function(a, b), a), b))
    assert_close(jt.hessian(function)(a, b), blocks[0][0])
    with jt.no_grad():
        assert_close(jt.hessian(function, (a, b))[1][1], blocks[1][1])


@pytest.mark.parametrize(
    "transform", [jt.vmap, jt.jacobian, lambda f: jt.vmap(jt.hessian(lambda x: f(x).sum()))]
)
def test_transforms_are_captured_whole(transform, on_reference):
    layer = jt.nn.Linear(3, 2)
    function = transform(lambda x: layer(x).tanh())
    static = jt.to_static(function, full_graph=True)
    for rows in (2, 2, 4, 5):
        got, want = (each(grid(rows, 3)) for each in (static, function))
        assert_close(got, want)
        assert_close(*(jt.grad(y.sqr(), layer.weight) for y in (got, want)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: jt.vmap(jt.add)(x, x.t()), "one extent"),
        (lambda x: jt.vmap(jt.add, (0,))(x, x), "nested otherwise"),
        (lambda x: jt.vmap(jt.sin, 2)(x), "2 in in_dims"),
        (lambda x: jt.vmap(jt.sin, out_dims=None)(x), "None in out_dims"),
        (lambda x: jt.vmap(lambda row: row * row[0].item())(x), "differs between the slices"),
        (lambda x: jt.vmap(in_numpy)(x), "memory of one slice"),
        (lambda x: jt.vmap(lambda row: jt.grad(row.sum(), x))(x), "inside vmap"),
        (lambda x: jt.hessian(jt.sin, x), "one number"),
        (lambda x: jt.jacobian(jt.sin, x.int32()), "float Vars"),
    ],
)
def test_refusals(call, message, on_reference):
    with pytest.raises((jt.JitloomError, ValueError, TypeError), match=message):
        call(grid(2, 3))
