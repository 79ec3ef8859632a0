import numpy as np
import pytest
from array_cases import REFUSED, assert_all_equal
from numpy.testing import assert_array_equal
from PIL import Image

import jitloom as jt


def test_a_grid_pads_around_images_and_fills_its_last_row(device):
    images = jt.array([[[[1.0, 2]]], [[[3, 4]]], [[[5, 9]]]])
    want = [[7] * 7, [7, 1, 2, 7, 3, 4, 7], [7] * 7, [7, 5, 9, 7, 7, 7, 7], [7] * 7]
    eighths = np.array([0, 1, 2, 3, 4, 8]) / 8
    assert_all_equal(
        [
            (jt.make_grid(images, 2, 1, pad_value=7), [want]),
            (jt.make_grid(list(images), padding=0, normalize=True), [[eighths]]),
            (jt.make_grid(images, padding=0, normalize=True, scale_each=True), [[[0, 1] * 3]]),
            (jt.make_grid(images[1], normalize=True, range=(0, 2)), [[[1, 1]]]),
        ]
    )


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_a_saved_image_has_the_nearest_pixels(channels, tmp_path, device, rng):
    pixels = rng.integers(0, 256, (channels, 4, 5))
    values = (pixels + rng.uniform(-0.4, 0.4, pixels.shape)) / 255
    pixels[:, 0, :2], values[:, 0, :2] = [0, 255], [-3, 3]
    jt.save_image(jt.array(values[None]), tmp_path / "image.png")
    with Image.open(tmp_path / "image.png") as image:
        assert_array_equal(np.atleast_3d(image), pixels.transpose(1, 2, 0))


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [((4,), {}, "expects images"), ((2, 4, 4), {}, "channels"), ((4, 4), {"nrow": 0}, "nrow=0")],
)
def test_bad_arguments(shape, options, message, tmp_path):
    with pytest.raises(REFUSED, match=message):
        jt.save_image(jt.zeros(shape), tmp_path / "image.png", **options)
    assert not list(tmp_path.iterdir())
