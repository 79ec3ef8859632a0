import gzip
import re
import struct

import numpy as np
import pytest
from data_files import bars, idx, write_mnist

from jitloom.cli import main

IMAGES, LABELS = bars(192)


def accuracy(capsys, *words):
    assert main(["demo", *map(str, words)]) == 0
    return float(re.search(r"\ntest accuracy: (\d+\.\d)%\n\Z", capsys.readouterr().out)[1])


def test_the_default_run_learns_the_digits(capsys, device):
    assert accuracy(capsys, "--device", device) >= 97


@pytest.mark.parametrize(
    ("name", "gzipped"),
    [
        ("{split}-{kind}-idx{rank}-ubyte", False),
        ("{split}-{kind}-idx{rank}-ubyte.gz", True),
        ("{split}-{kind}.idx{rank}-ubyte", False),
        ("{split}-{kind}-idx{rank}-ubyte.gz", False),  # a browser has unpacked it
        ("emnist-digits-{split}-{kind}-IDX{rank}-ubyte", True),
    ],
)
def test_a_folder_of_idx_files_is_learnt(name, gzipped, tmp_path, capsys, device):
    write_mnist(tmp_path, name, gzipped)
    (tmp_path / "._train-images-idx3-ubyte").write_text("left by macOS")
    assert accuracy(capsys, "--data", tmp_path, "--epochs", 15, "--device", device) == 100


@pytest.mark.parametrize(
    ("kind", "content", "message"),
    [
        ("images", None, "has no train-images-idx3-ubyte"),
        ("images", b"", "cut short"),
        ("images", b"<!DOCTYPE html>", "magic number"),
        ("images", idx(IMAGES)[:-1], "cut short"),
        ("images", idx(IMAGES) + b"\n", "holds more"),
        ("images", gzip.compress(idx(IMAGES))[:-20], "ended before"),
        ("images", gzip.compress(idx(IMAGES))[:-8] + bytes(8), "CRC"),
        ("images", struct.pack(">4I", 0x803, *[2**32 - 1] * 3), "cut short"),
        ("images", idx(LABELS), "should have 3 axes"),
        ("images", idx(IMAGES[:, :5]), "but test images"),
        ("images", idx(IMAGES * np.float32("nan")), "NaN"),
        ("labels", idx(LABELS[1:]), "191 labels"),
        ("labels", idx(-LABELS.astype(np.int32)), "whole numbers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_gives_one_line_with_the_cause(kind, content, message, tmp_path, capsys):
    (path,) = write_mnist(tmp_path).glob(f"train-{kind}*")
    path.unlink() if content is None else path.write_bytes(content)
    assert main(["demo", "--data", str(tmp_path)]) == 1
    assert re.fullmatch(f"jitloom demo: .*{message}.*\n", capsys.readouterr().err)


def test_bad_options_are_refused(tmp_path, capsys):
    write_mnist(write_mnist(tmp_path), "other-{split}-{kind}-idx{rank}-ubyte")
    for words, message in [
        (["--data", str(tmp_path)], "several sets"),
        (["--data", str(tmp_path / "absent")], "not a folder"),
        (["--device", "abacus"], "no device 'abacus'"),
    ]:
        assert main(["demo", *words]) == 1
        assert message in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        main(["demo", "--epochs", "0"])
