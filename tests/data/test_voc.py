import numpy as np
import pytest
from PIL import ExifTags, Image

from jitloom.dataset import VOC


@pytest.fixture
def root(tmp_path):
    for folder in ("JPEGImages", "SegmentationClass", "ImageSets/Segmentation"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "ImageSets/Segmentation/val.txt").write_text("a\nb\n\n")
    for name in "ab":
        Image.new("L", (6, 4), 90).save(tmp_path / f"JPEGImages/{name}.jpg")
        classes = Image.fromarray(np.array([[0, 20], [255, 3]], np.uint8))
        classes.save(tmp_path / f"SegmentationClass/{name}.png")
    return tmp_path


def test_images_are_resized_and_classes_never_blended(root):
    ((images, classes),) = VOC(root, "val").set_attrs(keep_numpy_array=True)
    assert (images.shape, classes.shape) == ((2, 3, 513, 513), (2, 513, 513))
    assert (np.unique(images).tolist(), np.unique(classes).tolist()) == ([90], [0, 3, 20, 255])


def test_lists_and_names_as_people_save_them(root):
    for folder, old, new in (("JPEGImages", "jpg", "JPEG"), ("SegmentationClass", "png", "PNG")):
        (root / folder / f"b.{old}").rename(root / folder / f"cafe\u0301 (1.5).{new}")
    listing = root / "ImageSets/Segmentation/val.txt"
    listing.write_bytes("\ufeffa \r\n\r\n café (1.5)".encode())
    assert [classes.max() for _, classes in map(VOC(root, "val").__getitem__, (0, 1))] == [255] * 2
    listing.write_text("a", "utf-16")
    with pytest.raises(ValueError, match=r"val\.txt must be saved as UTF-8"):
        VOC(root, "val")


def corners(root):
    return VOC(root, "val")[0][1][::512, ::512].ravel().tolist()


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "LA", "I;16"])
def test_a_mask_of_any_mode_gives_its_classes(mode, root):
    with Image.open(path := root / "SegmentationClass/a.png") as mask:
        mask.convert(mode).save(path)
    assert corners(root) == [0, 20, 255, 3]
    assert VOC(root, "val")[0][1].dtype == np.uint8


def test_a_mask_in_colours(root):
    colours = np.uint8([[(128, 128, 128), (0, 64, 128)], [(224, 224, 192), (192, 128, 128)]])
    Image.fromarray(colours).save(path := root / "SegmentationClass/a.png")
    assert corners(root) == [7, 20, 255, 15]
    Image.new("RGB", (2, 2), (255, 0, 0)).save(path)
    with pytest.raises(OSError, match=r"a\.png .*#ff0000 is no class"):
        corners(root)


@pytest.mark.parametrize("is_mask_upright", [True, False])
def test_a_turned_photo_matches_its_mask(is_mask_upright, root):
    stored = np.kron(np.uint8([[0, 0, 200], [0, 0, 0]]), np.ones((8, 8), np.uint8))
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 8
    Image.fromarray(stored).save(root / "JPEGImages/a.jpg", exif=exif)
    mask = np.rot90(stored) if is_mask_upright else stored
    Image.fromarray(mask // 200).save(root / "SegmentationClass/a.png")
    image, classes = VOC(root, "val")[0]
    assert ((image[0] > 100) == classes).mean() > 0.98


def test_missing_files_are_named(root):
    with pytest.raises(FileNotFoundError, match=r"train\.txt"):
        VOC(root)
    (root / "SegmentationClass/b.png").unlink()
    with pytest.raises(FileNotFoundError, match=r"b\.png"):
        VOC(root, "val")
