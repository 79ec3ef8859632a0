"""`jt.quantize`, on the models of both front ends."""

import copy
import pickle

import gguf
import numpy as np
import pytest
import torch as real_torch

import jitloom as jt
from jitloom import nn, torch
from jitloom._engine.backends.cpu.quantized_gemm import QuantizedGemm
from jitloom._engine.backends.memory import HOST_POOL
from jitloom._engine.errors import DTypeError, JitloomError, ShapeError
from jitloom.torch.ao.quantization import quantize_dynamic

BOTH = pytest.mark.parametrize("scheme", ["int8", "int4"])
TOLERANCE = {"int8": 0.02, "int4": 0.2}


@pytest.fixture(autouse=True)
def _on_the_reference_device():
    with jt.flag_scope(device="reference"):
        yield


def error(found, expected):
    found, expected = (np.asarray(x.detach().float().numpy()) for x in (found, expected))
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


class Transposed(torch.nn.Module):
    """As GPT-2's layers are."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(inputs, outputs) / inputs**0.5)
        self.bias = torch.nn.Parameter(torch.randn(outputs))

    def forward(self, x):
        return torch.addmm(self.bias, x.view(-1, x.size(-1)), self.weight).view(*x.shape[:-1], -1)


class Tied(torch.nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.table = torch.nn.Embedding(50, width, padding_idx=0)
        self.square = Transposed(width, width)
        self.norm = torch.nn.LayerNorm((3, width), bias=False)
        self.hidden = torch.nn.Linear(width, width)
        self.output = torch.nn.Linear(width, 50, bias=False)
        self.output.weight = self.table.weight

    def forward(self, tokens):
        return self.output(self.hidden(self.norm(self.square(self.table(tokens)))).tanh())


def tokens():
    return torch.tensor([[1, 7, 49], [3, 0, 2]])


@BOTH
@pytest.mark.parametrize("width", [64, 45, 1])
def test_a_jittor_model_of_any_width_stays_near_its_floats(scheme, width):
    model = nn.Sequential(nn.Embedding(20, width), nn.Linear(width, 33), nn.Linear(33, 7, False))
    x = jt.array([[1, 5, 19], [2, 0, 4]])
    expected = model(x).sync()
    assert jt.quantize(model, scheme) is model
    assert 0 < error(model(x), expected) < TOLERANCE[scheme]
    assert model[1].weight.shape == [33, width]
    assert {str(x.dtype) for k, x in model.state_dict().items() if k.endswith("_codes")} == {
        "int8" if scheme == "int8" else "uint8"
    }


@BOTH
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_a_pytorch_model_keeps_its_classes_ties_and_dtype(scheme, dtype):
    model = Tied().to(dtype)
    expected = model(tokens())
    found = jt.quantize(model, scheme)(tokens())
    assert found.dtype is model.hidden.weight.dtype is dtype
    assert error(found, expected) < TOLERANCE[scheme] + 0.01
    assert isinstance(model.hidden, torch.nn.Linear)
    assert model.output.weight_codes is model.table.weight_codes
    assert model.table.weight_codes.dtype is torch.int8
    assert {name for name, _ in model.named_parameters()} == {
        *("square.bias", "norm.weight", "hidden.bias")
    }
    assert model.half()(tokens()).dtype is torch.float16


@pytest.mark.parametrize(("scheme", "kind"), [("int8", "Q8_0"), ("int4", "Q4_0")])
@pytest.mark.parametrize("size", [1e-3, 1.0])
def test_the_format_is_that_of_gguf_with_less_error(scheme, kind, size, rng):
    weight = (size * rng.standard_t(5, (16, 256))).astype("float32")
    layer, kind = nn.Linear(256, 16), gguf.GGMLQuantizationType[kind]
    layer.weight = jt.array(weight)
    ours = jt.quantize(layer, scheme).weight.numpy()
    theirs = gguf.dequantize(gguf.quantize(weight, kind), kind)
    assert np.square(ours - weight).sum() < 0.95 * np.square(theirs - weight).sum()
    blocks = np.zeros((128, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    blocks[:, :2] = np.ones(1, "float16").view("uint8")
    blocks[:, 2:] = layer.weight_codes.numpy().view("uint8").reshape(128, -1)
    scales = layer.weight_scales.float32().numpy().reshape(-1, 1)
    np.testing.assert_array_equal(ours.reshape(-1, 32), gguf.dequantize(blocks, kind) * scales)


@BOTH
@pytest.mark.parametrize("size", [0.0, 1e-30, 1e30])
def test_weights_of_any_size_keep_their_precision(scheme, size, rng):
    layer, weight = nn.Linear(32, 4), rng.normal(size=(4, 32))
    layer.weight = jt.array(weight * size, "float32")
    found = jt.quantize(layer, scheme).weight.numpy().astype(float)
    assert np.abs(found - weight * size).max() <= 3 * TOLERANCE[scheme] * size


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_what_is_not_finite_stays_so(device):
    with jt.flag_scope(device=device):
        layer, x = nn.Linear(64, 16), np.ones((4, 64), "float32")
        layer.weight[5, 40] = np.inf
        x[0, 3], x[1, 40], x[2] = np.nan, -np.inf, 0
        finite = np.isfinite(jt.quantize(layer, "int4")(jt.array(x)).numpy())
    assert (finite == np.outer([0, 0, 1, 1], np.arange(16) != 5)).all()


def test_weight_only_leaves_the_input_as_it_is():
    layer, x = jt.quantize(nn.Linear(64, 8), "int4", weight_only=True), jt.randn(3, 64)
    np.testing.assert_array_equal(layer(x), nn.linear(x, layer.weight, layer.bias))


def test_excluded_modules_and_their_ties_stay_floats():
    model = jt.quantize(Tied(), "int8", exclude=["out*"])
    assert model.table.weight is model.output.weight
    assert "weight_codes" in dict(model.hidden.named_buffers())


def test_attention_layers_are_quantised():
    model, x = torch.nn.TransformerEncoderLayer(32, 2, 40).eval(), torch.randn(5, 2, 32)
    expected = model(x)
    assert error(jt.quantize(model, "int8")(x), expected) < 0.02
    assert all(each.ndim == 1 for each in model.parameters())


def test_gradients_pass_through_to_what_is_before():
    layer, x = jt.quantize(torch.nn.Linear(40, 9), "int4"), torch.randn(3, 40, requires_grad=True)
    seed = torch.randn(3, 9)
    layer(x).backward(seed)
    torch.testing.assert_close(x.grad, seed @ layer.weight)
    torch.testing.assert_close(layer.bias.grad, seed.sum(0))


def test_an_adapter_trains_in_a_jittor_model():
    frozen, adapter = jt.quantize(nn.Linear(32, 32), "int4"), nn.Linear(32, 32)
    model, x = nn.Sequential(adapter, frozen), jt.randn(8, 32).sync()
    optimizer, losses = nn.Adam(model.parameters(), 0.02), []
    before = frozen.weight.numpy()
    for _ in range(15):
        optimizer.step(loss := (model(x) - x).sqr().mean())
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 3
    np.testing.assert_array_equal(frozen.weight, before)


@BOTH
def test_a_state_dict_goes_through_safetensors(scheme, tmp_path):
    def build():
        return jt.quantize(nn.Sequential(nn.Embedding(9, 40), nn.Linear(40, 5)), scheme)

    saved, loaded, x = build(), build(), jt.array([1, 8])
    saved.save(tmp_path / "model.safetensors")
    loaded.load(tmp_path / "model.safetensors", strict=True)
    np.testing.assert_array_equal(loaded(x), saved(x))
    assert list(jt.load(tmp_path / "model.safetensors")) == [
        *("0.weight_codes", "0.weight_scales", "1.bias", "1.weight_codes", "1.weight_scales")
    ]


def test_a_model_on_the_meta_device_loads_without_ever_holding_floats():
    saved = jt.quantize(Tied(), "int4")
    with torch.device("meta"):
        loaded = Tied()
    jt.quantize(loaded, "int4").load_state_dict(saved.state_dict(), assign=True)
    assert torch.equal(loaded(tokens()), saved(tokens()))
    with pytest.raises(RuntimeError, match=r"size mismatch for hidden.weight_codes"):
        jt.quantize(Tied(), "int8").load_state_dict(saved.state_dict())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_quantised_model_is_copied_and_pickled(clone):
    model, layer = jt.quantize(Tied(), "int4"), jt.quantize(nn.Linear(3, 2), "int8")
    copied = clone(model)
    assert torch.equal(copied(tokens()), model(tokens()))
    assert copied.output.weight_codes is copied.table.weight_codes
    np.testing.assert_array_equal(clone(layer).weight, layer.weight)


def test_a_write_to_a_weight_raises_rather_than_being_lost():
    layer, other = (jt.quantize(each.Linear(4, 4), "int8") for each in (torch.nn, nn))
    for write in (
        lambda: layer.weight.data.add_(1),
        lambda: layer.weight[0].zero_(),
        lambda: setattr(layer.weight, "data", torch.ones(4, 4)),
        lambda: other.weight.assign(jt.ones(4, 4)),
        lambda: other.weight.__setitem__(0, 1),
    ):
        with pytest.raises(JitloomError, match="cannot be changed"):
            write()
    with pytest.raises(TypeError, match="must be a QuantizedTensor"):
        other.weight = jt.ones(4, 4)


def test_bad_requests_are_errors_and_change_nothing():
    model = nn.Sequential(nn.Linear(4, 4))
    with pytest.raises(ValueError, match="'int8' and 'int4', but got 'nf4'"):
        jt.quantize(model, "nf4")
    with pytest.raises(ValueError, match="'head', which names no module"):
        jt.quantize(model, "int8", exclude="head")
    with pytest.raises(TypeError, match=r"not a torch.nn"):
        jt.quantize(real_torch.nn.Linear(4, 4), "int8")
    with pytest.raises(ValueError, match="must be quantised before"):
        jt.quantize(jt.to_static(model[0]), "int8")
    assert type(model[0]) is nn.Linear
    for nothing in nn.Conv2d(3, 3, 1), jt.quantize(model, "int8"):
        with pytest.raises(ValueError, match="no linear or embedding weight"):
            jt.quantize(nothing, "int4")
    with pytest.raises(ShapeError, match="takes 4 floats in each row"):
        model(jt.ones(2, 5))


def test_quantize_dynamic_takes_the_layers_that_pytorch_does():
    def quantised(model):
        return [name for name, x in model.named_children() if "Quantized" in type(x).__name__]

    model = Tied()
    model.rnn = torch.nn.LSTM(8, 8)
    result = quantize_dynamic(model)
    assert (quantised(model), quantised(result)) == ([], ["hidden", "output", "rnn"])
    assert model.training
    assert not result.training
    x = torch.randn(3, 1, 8)
    assert error(result.rnn(x)[0], model.rnn(x)[0]) < 0.02
    assert quantised(torch.quantization.quantize_dynamic(model, {"hidden"})) == ["hidden"]
    with pytest.raises(NotImplementedError, match="float16"):
        quantize_dynamic(model, {torch.nn.Linear}, dtype=torch.float16)
    assert quantize_dynamic(model, {torch.nn.LSTM}, torch.qint8, inplace=True) is model


def test_int_mm_is_that_of_pytorch(rng):
    a, b = rng.integers(-128, 128, (2, 24, 24), "int8")
    found = torch._int_mm(torch.tensor(a), torch.tensor(b))
    assert found.dtype is torch.int32
    np.testing.assert_array_equal(found, real_torch._int_mm(*map(real_torch.tensor, (a, b))))
    with pytest.raises(DTypeError, match="takes int8"):
        torch._int_mm(found, found)


def test_a_compiled_model_multiplies_integers_and_holds_nothing_else():
    with torch.no_grad():
        model = jt.quantize(Tied(), "int4")
        expected, compiled = model(tokens()).clone(), torch.compile(model, fullgraph=True)
        expected.sum().item()
        with jt.flag_scope(device="cpu"):
            calls = [each.library_call for each in jt.explain(model(tokens())).kernels]
            assert [x.variant.is_integer for x in calls if type(x) is QuantizedGemm] == [True] * 3
            assert error(compiled(tokens()), expected) < 0.01
            before, held = HOST_POOL.used_bytes, model.hidden.weight
            for _ in range(3):
                compiled(tokens()).sum().item()
            jt.sync_all()
            assert HOST_POOL.used_bytes - before < held.nbytes


def test_a_converted_jittor_model_gives_the_same():
    model, x = jt.quantize(nn.Sequential(nn.Embedding(9, 40), nn.Linear(40, 5)), "int4"), [1, 8]
    converted = jt.to_static(model, full_graph=True)
    np.testing.assert_array_equal(converted(jt.array(x)), model(jt.array(x)))


def test_a_gpu_gives_the_same(emulated_gpu):
    layer, x = jt.quantize(nn.Linear(40, 5), "int4"), jt.randn(3, 40).sync()
    found = layer(x).numpy()
    with jt.flag_scope(device="reference"):
        np.testing.assert_allclose(found, layer(x).numpy(), atol=1e-5)
