import argparse
import errno
import hashlib
import io
import os
import pathlib
import pickle
import re
import sys
import types
import zipfile
from collections import Counter, OrderedDict, defaultdict

import numpy as np
import pytest
import safetensors.torch
import torch
from checkpoint_tools import TORCH_DTYPES, exactly, load_bytes, random_bits, torch_bytes

import jitloom as jt
from jitloom.checkpoint import Placeholder

EXTENSIONS = "safetensors", "pth", "pkl"
FIXTURES = pathlib.Path(__file__).with_name("fixtures")


@pytest.fixture(params=EXTENSIONS)
def path(request, tmp_path):
    return tmp_path / f"file.{request.param}"


def tensors():
    content = {name: random_bits(name, 3, 5) for name in TORCH_DTYPES if name != "complex128"}
    return content | {"empty": torch.ones(2, 0), "é.0": torch.ones(1)}


def nested(tensor):
    """The files in fixtures/ hold this, so it must never change."""
    return {
        "model": OrderedDict(
            weight=tensor([[1.5, -2.0, 3.0], [0.0, 5.0, 6.0]], "float32"),
            half=tensor([0.5, -3.0], "bfloat16"),
            steps=tensor([1 << 40], "int64"),
            mask=tensor([True, False], "bool"),
            codes=tensor([65535], "uint16"),
        ),
        "model.weight": tensor([7], "int8"),
        "groups": [{"betas": (0.9, 0.999), 0: [tensor([0.1], "float64")], (1, "a"): None}],
        "values": [True, -3, 1 << 100, float("inf"), float("nan"), -0.0, "é", b"", b"\xff", 1j],
        "milestones": Counter([3, 3, 5]),
        "tags": {"a"},
        "__metadata__": tensor([1], "uint8"),
        "nothing": [{}, (), []],
    }


def torch_tensor(values, dtype):
    return torch.tensor(values, dtype=getattr(torch, dtype))


def test_every_dtype_comes_back(path):
    jt.save(load_bytes(torch_bytes(tensors())), path)
    assert exactly(jt.load(path)) == exactly(tensors())


def test_nested_content_comes_back(path):
    jt.save(nested(jt.array), path)
    loaded = jt.load(path)
    assert exactly(loaded) == exactly(nested(jt.array))
    assert (type(loaded["model"]), type(loaded["milestones"])) == (OrderedDict, Counter)


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_files_of_the_first_release_still_open(extension):
    assert exactly(jt.load(FIXTURES / f"nested-0.1.{extension}")) == exactly(nested(jt.array))


def test_pending_vars_and_views(path, device):
    x = jt.array(np.arange(6, dtype=np.float32).reshape(2, 3))
    jt.save([x.transpose(), x + 1, x.shape, x.dtype], path)
    expected = torch.arange(6.0).reshape(2, 3)
    assert exactly(jt.load(path)) == exactly([expected.t(), expected + 1, (2, 3), "float32"])


@pytest.mark.parametrize("mmap", [False, True])
def test_pytorch_opens_what_we_write(mmap, tmp_path):
    content = tensors() | {"complex128": random_bits("complex128", 2)}
    jt.save([load_bytes(torch_bytes(content)), nested(jt.array)], tmp_path / "a.pth")
    loaded = torch.load(tmp_path / "a.pth", weights_only=True, mmap=mmap)
    assert exactly(loaded) == exactly([content, nested(torch_tensor)])
    with zipfile.ZipFile(tmp_path / "a.pth") as archive:
        assert archive.testzip() is None
        for entry in archive.infolist():
            assert (entry.header_offset + 30 + len(entry.filename) + len(entry.extra)) % 64 == 0


def test_the_safetensors_library_opens_what_we_write(tmp_path):
    jt.save({"model": load_bytes(torch_bytes(tensors())), "epoch": 3}, tmp_path / "a.safetensors")
    loaded = safetensors.torch.load_file(tmp_path / "a.safetensors")
    assert exactly({name: loaded.pop(f"model.{name}") for name in tensors()}) == exactly(tensors())
    assert not loaded


def test_a_pkl_is_what_jittor_reads(tmp_path, monkeypatch):
    jt.save({"w": jt.array([1.0, 2.0]), "n": np.int64(3), "a": np.ones(2)}, tmp_path / "a.pkl")
    data = (tmp_path / "a.pkl").read_bytes()
    body = data[:-28]
    assert data == body + hashlib.sha1(body).digest() + b"HCAJSLHD"
    assert body.startswith(b"\x80\x04")
    assert b"numpy._core" not in body
    monkeypatch.setitem(sys.modules, "jittor", types.SimpleNamespace(Var=lambda x: ("Var", x)))
    expected = {"w": ("Var", np.float32([1, 2])), "n": np.int64(3), "a": np.ones(2)}
    assert exactly(pickle.loads(body)) == exactly(expected)


