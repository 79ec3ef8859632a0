from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import ExifTags, Image, ImageOps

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


def only_image(folder, image, name, **options):
    save(image, folder / "class" / name, **options)
    return ImageFolder(folder)[0][0]


@pytest.mark.parametrize("extension", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize(
    ("orientation", "stored"), [(2, np.fliplr), (3, np.flip), (5, np.transpose), (6, np.rot90)]
)
def test_a_photo_comes_upright(extension, orientation, stored, tmp_path):
    upright = np.kron(np.uint8([[0, 50, 100], [150, 200, 250]]), np.ones((8, 8), np.uint8))
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    image = only_image(tmp_path, Image.fromarray(stored(upright)), f"a.{extension}", exif=exif)
    assert_allclose(np.asarray(image)[4::8, 4::8, 0], upright[4::8, 4::8], atol=4)
    assert ImageOps.exif_transpose(image) == image  # a transform of the user's turns it no further


def test_a_photo_with_damaged_exif_is_read(tmp_path):
    image = only_image(tmp_path, Image.new("L", (4, 2)), "a.png", exif=b"Exif\0\0not a TIFF")
    assert image.size == (4, 2)


@pytest.mark.parametrize(
    ("levels", "name"),
    [
        (np.float32([0, 0.2, 1]), "a.tif"),
        (np.float32([0, 51, 255]), "a.tif"),
        (np.int32([0, 51, 255]), "a.tif"),
        *((np.uint16([0, 51 * 257, 65535]), name) for name in ("a.tif", "a.png")),
        (np.array([0, 51 * 257, 65535], ">u2"), "a.tif"),
    ],
)
def test_wide_greys_are_scaled(levels, name, tmp_path):
    image = only_image(tmp_path, Image.fromarray(levels[None]), name)
    assert np.asarray(image)[0, :, 0].tolist() == [0, 51, 255]
    assert_allclose(transform.Gray()(levels[None]), [[[0, 0.2, 1]]])


@pytest.mark.parametrize(
    "levels", [np.int32([0, 60000]), np.int32([-1, 9]), np.float32([0, 1.5]), np.float32([np.nan])]
)
def test_greys_of_an_unknown_range_are_refused(levels, tmp_path):
    with pytest.raises(OSError, match=r"a\.tif .*which level is white"):
        only_image(tmp_path, Image.fromarray(levels[None]), "a.tif")


def test_a_class_without_images_is_named_unless_it_is_allowed(tmp_path):
    save(Image.new("L", (1, 1)), tmp_path / "dog/a.png")
    (tmp_path / "cat").mkdir()
    with pytest.raises(FileNotFoundError, match="classes cat"):
        ImageFolder(tmp_path)
    assert ImageFolder(tmp_path, allow_empty=True)[0][1] == 1


def test_a_photo_that_needs_a_plugin_is_not_dropped(tmp_path):
    save(Image.new("L", (1, 1)), tmp_path / "dog/a.jpg")
    (tmp_path / "dog/a.HEIC").touch()
    assert len(ImageFolder(tmp_path).imgs) == 1
    (tmp_path / "dog/b.HEIC").touch()
    with pytest.raises(OSError, match=r"b\.HEIC .*plugin"):
        ImageFolder(tmp_path)


def test_a_folder_without_classes_is_refused(tmp_path):
    save(Image.new("L", (1, 1)), tmp_path / "loose.png")
    with pytest.raises(FileNotFoundError, match="no images in subfolders"):
        ImageFolder(tmp_path)
    with pytest.raises(FileNotFoundError, match="absent"):
        ImageFolder(tmp_path / "absent")
