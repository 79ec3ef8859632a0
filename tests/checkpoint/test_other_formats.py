"""safetensors, NumPy's files, shards, the Hub, and files that are no checkpoints."""

import gzip
import io
import json
import pickle
import sys
import types

import numpy as np
import pytest
import safetensors.torch
import torch
from checkpoint_tools import (
    TORCH_DTYPES,
    exactly,
    legacy_bytes,
    load_bytes,
    random_bits,
    torch_bytes,
    unzipped,
    zipped,
)

import jitloom as jt


def safetensors_bytes(header, data):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def npz_bytes(write=np.savez, **arrays):
    write(file := io.BytesIO(), **arrays)
    return file.getvalue()


def jittor_bytes(content):
    jt.save(content, file := io.BytesIO(), format="pkl")
    return file.getvalue()


def test_safetensors_of_every_dtype():
    content = {name: random_bits(name, 2, 33) for name in TORCH_DTYPES if name != "complex128"}
    content |= {"scalar é": torch.tensor(2.0), "empty": torch.ones(0, 3)}
    loaded = load_bytes(safetensors.torch.save(content, {"note": "x"}))
    assert exactly(sorted(loaded.items())) == exactly(sorted(content.items()))


def test_a_safetensors_header_whose_length_looks_like_a_pickle():
    header = json.dumps({"w": {"dtype": "I16", "shape": [1], "data_offsets": [0, 2]}}).ljust(640)
    data = (640).to_bytes(8, "little") + header.encode() + b"\x07\x00"
    assert data.startswith(b"\x80\x02")
    assert load_bytes(data)["w"].tolist() == [7]


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"shape": [3]}, "invalid.*shape"),
        ({"shape": [-2]}, "invalid"),
        ({"data_offsets": [0, 16], "shape": [4]}, "truncated"),
        ({"data_offsets": [4, 8], "shape": [1]}, "invalid.*offset"),
        ({"dtype": "F4", "shape": [16]}, "unsupported dtype F4"),
    ],
)
def test_a_safetensors_header_that_does_not_fit(entry, cause):
    header = {"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | entry}
    with pytest.raises(jt.CheckpointError, match=cause):
        load_bytes(safetensors_bytes(header, bytes(8)))


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_npz(write):
    grid = np.arange(6).reshape(2, 3) << 40
    numbers = {"a/b": grid, "fortran": np.asfortranarray(grid / 3), "big": grid.astype(">i8")}
    others = {"names": np.array(["a", "bc"]), "objects": np.array([{"a": 1}, None])}
    loaded = load_bytes(npz_bytes(write, **numbers, **others, scalar=np.uint8(3)))
    for name, array in numbers.items():
        assert loaded[name].dtype == array.dtype.name
        np.testing.assert_array_equal(loaded[name].numpy(), array)
    assert exactly({name: loaded[name] for name in others}) == exactly(others)
    assert loaded["scalar"].tolist() == [3]


def test_npy():
    np.save(file := io.BytesIO(), np.array([1.5, 2]))
    assert exactly(load_bytes(file.getvalue())) == exactly(jt.array([1.5, 2], "float64"))


def test_the_format_is_told_by_content(tmp_path):
    content = {"w": torch.ones(2)}
    for n, data in enumerate([torch_bytes(content), safetensors.torch.save(content)]):
        for name in ("a.pkl", "b.safetensors", "c.json", "d"):
            (path := tmp_path / f"{n}{name}").write_bytes(data)
            assert exactly(jt.load(path)) == exactly(jt.load(str(path))) == exactly(content)


def test_a_file_object_is_read_from_its_position_and_may_be_closed(tmp_path):
    (tmp_path / "file").write_bytes(b"head" + torch_bytes(torch.ones(2)))
    with (tmp_path / "file").open("rb") as file:
        file.read(4)
        loaded = jt.load(file)
    assert loaded.tolist() == [1, 1]
    with (tmp_path / "file").open() as text, pytest.raises(TypeError, match="binary mode"):
        jt.load(text)


def write_shards(folder, write, files):
    content = {"b": torch.ones(2), "a": torch.zeros(3), "c": torch.arange(2)}
    (folder / "one").write_bytes(write({name: content[name] for name in "bc"}))
    (folder / "two").write_bytes(write({"a": content["a"]}))
    (folder / "index.json").write_text("\ufeff" + json.dumps({"weight_map": files}), "utf-8")
    return content


FILES = {"b": "one", "a": "two", "c": "one"}


@pytest.mark.parametrize("write", [torch_bytes, safetensors.torch.save])
def test_shards_load_as_one_dict(write, tmp_path):
    content = write_shards(tmp_path, write, FILES)
    with (tmp_path / "index.json").open("rb") as file:
        assert (
            exactly(jt.load(tmp_path / "index.json")) == exactly(jt.load(file)) == exactly(content)
        )


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("three", "shard three is missing"),
        ("one", "a is missing from the shard one"),
        ("../two", "outside the folder"),
        ("/two", "outside the folder"),
        ("index.json", "shard index.json cannot be read"),
        (7, "no file name for a"),
    ],
)
def test_an_index_that_does_not_fit_its_shards(file, cause, tmp_path):
    write_shards(tmp_path, torch_bytes, FILES | {"a": file})
    with pytest.raises(jt.CheckpointError, match=cause):
        jt.load(tmp_path / "index.json")


