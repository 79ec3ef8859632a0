"""GGUF files, as the format's own package writes them."""

import io
import sys

import gguf
import numpy as np
import pytest

import jitloom as jt
from jitloom import nn, torch
from jitloom.checkpoint import CheckpointError, _reader
from jitloom.quantization import QuantizedTensor

Kind = gguf.GGMLQuantizationType
KINDS = "Q8_0", "Q4_0", "Q4_1", "Q5_0", "BF16", "F16", "F32"


@pytest.fixture(autouse=True)
def _on_the_reference_device():
    with jt.flag_scope(device="reference"):
        yield


@pytest.fixture
def file(tmp_path, rng):
    """Its path, and the values of its tensors."""
    writer, values = gguf.GGUFWriter(tmp_path / "model.gguf", "llama"), {}
    writer.add_array("numbers", [1, 2, 3])
    writer.add_array("words", ["a", "b"])
    shapes = dict.fromkeys(KINDS, (5, 64)) | {"Q4_0.experts": (2, 3, 32)}
    for name, shape in shapes.items():
        kind = Kind[name.partition(".")[0]]
        stored = gguf.quantize(rng.normal(size=shape).astype("float32"), kind)
        writer.add_tensor(name, stored, raw_dtype=kind)
        values[name] = gguf.dequantize(stored, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return tmp_path / "model.gguf", values


@pytest.mark.parametrize("way", ["small", "large", "lazily", "object"])
def test_q8_0_and_q4_0_stay_as_they_are_and_the_rest_become_floats(file, way, monkeypatch):
    path, values = file
    if way != "small":
        monkeypatch.setattr(_reader, "LARGEST_IN_MEMORY", 0)
    state = jt.load(
        io.BytesIO(path.read_bytes()) if way == "object" else path, mmap=way == "lazily"
    )
    assert list(state) == list(values)
    for name, tensor in state.items():
        np.testing.assert_array_equal(tensor.numpy().astype("float32"), values[name])
    assert (state["Q8_0"].scheme, state["Q4_0"].scheme) == ("int8", "int4")
    assert (state["Q4_0"].codes.shape, state["Q4_0"].scales.dtype) == ([5, 32], "float16")
    assert [str(state[name].dtype) for name in KINDS[2:]] == [
        *("float32", "float32", "bfloat16", "float16", "float32")
    ]


def test_its_tensors_go_into_layers_and_files(file, tmp_path):
    path, values = file
    weight, plain = jt.load(path)["Q4_0"], nn.Linear(64, 5, bias=False)
    assert isinstance(weight, QuantizedTensor)
    plain.load_parameters({"weight": weight})
    layers = [jt.quantize(each.Linear(64, 5), "int8") for each in (nn, torch.nn)]
    for layer in layers:
        layer.weight = weight
    jt.save({"w": weight}, tmp_path / "floats.safetensors")
    others = jt.load(tmp_path / "floats.safetensors")["w"], torch.load(path)["Q4_0"]
    for found in plain.weight, *(layer.weight for layer in layers), *others:
        np.testing.assert_array_equal(found.numpy(), values["Q4_0"])
    with pytest.raises(ValueError, match="shape"):
        jt.quantize(nn.Linear(64, 6), "int4").weight = weight


def test_a_damaged_file_loads_or_says_so(file, rng):
    whole = file[0].read_bytes()
    header = gguf.GGUFReader(file[0]).data_offset
    for length in 4, 20, 100, header, len(whole) - 40:
        with pytest.raises(CheckpointError, match="truncated"):
            jt.load(io.BytesIO(whole[:length]))
    refusals = 0
    for position in rng.choice(np.arange(4, header), 150, replace=False):
        damaged = bytearray(whole)
        damaged[position] ^= 1 << rng.integers(8)
        try:
            jt.load(io.BytesIO(damaged))
        except CheckpointError:
            refusals += 1
    assert refusals > 50


def test_the_missing_package_is_named(file, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(CheckpointError, match="pip install gguf"):
        jt.load(file[0])
