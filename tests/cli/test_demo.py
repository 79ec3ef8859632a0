import gzip
import re
import struct

import numpy as np
import pytest
from data_files import bars, idx, write_mnist
from PIL import Image, ImageColor

from jitloom.cli import _demo_plot, main
from jitloom.cli._demo import Images

IMAGES, LABELS = bars(192)


def accuracy(capsys, *words):
    assert main(["demo", *map(str, words)]) == 0
    return float(re.search(r"\ntest accuracy: (\d+\.\d)%\n\Z", capsys.readouterr().out)[1])


def test_the_default_run_learns_the_digits_and_plots_them(capsys, device, tmp_path):
    assert accuracy(capsys, "--device", device, "--plot", tmp_path / "run.png") >= 97
    rows, columns = pixels_of(tmp_path / "run.png", _demo_plot.CURVE)
    assert rows[columns.argmax()] > rows[columns.argmin()] + 100  # the curve falls


def pixels_of(path, colour):
    with Image.open(path) as picture:
        distance = abs(np.asarray(picture).astype(int) - ImageColor.getrgb(colour)).max(2)
    return np.nonzero(distance < 40)


@pytest.mark.parametrize("losses", [[1.0], [0.0, 0.0], [np.nan], [2.0, np.inf, 1.0]])
def test_any_run_is_plotted_and_only_wrong_guesses_are_red(losses, tmp_path):
    test = Images(IMAGES[:3, :2], LABELS[:3], 255)
    for error in (0, 1):
        _demo_plot.plot(tmp_path / "run.png", losses, test, LABELS[:3] + error)
        assert bool(len(pixels_of(tmp_path / "run.png", _demo_plot.WRONG)[0])) == bool(error)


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
        (["--plot", str(tmp_path / "run.txt")], "try .png"),
        (["--plot", str(tmp_path / "absent" / "run.png")], "cannot be written"),
        (["--device", "abacus"], "no device 'abacus'"),
    ]:
        assert main(["demo", *words]) == 1
        assert message in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        main(["demo", "--epochs", "0"])
