"""Published models give their own results from a saved graph, ONNX Runtime and a C program."""

import runpy
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import transformers
from test_compile import TIMM, TRANSFORMERS, inputs_of

import jitloom as jt

pytestmark = pytest.mark.jitloom_only

CProgram = runpy.run_path(Path(__file__).parents[1] / "native_library.py")["CProgram"]


def first(result):
    return result if isinstance(result, torch.Tensor) else next(iter(result.values()))


def assert_close(found, wanted):
    np.testing.assert_allclose(found, wanted, 1e-3, 1e-4 * np.abs(wanted).max(), strict=True)


def assert_all_agree(model, examples):
    """It is saved for the first of the keyword `examples`, with a dynamic batch and length."""
    batch, length = torch.export.dims("batch", "length")
    shapes = {
        k: {0: batch, 1: length} if x.ndim == 2 else {0: batch} for k, x in examples[0].items()
    }
    torch.export.save(torch.export.export(model, (), examples[0], dynamic_shapes=shapes), "m.pt2")
    jt.export("m.pt2", "m.onnx")
    loaded, session = torch.export.load("m.pt2").module(), onnxruntime.InferenceSession("m.onnx")
    for inputs in examples[1:]:
        with torch.no_grad():
            wanted, saved = first(model(**inputs)).numpy(), first(loaded(**inputs)).numpy()
        exported = session.run(None, {name: x.numpy() for name, x in inputs.items()})[0]
        for found in saved, exported:
            assert_close(found, wanted)


@pytest.mark.parametrize("name", ["microsoft/resnet-50", "sentence-transformers/all-MiniLM-L6-v2"])
def test_a_published_model(name):
    try:
        model = transformers.AutoModel.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"The model cannot be downloaded: {error}")
    examples = [inputs_of(model, *sizes) for sizes in ((2, 6), (3, 9), (1, 4))]
    if "resnet" in name:
        examples = [{"pixel_values": torch.randn(batch, 3, 64, 64)} for batch in (2, 3, 1)]
    assert_all_agree(model, examples)
    jt.export("m.pt2", library := Path("m.so").absolute())
    program = CProgram(library)
    for inputs in examples[1:]:
        with torch.no_grad():
            wanted = first(model(**inputs)).numpy()
        assert_close(program(*[x.numpy() for x in inputs.values()])[0], wanted)


@pytest.mark.parametrize("family", TRANSFORMERS)
def test_a_family_of_transformers(family):
    config = transformers.AutoConfig.for_model(family, **TRANSFORMERS[family], use_cache=False)
    model = transformers.AutoModel.from_config(config).eval()
    if hasattr(config, "num_local_experts"):  # by default they run in a custom op of Python's
        with pytest.raises(jt.jit.ConversionError, match="the custom op transformers::"):
            torch.export.export(model, (), inputs_of(model, 2, 6))
        model.set_experts_implementation("batched_mm")
    with jt.flag_scope(device="reference"):
        assert_all_agree(model, [inputs_of(model, *sizes) for sizes in ((2, 6), (3, 7), (1, 1))])


@pytest.mark.parametrize("name", TIMM)
def test_a_family_of_timm(name):
    model = timm.create_model(name, num_classes=4, **TIMM[name]).eval()
    with jt.flag_scope(device="reference"):
        assert_all_agree(model, [{"x": torch.randn(batch, 3, 16, 16)} for batch in (2, 3, 1)])
