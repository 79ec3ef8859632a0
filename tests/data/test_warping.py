import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from jitloom.transform import ColorJitter, RandomAffine, RandomPerspective


@pytest.fixture
def pixels(rng):
    random.seed(1)
    return rng.integers(1, 256, (8, 8, 3), np.uint8)


def warped(transform, pixels):
    return np.array(transform(Image.fromarray(pixels)))


def test_turning_and_scaling_are_about_the_centre(pixels):
    assert_array_equal(warped(RandomAffine((90, 90)), pixels), np.rot90(pixels, -1))
    doubled = pixels[2:6, 2:6].repeat(2, 0).repeat(2, 1)
    assert_array_equal(warped(RandomAffine(0, scale=(2, 2)), pixels), doubled)


def test_shearing_slides_rows_or_columns(pixels):
    odd = pixels[:7, :7]
    across = warped(RandomAffine(0, shear=(45, 45)), odd)
    down = warped(RandomAffine(0, shear=(0, 0, 45, 45)), odd)
    assert_array_equal(across[5, :5], odd[5, 2:])
    assert_array_equal(down[:5, 5], odd[2:, 5])


def test_shifts_stay_within_their_limits_and_are_filled(pixels):
    shift, widths = RandomAffine(0, (0.25, 0), fillcolor=9), set()
    for _ in range(40):
        widths.add((warped(shift, pixels) == 9).all((0, 2)).sum())
    assert widths == {0, 1, 2}


def test_perspective_takes_the_corners_where_it_says(pixels):
    image = np.zeros((60, 80), np.uint8) + 255
    random.random()  # the transform first draws whether to act
    _, corners = RandomPerspective.get_params(80, 60, 0.6)
    random.seed(1)
    result = warped(RandomPerspective(0.6, p=1, interpolation=Image.NEAREST), image)
    x, y = np.array(corners).T
    area = abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2
    assert area < 0.8 * image.size
    assert (result > 0).sum() == pytest.approx(area, rel=0.05)
    assert_array_equal(warped(RandomPerspective(p=0), pixels), pixels)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: RandomAffine(-1), "degrees"),
        (lambda: RandomAffine(0, translate=(2, 0)), "translate"),
        (lambda: RandomAffine(0, scale=(0, 1)), "scale"),
        (lambda: RandomAffine(0, shear=(1, 2, 3)), "shear"),
        (lambda: RandomPerspective(2), "distortion_scale"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_ranges_may_be_arrays(pixels):
    def drawn(form):
        random.seed(2)
        ranges = map(form, [(0, 90), (0.1, 0.2), (0.5, 2), (0, 10, 5, 20)])
        jittered = warped(ColorJitter(form((0.5, 1.5))), pixels)
        return warped(RandomAffine(*ranges), jittered)

    assert_array_equal(drawn(np.array), drawn(tuple))