@pytest.mark.parametrize("extension", ["safetensors", "pth"])
def test_what_becomes_plain(extension, tmp_path):
    args = argparse.Namespace(out=pathlib.Path("a/b"), seen=defaultdict(int, a=np.float32(0.5)))
    jt.save([args, np.array([[1, 2]], ">i8").T, range(2)], tmp_path / f"a.{extension}")
    expected = [{"out": "a/b", "seen": {"a": 0.5}}, torch.tensor([[1], [2]]), [0, 1]]
    assert exactly(jt.load(tmp_path / f"a.{extension}")) == exactly(expected)


@pytest.mark.parametrize("extension", ["pth", "pkl"])
def test_tied_weights_stay_tied(extension, tmp_path):
    weight = jt.array([1.0])
    jt.save([weight, weight], tmp_path / f"a.{extension}")
    first, second = jt.load(tmp_path / f"a.{extension}")
    assert first is second


@pytest.mark.parametrize(
    ("name", "start"),
    [("a.PT", b"PK"), ("a.bin", b"PK"), ("a.pth.tar", b"PK"), ("a.ckpt", b"\x80"), ("a", b"\x80")],
)
def test_the_extension_picks_the_format(name, start, tmp_path):
    jt.save({}, str(tmp_path / name))
    assert (tmp_path / name).read_bytes().startswith(start)


def test_file_objects(path):
    with path.open("wb") as file:
        jt.save(nested(jt.array), file)
    jt.save(nested(jt.array), buffer := io.BytesIO(), format=path.suffix[1:])
    assert path.read_bytes() == buffer.getvalue()


def test_bad_arguments(tmp_path):
    with pytest.raises(jt.CheckpointError, match="not written"):
        jt.save({}, tmp_path / "a.npz")
    with pytest.raises(ValueError, match="format='onnx'"):
        jt.save({}, tmp_path / "a", format="onnx")
    with pytest.raises(TypeError, match="content and then a path"):
        jt.save(str(tmp_path / "a.pkl"), {})
    with pytest.raises(FileNotFoundError, match=r"absent/a\.pkl"):
        jt.save({}, tmp_path / "absent" / "a.pkl")
    with pytest.raises(jt.CheckpointError, match=r"content\['a'\]\[0\].*state_dict"):
        jt.save({"a": [jt.nn.ReLU()]}, tmp_path / "a.pth")
    with pytest.raises(jt.CheckpointError, match="complex128"):
        jt.save(np.ones(1, complex), tmp_path / "a.safetensors")
    assert not list(tmp_path.iterdir())


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    def full_disk(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    jt.save({"w": jt.array([1])}, path)
    for unwritable in (lambda: 0, Placeholder("a.B")):
        with pytest.raises(jt.CheckpointError, match="Cannot save"):
            jt.save({"w": jt.array([2]), "x": unwritable}, path)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=f"No space.*{path.name}"):
        jt.save({"w": jt.array([2])}, path)
    assert jt.load(path)["w"].tolist() == [1]
    assert list(path.parent.iterdir()) == [path]


def test_a_file_that_may_not_be_written_is_left_alone(path, monkeypatch):
    jt.save(1, path)
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write to anything
    with pytest.raises(PermissionError, match=path.name):
        jt.save(2, path)
    assert jt.load(path) == 1


def test_the_deepest_content_that_can_be_saved_can_be_loaded(path):
    content = 0
    for _ in range(100):
        content = {"a": content}
    jt.save(content, path)
    assert jt.load(path) == content
    with pytest.raises(jt.CheckpointError, match="limit of 100 levels"):
        jt.save([content], path)


def test_a_link_and_the_permissions_survive(tmp_path):
    jt.save(1, tmp_path / "real.pkl")
    (tmp_path / "real.pkl").chmod(0o640)
    (tmp_path / "link.pkl").symlink_to("real.pkl")
    jt.save(2, tmp_path / "link.pkl")
    assert jt.load(tmp_path / "real.pkl") == 2
    assert (tmp_path / "real.pkl").stat().st_mode & 0o777 == 0o640


def test_a_description_that_does_not_fit(tmp_path):
    jt.save({"model": {"a": jt.array([1]), "b": jt.array([2])}}, path := tmp_path / "a.safetensors")
    data = path.read_bytes()
    with pytest.warns(UserWarning, match="come flat"):
        assert list(load_bytes(data.replace(b'"model.a":', b'"model.c":'))) == [
            "model.c",
            "model.b",
        ]
    with pytest.raises(jt.CheckpointError, match="later release"):
        load_bytes(data.replace(b'version\\":1', b'version\\":2'))


def test_the_examples_of_the_manual(device, tmp_path, monkeypatch):
    page = (FIXTURES.parents[2] / "docs" / "checkpoints.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"(?s)```python\n(.*?)```", page)), names := {})
    assert names["saved"]["epoch"] == 3
