import argparse

import pytest
import safetensors.torch
import torch
from checkpoint_tools import exactly

import jitloom as jt
from jitloom.cli import main


class Settings:
    pass


WEIGHTS = {"w": torch.ones(2, 3, dtype=torch.bfloat16).t(), "n": torch.tensor(1 << 40)}


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save({"state": WEIGHTS, "args": argparse.Namespace(settings=Settings())}, "in.ckpt")
    return "in.ckpt"


def test_list(checkpoint, capsys):
    assert main(["convert", "--list", checkpoint]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "state.w  [3, 2]  bfloat16",
        "state.n  []      int64",
        "2 tensors, 7 elements, 20 bytes",
    ]


@pytest.mark.parametrize("extension", ["safetensors", "pth", "pkl"])
def test_convert_says_what_it_cannot_keep(checkpoint, extension, capsys):
    assert main(["convert", checkpoint, f"out.{extension}"]) == 0
    assert "Settings" in capsys.readouterr().err
    assert exactly(jt.load(f"out.{extension}")["state"]) == exactly(WEIGHTS)


def test_one_entry_keeps_its_shapes(checkpoint):
    assert main(["convert", checkpoint, "out.safetensors", "--key", "state"]) == 0
    converted = safetensors.torch.load_file("out.safetensors")
    assert exactly(sorted(converted.items())) == exactly(sorted(WEIGHTS.items()))
    assert converted["n"].shape == ()


def test_a_whole_module_becomes_its_state_dict(checkpoint):
    torch.save(layer := torch.nn.Linear(2, 2), checkpoint)
    assert main(["convert", checkpoint, "out.pth"]) == 0
    assert exactly(torch.load("out.pth", weights_only=True)) == exactly(layer.state_dict())


def test_the_tensors_of_an_unknown_object_are_kept(checkpoint):
    average = Settings()
    average.shadow = [torch.ones(2)]
    torch.save({"average": average}, checkpoint)
    assert main(["convert", checkpoint, "out.pth"]) == 0
    assert jt.load("out.pth")["average"]["shadow"][0].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["in.ckpt"], "either OUT or --list"),
        (["in.ckpt", "out.pth", "--list"], "either OUT or --list"),
        (["in.ckpt", "out.onnx"], "names no format"),
        (["in.ckpt", "absent/out.pth"], "absent/out.pth: No such file"),
        (["in.ckpt", "--list", "--key", "model"], "only: state, args"),
        (["absent.pth", "--list"], "absent.pth: No such file"),
        ([__file__, "--list"], "text, not a checkpoint"),
    ],
)
def test_bad_input(checkpoint, arguments, cause, capsys):
    assert main(["convert", *arguments]) == 1
    assert cause in capsys.readouterr().err
