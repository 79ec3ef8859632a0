"""PyTorch's ways out of Python: `jit.save`, `export` and `onnx.export`."""

import copy
import io
import pickle

import numpy as np
import pytest
from onnx_runtime import Session

import jitloom as jt
import jitloom.torch as torch
from jitloom.torch import nn
from jitloom.torch.export import Dim
from jitloom.torch.nn import functional as F  # noqa: N812

pytestmark = pytest.mark.usefixtures("on_reference")


def leaves(result):
    return [x.detach().numpy() for x in torch.utils._pytree.tree_leaves(result)]


def assert_close(got, wanted):
    for a, b in zip(got, wanted, strict=True):
        np.testing.assert_allclose(a, b, 1e-4, 1e-5, strict=True)


def reloaded(module):
    torch.jit.save(module, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


def cnn():
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(3, 2, 1, ceil_mode=True)
    return nn.Sequential(*layers, nn.Dropout(), nn.Flatten(), nn.Linear(64, 3))


class Calls(nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, x):
        return self.function(x, *self.parts)


def attends(x):
    heads = x.view(*x.shape[:2], -1, 4).transpose(1, 2)
    y = F.scaled_dot_product_attention(heads, heads, heads, is_causal=x.size(1) > 1)
    masked = F.scaled_dot_product_attention(heads, heads, heads, x[:, None, :, :1] > 0)
    return y.transpose(1, 2).reshape(x.shape), masked


def resized(x):
    modes = {"mode": "nearest"}, {"mode": "bilinear"}, {"mode": "bilinear", "align_corners": True}
    sizes = {"scale_factor": 2}, {"scale_factor": 1.6}, {"size": (5, 11)}
    return [F.interpolate(x, **mode, **size) for mode in modes for size in sizes]


def decoder():
    norms = nn.GroupNorm(2, 4), nn.SiLU(), nn.InstanceNorm2d(4), nn.Hardswish(), nn.LeakyReLU()
    return nn.Sequential(nn.ConvTranspose2d(1, 4, 3, 2, 1, 1), *norms, nn.AvgPool2d(3, 2, 1))


IMAGES, SEQUENCES = [(3, 1, 8, 8), (1, 1, 8, 8)], [(3, 5, 8), (1, 1, 8), (2, 9, 8)]
MODELS = {
    "cnn": (cnn, IMAGES, "Conv MaxPool Gemm"),
    "decoder": (decoder, IMAGES, "ConvTranspose InstanceNormalization AveragePool"),
    "resize": (lambda: Calls(resized), IMAGES, "Resize"),
    "encoder": (
        lambda: nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True),
        SEQUENCES,
        "LayerNormalization Softmax Gelu",
    ),
    "attention": (lambda: Calls(attends), SEQUENCES, "Softmax"),
    "lstm": (lambda: nn.LSTM(8, 4, 2, batch_first=True, bidirectional=True), SEQUENCES, "LSTM"),
    "gru": (lambda: nn.GRU(8, 4), SEQUENCES, "GRU"),
    "rnn": (lambda: nn.RNN(8, 4, nonlinearity="relu", bias=False), SEQUENCES, "RNN"),
    "projected": (lambda: nn.LSTM(8, 4, proj_size=2), SEQUENCES, ""),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_saved_graph_and_its_onnx_agree_with_the_model(tmp_path, name):
    make, shapes, ops = MODELS[name]
    model, inputs = make().eval(), [torch.randn(shape) for shape in shapes]
    dims = {0: Dim("batch"), 1: Dim("length")} if shapes is SEQUENCES else {0: Dim("batch")}
    program = torch.export.export(model, (inputs[0],), dynamic_shapes=[dims])
    torch.export.save(program, tmp_path / "model.pt2")
    jt.export(tmp_path / "model.pt2", tmp_path / "model.onnx")
    loaded, session = torch.export.load(tmp_path / "model.pt2"), Session(tmp_path / "model.onnx")
    assert set(ops.split()) <= set(session.ops)
    for x in inputs:
        assert_close(leaves(loaded.module()(x)), wanted := leaves(model(x)))
        assert_close(session(x.numpy()), wanted)


def test_jit_save_takes_a_module_of_pytorchs_front_end(tmp_path):
    model, x = nn.Sequential(nn.Conv2d(1, 4, 3), nn.Flatten()), torch.randn(2, 1, 5, 6)
    jt.jit.save(model, tmp_path / "model.jit", [jt.InputSpec([None, 1, None, None])])
    assert_close([jt.jit.load(tmp_path / "model.jit")(x.as_var()).numpy()], leaves(model(x)))


def test_a_trace_is_saved_in_its_mode_for_any_sizes(tmp_path):
    model = cnn()[:-2].eval()
    traced, extra = torch.jit.trace(model, torch.randn(1, 1, 8, 8)), {"labels": ""}
    model.train()
    copy.deepcopy(traced).save(tmp_path / "model.pt", _extra_files={"labels": "a b"})
    loaded, x = torch.jit.load(tmp_path / "model.pt", "cpu", extra), torch.randn(3, 1, 12, 7)
    assert (extra, loaded.training) == ({"labels": b"a b"}, False)
    assert isinstance(loaded, torch.jit.ScriptModule)
    assert_close(leaves(loaded.train()(x)), leaves(model.eval()(x)))


def test_a_trace_fixes_only_the_extents_that_python_needs():
    loaded = reloaded(torch.jit.trace(lambda x: torch.cat([x] * x.shape[1]), torch.ones(2, 3)))
    assert loaded(torch.ones(5, 3)).shape == (15, 3)
    with pytest.raises(ValueError, match=r"not saved for these .* at test_torch_export.py"):
        loaded(torch.ones(2, 4))


def test_a_loaded_module_trains_as_the_original_and_saves_again():
    model, x = nn.Sequential(*cnn()[:3], nn.Flatten(), nn.Linear(144, 2)), torch.randn(4, 1, 8, 8)
    loaded = reloaded(torch.jit.script(model, example_inputs=[(x,)]))
    for each in model, loaded:
        optimizer = torch.optim.SGD(each.parameters(), 0.1)
        for _ in range(2):
            optimizer.zero_grad()
            each(x).square().mean().backward()
            optimizer.step()
    state = reloaded(loaded).state_dict()
    assert state.keys() == model.state_dict().keys()
    assert_close(leaves([state[key] for key in model.state_dict()]), leaves(model.state_dict()))
    with pytest.raises(RuntimeError, match="saved in train mode"):
        loaded.eval()


def test_a_loaded_trace_keeps_its_layers_and_any_resolution_in_onnx(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.GroupNorm(2, 4), nn.Upsample(scale_factor=2))
    loaded, path = (
        reloaded(torch.jit.trace(model, x := torch.randn(1, 3, 8, 8))),
        tmp_path / "m.onnx",
    )
    torch.onnx.export(loaded, x, path, input_names=["x"], dynamic_axes={"x": {0: "batch"}})
    session, x = Session(path), torch.randn(2, 3, 21, 6)
    assert {"Conv", "InstanceNormalization", "Resize"} <= set(session.ops)
    assert session.dims("x")[0] == "batch"
    assert_close(session(x.numpy()), leaves(model(x)))


def test_a_script_is_saved_for_its_first_call():
    scripted = pickle.loads(pickle.dumps(torch.jit.script(nn.Linear(2, 3))))
    with pytest.raises(RuntimeError, match="inputs are not known"):
        reloaded(scripted)
    scripted(torch.ones(4, 2))
    assert_close(leaves(reloaded(scripted)(x := torch.randn(1, 2))), leaves(scripted(x)))


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.drop = nn.Embedding(9, 4, padding_idx=0), nn.Dropout()

    def forward(self, ids, scale=1.0, mask=None):
        pooled = (self.drop(self.table(ids)) * mask[..., None]).sum(1) * scale
        if torch.onnx.is_in_onnx_export():
            return pooled
        return {"pooled": pooled, "is_exporting": torch.compiler.is_exporting()}


def tokens(*shape):
    return torch.randint(9, shape), torch.rand(shape)


def test_export_takes_keywords_and_checks_its_dims():
    model, (ids, mask) = Scorer().eval(), tokens(2, 3)
    dims = {0: Dim("batch", max=4), 1: Dim.AUTO}
    shapes = {"ids": dims, "mask": dims, "scale": None}
    module = torch.export.export(
        model, (ids,), {"mask": mask, "scale": 2}, dynamic_shapes=shapes
    ).module()
    ids, mask = tokens(4, 6)
    found = module(ids, mask=mask, scale=2)
    assert found["is_exporting"] is True is not torch.compiler.is_exporting()
    assert_close(leaves(found["pooled"]), leaves(model(ids, 2, mask)["pooled"]))
    with pytest.raises(ValueError, match="batch of at most 4"):
        module(*tokens(5, 2))
    with pytest.raises(jt.ShapeError, match="both 4 and, in mask, 1 as batch"):
        module(ids, mask=mask[:1])
    with pytest.raises(ValueError, match="names 'masks'"):
        torch.export.export(model, (ids,), dynamic_shapes={"masks": dims})
    with pytest.raises(jt.ConversionError, match=r"extent that may vary, at .*test_torch_export"):
        torch.export.export(Calls(lambda x: [x] * len(x)), (ids,), dynamic_shapes=[[Dim("n")]])


def test_onnx_export_with_the_older_arguments(tmp_path):
    model, (ids, mask), axes = Scorer(), tokens(1, 3), {0: "batch", 1: "length"}
    torch.onnx.export(
        model,
        (ids, {"mask": mask}),
        tmp_path / "model.onnx",
        input_names=["tokens", "weights"],
        output_names=["pooled"],
        dynamic_axes={"tokens": axes, "weights": axes, "pooled": {0: "rows"}},
        opset_version=12,
        export_params=True,
        do_constant_folding=True,
        dynamo=False,
    )
    assert model.drop.training
    session, (ids, mask) = Session(tmp_path / "model.onnx"), tokens(3, 7)
    assert (session.dims("tokens"), session.dims("pooled")) == (["batch", "length"], ["rows", 4])
    assert_close(session(ids.numpy(), mask.numpy()), leaves(model.eval()(ids, 1, mask)["pooled"]))
    with pytest.raises(Exception, match="out of data bounds"):
        session(-ids.numpy() - 1, mask.numpy())


def test_onnx_export_gives_a_program(tmp_path):
    model, x = nn.Linear(2, 3), torch.randn(4, 5, 2)
    for source in model, torch.export.export(model, (x,), dynamic_shapes=[{0: Dim("n")}]):
        program = torch.onnx.export(source, (x,), dynamic_shapes={"input": {0: "n"}})
        assert [each.name for each in program.model_proto.graph.initializer] == ["weight.T", "bias"]
        program.save(tmp_path / "model.onnx")
        assert_close(Session(tmp_path / "model.onnx")(x[:1].numpy()), leaves(model(x[:1])))
    with pytest.raises(NotImplementedError, match="export_params=False"):
        torch.onnx.export(model, (x,), io.BytesIO(), export_params=False)
