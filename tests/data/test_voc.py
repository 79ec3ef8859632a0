import numpy as np
import pytest
from PIL import Image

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


def test_missing_files_are_named(root):
    with pytest.raises(FileNotFoundError, match=r"train\.txt"):
        VOC(root)
    (root / "SegmentationClass/b.png").unlink()
    with pytest.raises(FileNotFoundError, match=r"b\.png"):
        VOC(root, "val")
