from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from jitloom import transform
from jitloom.dataset import ImageFolder


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def test_every_kind_of_image_becomes_rgb_and_strays_are_skipped(tmp_path):
    colour = Image.new("RGB", (4, 4), (51, 102, 204))
    save(colour, tmp_path / "dog/A.JPG", quality=100)
    save(colour.quantize(), tmp_path / "dog/b.Png", transparency=b"\x80")
    save(colour.convert("RGBA"), tmp_path / "dog/c.png")
    save(colour.convert("CMYK"), tmp_path / "dog/more/ü d.TIFF")
    save(Image.new("L", (4, 4), 51), tmp_path / "cat/grey.bmp")
    save(Image.fromarray(np.full((4, 4), 51 * 257, np.uint16)), tmp_path / "cat/wide.png")
    for stray in ("top.png", ".ipynb_checkpoints/a.png", "__MACOSX/dog/a.png"):
        save(colour, tmp_path / stray)
    for stray in ("dog/._A.JPG", "dog/Thumbs.db", "cat/notes.txt", "cat/png", ".DS_Store"):
        (tmp_path / stray).write_text("not an image")
    (tmp_path / "dog/more/loop").symlink_to(tmp_path)

    data = ImageFolder(str(tmp_path), transform.ToTensor())
    ((images, labels),) = data
    assert (data.class_to_idx, labels.tolist()) == ({"cat": 0, "dog": 1}, [0, 0, 1, 1, 1, 1])
    assert [Path(path).stem for path, _ in data.imgs] == ["grey", "wide", "A", "b", "c", "ü d"]
    assert_allclose(images.numpy()[..., 0, 0], [[0.2] * 3] * 2 + [[0.2, 0.4, 0.8]] * 4, atol=0.01)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kept", [0, 20, 200])
def test_an_unreadable_image_is_named(kept, workers, tmp_path):
    path = tmp_path / "cat/broken.png"
    save(Image.effect_noise((32, 32), 50), path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(OSError, match=r"broken\.png cannot be read"):
        list(ImageFolder(tmp_path).set_attrs(num_workers=workers))


def test_a_folder_without_classes_is_refused(tmp_path):
    save(Image.new("L", (1, 1)), tmp_path / "loose.png")
    with pytest.raises(FileNotFoundError, match="no images in subfolders"):
        ImageFolder(tmp_path)
    with pytest.raises(FileNotFoundError, match="absent"):
        ImageFolder(tmp_path / "absent")
