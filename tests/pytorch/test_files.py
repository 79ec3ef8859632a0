"""`torch.save` and `torch.load`, with PyTorch on the other side."""

import argparse
import io
import os
import pickle
from collections import OrderedDict

import pytest
from differential import assert_same, real_torch, seen
from processes import run

import jitloom.torch as ours

pytestmark = pytest.mark.usefixtures("on_reference")


class Options:
    rate = 0


def content(torch):
    x = torch.arange(6.0).view(2, 3)
    return {
        "weights": OrderedDict(a=x.t(), b=x.bfloat16(), c=torch.tensor(3), d=x * 1j),
        "leaf": x.clone().requires_grad_(),
        "parameter": torch.nn.Parameter(x + 1),
        "facts": (torch.half, x.shape, x.device, "text", 2.5, None, [1]),
    }


@pytest.mark.parametrize(
    ("writer", "reader"), [(ours, real_torch), (real_torch, ours), (ours, ours)]
)
def test_files_pass_between_the_two(writer, reader, tmp_path):
    writer.save(content(writer), tmp_path / "any.name")
    loaded = reader.load(tmp_path / "any.name", map_location="cpu")
    assert type(loaded["weights"]) is OrderedDict
    assert type(loaded["parameter"]) is reader.nn.Parameter
    assert_same(seen(reader, loaded), seen(real_torch, content(real_torch)), None)


def test_safetensors_are_chosen_by_name(tmp_path):
    ours.save({"x": ours.tensor(2.0)}, path := tmp_path / "x.safetensors")
    assert path.read_bytes()[8:9] == b"{"
    assert ours.load(path)["x"].shape == ()


def test_a_whole_module_is_saved_by_its_public_names(tmp_path):
    model = ours.nn.Sequential(ours.nn.Linear(2, 3), ours.nn.ReLU())
    ours.save(model, path := tmp_path / "model.pt")
    assert b"jitloom" not in path.read_bytes()
    x = ours.ones(1, 2)
    assert ours.equal(ours.load(path, weights_only=False)(x), model(x))


def test_objects_load_only_when_trusted():
    options = Options()
    options.rate = ours.ones(1)
    ours.save([options, argparse.Namespace(steps=3)], file := io.BytesIO())

    def load(**keywords):
        return ours.load(io.BytesIO(file.getvalue()), **keywords)

    with pytest.raises(pickle.UnpicklingError, match="Options"):
        load()
    with ours.serialization.safe_globals([Options]), pytest.raises(pickle.UnpicklingError):
        load()
    with ours.serialization.safe_globals([Options, argparse.Namespace]):
        assert load()[0].rate.tolist() == [1]
    assert load(weights_only=False)[1].steps == 3


@pytest.mark.parametrize("allowed", [[], [Options]])
def test_a_call_in_a_file_is_refused(allowed, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    real_torch.save(MakesFolder(), tmp_path / "x.pt")
    with ours.serialization.safe_globals(allowed), pytest.raises(pickle.UnpicklingError):
        ours.load(tmp_path / "x.pt")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("writer", "reader"), [(ours, real_torch), (real_torch, ours), (ours, ours)]
)
@pytest.mark.filterwarnings("ignore:.*[sS]parse")
@pytest.mark.parametrize(
    ("layout", "count"), [("sparse_coo", 3), ("sparse_csr", 2), ("sparse_csc", 2)]
)
def test_a_sparse_tensor_stays_sparse(writer, reader, layout, count):
    matrix = writer.sparse_coo_tensor([[0, 1, 1], [2, 0, 0]], [1.0, 2, 3], (2, 4))
    writer.save(getattr(matrix, f"to_{layout}")(), f := io.BytesIO())
    loaded = reader.load(io.BytesIO(f.getvalue()))
    assert (loaded.layout, loaded._nnz()) == (getattr(reader, layout), count)
    assert loaded.to_dense().tolist() == [[0, 0, 1, 0], [5, 0, 0, 0]]


@pytest.mark.parametrize(
    "encode",
    [
        lambda x: x.to_sparse(1),
        lambda x: real_torch.quantize_per_tensor(x, 0.5, 0, real_torch.qint8),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_an_encoding_that_is_absent_is_refused_by_name(encode):
    real_torch.save(encode(real_torch.eye(2)), file := io.BytesIO())
    with pytest.raises(ValueError, match=r"(sparse|quantised) tensor, which .* jitloom\.load"):
        ours.load(io.BytesIO(file.getvalue()))


def placed(torch, map_location):
    x = real_torch.arange(6.0)
    real_torch.save({"a": x, "b": x[2:], "c": x * 1j}, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), map_location)
    return [(x.device.type, tuple(x.shape), x.is_meta or x.tolist()) for x in loaded.values()]


@pytest.mark.parametrize(
    "map_location",
    [
        {"cpu": "meta"},
        {"cuda:0": "meta"},
        lambda storage, location: storage,
        lambda storage, location: None,
        lambda storage, location: storage.clone().fill_(0),
    ],
)
def test_map_location_places_each_storage(map_location):
    assert placed(ours, map_location) == placed(real_torch, map_location)


@pytest.mark.usefixtures("emulated_gpu")
@pytest.mark.parametrize(
    ("map_location", "device"),
    [
        ("cpu", "cpu"),
        ({"cpu": "cuda:0"}, "cuda"),
        (lambda storage, location: storage, "cpu"),
        (lambda storage, location: storage.cuda(0), "cuda"),
    ],
)
def test_map_location_chooses_between_the_host_and_the_gpu(map_location, device):
    assert placed(ours, map_location) == [(device, *x[1:]) for x in placed(real_torch, None)]


def test_map_location_is_called_once_for_each_storage_with_its_saved_device():
    calls = []
    placed(ours, lambda storage, location: calls.append((storage.nbytes(), location)))
    assert calls == [(24, "cpu"), (48, "cpu")]


def test_what_could_not_be_loaded_again_is_not_saved(tmp_path):
    layer = ours.nn.utils.parametrizations.weight_norm(ours.nn.Linear(2, 2))
    with pytest.raises((pickle.PicklingError, RuntimeError), match="arametrized"):
        ours.save(layer, tmp_path / "layer.pth")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("reader", [ours, real_torch])
def test_a_storage_is_saved_as_its_bytes(reader):
    ours.save(ours.tensor([1, 2], dtype=ours.int16).untyped_storage(), file := io.BytesIO())
    assert reader.load(io.BytesIO(file.getvalue()), weights_only=False).tolist() == [1, 0, 2, 0]


def test_plain_pickle_opens_pytorchs_tensors_under_the_alias(tmp_path):
    x = real_torch.arange(6.0).view(2, 3)
    tensors = [x.t()[1:], x.bfloat16(), x.clone().requires_grad_(), real_torch.nn.Parameter(x)]
    (tmp_path / "plain.pkl").write_bytes(pickle.dumps(tensors))
    show = "[(type(x).__name__, str(x.dtype), x.stride(), x.requires_grad, x.tolist()) for x in xs]"
    code = f"""
import pickle, jitloom
jitloom.alias("torch")
xs = pickle.load(open({str(tmp_path / "plain.pkl")!r}, "rb"))
print({show})"""
    assert run(code) == str(eval(show, {"xs": tensors}))
