"""`torch.save` and `torch.load`, with PyTorch on the other side."""

import argparse
import io
import os
import pickle
from collections import OrderedDict

import pytest
from differential import assert_same, real_torch, seen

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
