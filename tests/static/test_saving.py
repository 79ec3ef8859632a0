"""A saved function runs and trains without its source, and a bad file is refused by cause."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from both_ways import DOWN, UP, assert_same, frozen, normal, samples

import jitloom as jt
from jitloom import InputSpec, nn
from jitloom._capture.serialize import file_format

pytestmark = pytest.mark.usefixtures("on_reference")

FIXTURES = Path(__file__).with_name("fixtures")
END = 3


def reloaded(function, folder, *specs):
    jt.jit.save(function, folder / "saved.jit", list(specs))
    return jt.jit.load(folder / "saved.jit")


def values(result):
    """Without whether they are stopped, which a loaded function leaves to its caller."""
    if isinstance(result, list | tuple):
        return [values(each) for each in result]
    if isinstance(result, dict):
        return values(list(result.items()))
    return result.numpy() if isinstance(result, jt.Var) else result


class Decoder(nn.Module):
    """A causal attention layer that looks at the last four tokens."""

    def __init__(self):
        self.tokens, self.positions = nn.Embedding(7, 8), nn.Embedding(4, 8)
        self.project, self.norm, self.head = nn.Linear(8, 24), nn.LayerNorm(8), nn.Linear(8, 7)

    def logits(self, tokens):
        batch, length = tokens.shape
        x = self.tokens(tokens) + self.positions(jt.arange(length))
        q, k, v = self.project(self.norm(x)).split(8, dim=2)
        scores = (q @ k.transpose(1, 2)).masked_fill(jt.ones(length, length).tril() == 0, -1e9)
        return self.head(x + nn.softmax(scores, -1) @ v).reshape(batch, length, -1)

    def execute(self, tokens, limit):
        done = jt.zeros(tokens.shape[0], dtype="bool")
        while tokens.shape[1] < limit:
            chosen, _ = self.logits(tokens[:, -4:])[:, -1].argmax(-1)
            tokens = jt.concat([tokens, chosen.unsqueeze(1)], 1)
            done |= chosen == END
            if done.all():
                break
        return tokens


def prompts():
    shapes = (2, 3), (1, 1), (5, 6), (1, 2), (3, 1), (2, 12)
    return [np.random.default_rng(n).integers(7, size=each) for n, each in enumerate(shapes)]


def test_decoding_runs_in_a_fresh_process_at_other_sizes(tmp_path):
    model = Decoder().eval()
    wanted = [model(jt.array(each), jt.array(11)).tolist() for each in prompts()]
    assert len({len(each[0]) for each in wanted}) > 2
    specs = [InputSpec([None, None], "int32"), InputSpec([1], "int32")]
    converted = jt.to_static(model, specs, full_graph=True)
    assert [converted(jt.array(each), jt.array(11)).tolist() for each in prompts()] == wanted
    assert (converted.trace_count, converted.fallback_count) == (1, 0), converted.explain()

    jt.jit.save(converted, tmp_path / "decoder.jit")
    script = (
        "import json, sys, jitloom as jt; jt.flags.device = 'reference';"
        "model = jt.jit.load(sys.argv[1]);"
        "print([model(jt.array(x), jt.array(11)).tolist() for x in json.loads(sys.argv[2])])"
    )
    given = json.dumps([each.tolist() for each in prompts()])
    command = [sys.executable, "-c", script, tmp_path / "decoder.jit", given]
    assert json.loads(subprocess.run(command, capture_output=True, check=True).stdout) == wanted


def test_decoding_into_a_buffer_and_into_a_list(tmp_path):
    model = Decoder().eval()

    def generate(prompt):
        batch, length = prompt.shape
        buffer, chosen = jt.zeros(batch, length + 12, dtype="int32"), []
        buffer[:, :length] = prompt
        for step in range(12):
            end = length + step
            token, _ = model.logits(buffer[:, max(end - 4, 0) : end])[:, -1].argmax(-1)
            buffer[:, end] = token
            chosen.append(token)
            if (token == END).any():
                break
        return {"all": buffer, "new": jt.stack(chosen, 1), "count": len(chosen)}

    loaded = reloaded(generate, tmp_path, InputSpec([None, None], "int32"))
    for prompt in map(jt.array, prompts()):
        assert_same(values(loaded(prompt)), values(generate(prompt)))


def convolutional():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, stride=2, padding=1),
        nn.BatchNorm(4),
        nn.Relu(),
        nn.MaxPool2d(2),
        nn.Dropout(0.3),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4, 3),
    ).train()


@pytest.mark.parametrize("convert", [lambda step: step, jt.to_static(full_graph=True)])
def test_fine_tuning_follows_the_original(tmp_path, convert):
    def trained(net, convert):
        jt.seed(1)
        optimiser = nn.SGD(net.parameters(), 0.1)
        step = convert(lambda x, y: optimiser.step(nn.cross_entropy_loss(net(x), y)))
        for rows in (2, 3, 1):
            step(normal(rows, 2, 8, 8), jt.arange(rows))
        return values(dict(sorted(net.state_dict().items())))

    net = convolutional()
    loaded = reloaded(net, tmp_path, InputSpec([None, 2, 8, 8]))
    assert_same(trained(loaded, convert), trained(net, lambda step: step))


def test_it_runs_on_the_compiled_devices(tmp_path, device):
    net = convolutional().eval()
    loaded, x = reloaded(net, tmp_path, InputSpec([None, 2, None, None])), normal(3, 2, 9, 12)
    assert_same(values(loaded(x)), values(net(x)))
    assert not loaded.state_dict()["0.weight"].is_stop_grad()


def varied(x, options, scale=2):
    assert x.min() > -2.75, "too small"
    total, table = jt.zeros(1), jt.array([1.0, 2.0, 4.0])
    for i, value in enumerate(x):
        if value > 0:
            total = total + value.sqrt() * table[i % 3]
    with jt.no_grad():
        peak = x.abs().max()
    if total > 3:
        return total / peak, nn.softmax(x, 0).cumsum(0) * scale, "large"
    return [total * options["gain"], x.sort()[0], x.shape[0] * 0.5]


VARIED = InputSpec([None]), {"gain": InputSpec([1])}, 3


def test_control_flow_and_its_gradients(tmp_path):
    loaded = reloaded(varied, tmp_path, *VARIED)
    for x in [*map(jt.array, (UP, DOWN, [0.5], [0.1, -1, 0.2, 0.3, 9]))]:
        options = {"gain": jt.array(1.5)}
        results = [loaded(x, options), varied(x, options, 3)]
        assert_same(*map(values, results))
        slopes = [jt.grad(each[0].sum() + each[1].sqr().sum(), x) for each in results]
        assert_same(*map(values, slopes))
        assert_same(*[values(jt.grad(each.sqr().sum(), x)) for each in slopes])


def test_the_arguments_are_checked(tmp_path):
    loaded, options = reloaded(varied, tmp_path, *VARIED), {"gain": jt.array(1.0)}
    assert loaded(options=options, x=jt.array(UP), scale=3)[2] == "large"
    for args, error, text in [
        ((jt.array([-3.0]), options), AssertionError, "too small"),
        ((normal(2, 2), options), jt.ShapeError, r"x to have the shape \[None\]"),
        ((jt.array([1]), options), jt.DTypeError, "float32"),
        ((jt.array(UP), {}), TypeError, "gain"),
        ((jt.array(UP), options, 4), ValueError, "scale=3"),
        ((), TypeError, "needs the argument x"),
    ]:
        with pytest.raises(error, match=text):
            loaded(*args)


def test_sizes_that_do_not_fit_each_other(tmp_path):
    loaded = reloaded(lambda a, b: a + b, tmp_path, InputSpec([None]), InputSpec([None]))
    assert loaded(jt.array(UP), jt.array(1.0)).tolist() == [2, 3, 4]
    with pytest.raises(jt.ShapeError, match="cannot work on"):
        loaded(normal(3), normal(4))


LOG = {}


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: print(x), "calls print, at .*test_saving.py"),
        (lambda x: [x] * x.shape[0], "extent that may vary"),
        (lambda x: LOG.update(last=x), "writes to LOG"),
        (lambda x: {x}, "returns a set"),
    ],
)
def test_what_cannot_be_saved_leaves_no_file(tmp_path, function, cause):
    with pytest.raises(jt.ConversionError, match=cause):
        reloaded(function, tmp_path, InputSpec([None]))
    assert not list(tmp_path.iterdir())


def every_primitive(x, n, truncated=jt.floor):
    """The fixture has `rint(trunc(y))` for `truncated`, which gets positive numbers."""
    unary = (jt.abs, jt.floor, jt.ceil, jt.round, jt.exp, jt.expm1, jt.sin, jt.cos, jt.tan, jt.erf)
    inverse = (jt.asin, jt.acos, jt.atan, jt.sinh, jt.cosh, jt.tanh, jt.asinh, jt.atanh)
    y, bits = x + 2, ["add", "multiply", "maximum", "minimum"]
    bits += ["bitwise_and", "bitwise_or", "bitwise_xor"]
    written = x.clone()
    written[:, n] = y
    return [
        [f(x) for f in (*unary, *inverse)],
        [y.sqrt(), y.log(), y.log1p(), y.acosh(), -x, truncated(y), x * y - y, x / y, y**x],
        [jt.atan2(x, y), jt.maximum(x, 0), jt.minimum(x, 0), jt.ternary(x < 0, x, y)],
        [n // 2, n % 2, ~n, n & 1, n | 1, n ^ 1, n << 1, n >> 1, n <= 1, n == 1, n != 1],
        [n.reindex_reduce(op, [2], ["i0 % 2"]) for op in bits],
        [x.cumsum(1), x.argsort(1)[0], x[:, n], x.reshape(3, 2).t().flatten(), written, n.float()],
        [n.reindex([3], [index]) for index in ("i0 & 1", "i0 | 1", "i0 ^ 1", "4 / (i0 - 1)")],
        [n.reindex([3], [index]) for index in ("i0 / 2", "i0 > 0", "min(i0, 1)", "max(i0, 1)")],
    ]


def test_the_first_version_still_opens():
    loaded = jt.jit.load(FIXTURES / "version-1.jit")
    for x in samples()[:2]:
        options = {"gain": jt.array(1.5)}
        got, wanted = loaded(x, options), varied(x, options, 3)
        assert_same(values(got), values(wanted))
        assert_same(*[frozen(jt.grad(each[1].sqr().sum(), x)) for each in (got, wanted)])
    net = jt.jit.load(FIXTURES / "version-1-layers.jit")
    wanted = convolutional().eval()
    wanted.load_parameters(net.state_dict(), strict=True)
    assert_same(values(net(normal(2, 2, 8, 8))), values(wanted(normal(2, 2, 8, 8))))


def test_the_weights_are_plain_safetensors(tmp_path):
    layer = nn.Linear(3, 2)
    reloaded(layer, tmp_path, normal(1, 3))
    found = safetensors.numpy.load_file(tmp_path / "saved.jit")
    np.testing.assert_array_equal(found["weight"], layer.weight.numpy())


def test_bad_files_are_refused_by_cause(tmp_path, monkeypatch):
    whole, path = (FIXTURES / "version-1-layers.jit").read_bytes(), tmp_path / "bad.jit"

    def refused(cause):
        with pytest.raises(jt.CheckpointError, match=f"Cannot load .*bad.jit. .*{cause}"):
            jt.jit.load(path)

    path.write_bytes(whole[:-20])
    refused("truncated")
    start = 8 + int.from_bytes(whole[:8], "little")
    path.write_bytes(whole[:start] + bytes([whole[start] ^ 1]) + whole[start + 1 :])
    refused("checksum")
    jt.save({"a": jt.ones(1)}, path)
    refused("not a file that jit.save")
    safetensors.numpy.save_file({"a": np.ones(1)}, path)
    refused("no program")
    with monkeypatch.context() as later:
        later.setattr(file_format, "VERSION", 3)
        jt.jit.save(nn.Relu(), path, [InputSpec([1])])
    refused("version 3 .* Upgrade")


def leaves(node, path=()):
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield from leaves(node[key], (*path, key))
    else:
        yield path


def test_no_edit_of_a_program_reads_out_of_bounds(tmp_path, rng):
    """The reference device asserts that each index is in range."""
    document, arrays = file_format.read_file(FIXTURES / "version-1-layers.jit")
    del document["version"], arrays[file_format.PROGRAM]
    paths, refusals = list(leaves(document)), 0
    edits = [-1, 0, 1, 2, 7, 1 << 62, "x); abort(", None, ["axis", 0], ["lookup", 0], 0.5, True]
    for _ in range(150):
        edited = node = copy.deepcopy(document)
        *parents, last = paths[rng.integers(len(paths))]
        for key in parents:
            node = node[key]
        node[last] = edits[rng.integers(len(edits))]
        file_format.write_file(tmp_path / "edited.jit", edited, arrays)
        try:
            jt.jit.load(tmp_path / "edited.jit")(normal(2, 2, 8, 8)).numpy()
        except (jt.CheckpointError, jt.ShapeError):
            refusals += 1
    assert refusals > 30


def test_other_keys_are_refused_only_if_the_function_would_have_seen_them(tmp_path):
    spec, x = {"x": InputSpec([3]), "y": InputSpec([3])}, jt.array(UP)
    blind = reloaded(lambda batch: batch["x"] * 2, tmp_path, spec)
    assert blind({"y": x, "x": x, "gain": 5}).tolist() == [2, 4, 6]
    asking = reloaded(lambda batch: batch["x"] * batch.get("gain", 2), tmp_path, spec)
    assert asking({"y": x, "x": x}).tolist() == [2, 4, 6]
    with pytest.raises(TypeError, match="looks at the keys of batch"):
        asking({"x": x, "y": x, "gain": 5})
    looping = reloaded(lambda batch: jt.concat(list(batch.values())), tmp_path, spec)
    assert looping({"x": x, "y": -x}).tolist() == [1, 2, 3, -1, -2, -3]
    with pytest.raises(TypeError, match="looks at the keys of batch"):
        looping({"y": -x, "x": x})


def test_an_argument_that_is_written_cannot_be_given_twice(tmp_path):
    def shifted(a, b):
        a += 1
        return b * 2

    loaded, x = reloaded(shifted, tmp_path, InputSpec([3]), InputSpec([3])), jt.array(UP)
    with pytest.raises(ValueError, match="given twice"):
        loaded(x, x)
    assert x.tolist() == UP


def test_an_extent_that_shrinks_to_one_on_the_way(tmp_path):
    net = nn.Sequential(nn.Conv1d(1, 2, 5, stride=3), nn.Conv1d(2, 2, 4, stride=2))
    loaded = reloaded(net, tmp_path, InputSpec([None, 1, None]))
    for x in normal(1, 1, 14), normal(3, 1, 19), normal(1, 1, 20):
        assert_same(values(loaded(x)), values(net(x)))


def test_a_test_of_an_extent_that_cannot_branch_is_checked(tmp_path):
    def filtered(x):
        return [x * n for n in (1, 2) if x.shape[0] > n]

    with pytest.warns(UserWarning, match="refuses sizes .* filter"):
        loaded = reloaded(filtered, tmp_path, InputSpec([None]))
    assert_same(values(loaded(jt.array(UP))), values(filtered(jt.array(UP))))
    with pytest.raises(ValueError, match="not saved for these"):
        loaded(jt.ones(2))


def test_a_shape_that_is_all_it_uses_of_an_op(tmp_path):
    loaded = reloaded(lambda x: x[2:].shape[0], tmp_path, InputSpec([None]))
    assert [loaded(jt.ones(size)) for size in (5, 3, 2, 1)] == [3, 1, 0, 0]


def test_a_declared_gradient_has_its_higher_derivatives(tmp_path):
    def derivatives(function, x):
        found = [function(x)]
        for _ in range(3):
            found.append(jt.grad(found[-1].sum(), x))
        return values(found)

    loaded, x = reloaded(lambda x: x.sigmoid(), tmp_path, InputSpec([None])), jt.array(UP)
    assert_same(derivatives(loaded, x), derivatives(jt.sigmoid, x))


def test_a_function_that_takes_a_gradient(tmp_path):
    loaded = reloaded(lambda x: jt.grad((x * x * x).sum(), x), tmp_path, InputSpec([None]))
    x = jt.array(UP)
    slope = loaded(x)
    assert slope.tolist() == [3, 12, 27]
    assert jt.grad(slope.sum(), x).tolist() == [6, 12, 18]


@pytest.mark.parametrize("mode", [True, False])
def test_a_loaded_module_runs_only_in_the_mode_that_it_was_saved_in(tmp_path, mode):
    net, x = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm(2)).train(mode), normal(3, 2)
    loaded = reloaded(net, tmp_path, InputSpec([None, 2]))
    assert loaded.is_training() is mode
    with pytest.raises(jt.JitloomError, match="cannot run in"):
        loaded.train(not mode)
    holder = nn.Sequential(loaded).train(not mode)
    for run in (holder, jt.to_static(holder)):
        with pytest.raises(jt.JitloomError, match="cannot run in"):
            run(x)
    loaded.train(mode)
    assert_same(values(holder(x)), values(net(x)))


def test_a_function_that_reads_no_mode_has_both(tmp_path):
    layer, x = nn.Linear(2, 2), normal(3, 2)
    loaded = reloaded(layer, tmp_path, InputSpec([None, 2]))
    assert_same(values([loaded.eval()(x), loaded.train()(x)]), values([layer(x)] * 2))


def test_layers_that_were_saved_in_different_modes_keep_them(tmp_path):
    net, x = nn.Sequential(nn.Dropout(0.5), nn.BatchNorm(2)), normal(3, 2)
    loaded = reloaded(net, tmp_path, InputSpec([None, 2]))
    assert_same(values(loaded(x)), values(net(x)))
    for change in (loaded.train, loaded.eval):
        with pytest.raises(jt.JitloomError, match="cannot run in"):
            change()


def test_a_file_that_names_no_mode_shows_it_by_its_batch_norm():
    net = jt.jit.load(FIXTURES / "version-1-layers.jit").eval()
    with pytest.raises(jt.JitloomError, match="saved in eval mode"):
        net.train()


def test_a_file_that_cannot_show_its_mode_refuses_to_train():
    """The file holds Sequential(Linear(2, 2), Dropout(0.5)), saved in eval mode."""
    net, x = jt.jit.load(FIXTURES / "version-1-dropout.jit"), normal(3, 2)
    with pytest.raises(jt.JitloomError, match="cannot run in train mode"):
        net.train()
    weight, bias = net.parameters()
    before = bias.numpy()
    assert_same(values(net(x)), values(nn.linear(x, weight, bias)))
    nn.SGD(net.parameters(), 1).step(net(x).sum())
    np.testing.assert_allclose(bias.numpy(), before - 3, rtol=1e-6)
    holder = nn.Sequential(net).train()
    with pytest.raises(jt.JitloomError, match="cannot run in train mode"):
        holder(x)
    assert holder.eval()(x).shape == [3, 2]


def test_every_primitive_of_the_first_version_keeps_its_name():
    x, n = jt.array([[0.25, -0.5, 0.75], [0.5, 0.125, -0.25]]), jt.array([2, 0, 1])
    loaded = jt.jit.load(FIXTURES / "version-1-primitives.jit")
    assert_same(values(loaded(x, n)), values(every_primitive(x, n)))
    document, _ = file_format.read_file(FIXTURES / "version-1-primitives.jit")
    text = json.dumps(document)
    assert [name for name in file_format.ELEMENTWISE_OPS if f'"op": "{name}"' not in text] == []
    assert [name for name in file_format.REDUCTIONS if f'"by": "{name}"' not in text] == []
    assert [name for name in file_format.INDEX_FUNCTIONS if f'["{name}", ' not in text] == []


@pytest.mark.parametrize("convert", [lambda f: f, jt.to_static(full_graph=True)])
def test_a_result_is_stopped_if_the_function_would_stop_it(tmp_path, convert):
    def several(x, y):
        return (x > 0) * y, x * y, y * jt.ones(3), (x * 2).stop_grad() + y

    loaded = convert(reloaded(several, tmp_path, InputSpec([3]), InputSpec([3])))
    for x, y in [
        (normal(3), normal(3).stop_grad()),
        (normal(3).stop_grad(), normal(3)),
        (normal(3).stop_grad(), normal(3).stop_grad()),
    ]:
        assert_same(frozen(loaded(x, y)), frozen(several(x, y)))


@pytest.mark.parametrize(
    "function", [lambda a, b: a + (a is b), lambda a, b: jt.grad((a * b).sum(), a)]
)
def test_arrays_that_it_tells_apart_cannot_be_one(tmp_path, function):
    loaded, x = reloaded(function, tmp_path, InputSpec([3]), InputSpec([3])), jt.array(UP)
    assert_same(values(loaded(x, jt.array(DOWN))), values(function(x, jt.array(DOWN))))
    with pytest.raises(ValueError, match="given twice"):
        loaded(x, x)