def test_the_hub_serves_an_index_and_its_shards(tmp_path, monkeypatch):
    content, asked = write_shards(tmp_path, safetensors.torch.save, FILES), []

    def download(repository, file, *, revision):
        asked.append((repository, revision, file))
        return str((tmp_path / file.removeprefix("text/")).resolve(strict=True))

    monkeypatch.setitem(
        sys.modules, "huggingface_hub", types.SimpleNamespace(hf_hub_download=download)
    )
    assert exactly(jt.load("hf://owner/name@v2/text/index.json")) == exactly(content)
    assert asked == [("owner/name", "v2", f"text/{file}") for file in ("index.json", "one", "two")]
    with pytest.raises(jt.CheckpointError, match="absent cannot be fetched from owner/name"):
        jt.load("hf://owner/name/absent")


@pytest.mark.parametrize(
    ("address", "file", "options"),
    [
        ("o/n@refs/pr/3/a/f", "a/f", {"revision": "refs/pr/3"}),
        ("o/n@refs%2Fpr%2F3/f", "f", {"revision": "refs/pr/3"}),
        ("o/n@refs/convert/parquet/f", "f", {"revision": "refs/convert/parquet"}),
        ("o/n@dev%2Fnew/f@2", "f@2", {"revision": "dev/new"}),
        ("o/n/refs/pr/3/f", "refs/pr/3/f", {"revision": None}),
        ("datasets/o/n@v1/f", "f", {"revision": "v1", "repo_type": "dataset"}),
        ("spaces/o/n/f", "f", {"revision": None, "repo_type": "space"}),
    ],
)
def test_addresses_on_the_hub(address, file, options, tmp_path, monkeypatch):
    def download(*args, **keywords):
        jt.save([args, keywords], tmp_path / "asked")
        return tmp_path / "asked"

    hub = types.SimpleNamespace(hf_hub_download=download)
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    assert jt.load(f"hf://{address}") == [("o/n", file), options]


def test_addresses_that_cannot_be_served(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(jt.CheckpointError, match="pip install huggingface_hub"):
        jt.load("hf://owner/name/file")
    for address in ("hf://owner/name", "hf://owner/name@refs/pr/3", "jittorhub://resnet18.pkl"):
        with pytest.raises(jt.CheckpointError, match="hf://owner/name/file"):
            jt.load(address)


WHOLE = {"w": torch.arange(40.0)}
STRANGERS = [
    (b"", "empty"),
    (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "Git LFS"),
    (b"\xef\xbb\xbf\r\n<!DOCTYPE html><html>", "web page"),
    (b"Entry not found", "text.*Entry not found"),
    (b'{"error": "Invalid credentials"}', "JSON.*Invalid credentials"),
    (bytes(4096), "zeros"),
    (gzip.compress(b"abc"), "gzip"),
    (bytes(range(200, 256)), "unknown format"),
    (zipped({"notes.txt": b""}), "not a checkpoint.*notes.txt"),
    (unzipped(torch_bytes(WHOLE))["archive/data.pkl"], "taken out of its zip"),
    (
        zipped({"a/data.pkl": unzipped(torch_bytes(WHOLE))["archive/data.pkl"]}),
        "a/data/0 is missing",
    ),
    (zipped(unzipped(torch_bytes(WHOLE)) | {"archive/data/0": b"abcd"}), "only 4 bytes"),
    (jittor_bytes({"text": "abc"}).replace(b"abc", b"abd"), "checksum"),
]


@pytest.mark.parametrize(("data", "cause"), STRANGERS, ids=[cause for _, cause in STRANGERS])
def test_the_message_names_the_file_and_the_cause(data, cause, tmp_path):
    (tmp_path / "model.pth").write_bytes(data)
    with pytest.raises(jt.CheckpointError, match=rf"model\.pth\. .*{cause}"):
        jt.load(tmp_path / "model.pth")


@pytest.mark.parametrize(
    "data",
    [
        *(write(WHOLE) for write in (torch_bytes, legacy_bytes, safetensors.torch.save)),
        *(npz_bytes(w=np.ones(9)), pickle.dumps({"w": np.ones(9)}, 4), pickle.dumps(np.ones(9), 2)),
    ],
    ids=["zip", "legacy", "safetensors", "npz", "pickle 4", "pickle 2"],
)
def test_a_file_that_is_cut_anywhere_is_called_truncated(data):
    for length in range(1, len(data)):
        with pytest.raises(jt.CheckpointError, match="truncated"):
            load_bytes(data[:length])


def test_an_address_is_not_taken_for_a_path():
    with pytest.raises(jt.CheckpointError, match="Download the file"):
        jt.load("s3://bucket/model.pth")
