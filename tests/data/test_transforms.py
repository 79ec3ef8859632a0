import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import jitloom as jt
from jitloom import transform as t

PIXELS = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
IMAGE = Image.fromarray(PIXELS)
SCALED = PIXELS.transpose(2, 0, 1) / 255
LUMA = PIXELS @ [0.299, 0.587, 0.114]


@pytest.fixture(autouse=True)
def _seeded_python():
    jt.set_global_seed(0)


@pytest.mark.parametrize("source", [IMAGE, PIXELS, SCALED], ids=["image", "bytes", "floats"])
@pytest.mark.parametrize(
    ("transform", "wanted"),
    [
        (t.CenterCrop((2, 4)), PIXELS[2:4, 2:6]),
        (t.CenterCrop(8), np.pad(PIXELS, ((1, 1), (0, 0), (0, 0)))),
        (t.CenterCrop(3), PIXELS[2:5, 2:5]),
        (t.Crop(1, 2, 3, 4), PIXELS[1:4, 2:6]),
        (t.Resize((12, 8), Image.NEAREST), PIXELS.repeat(2, axis=0)),
        (t.RandomHorizontalFlip(1), PIXELS[:, ::-1]),
        (t.RandomHorizontalFlip(0), PIXELS),
        (t.RandomVerticalFlip(1), PIXELS[::-1]),
        (t.RandomRotation((90, 90), expand=True), np.rot90(PIXELS)),
        (t.RandomCropAndResize(6, scale=(2, 2), ratio=(1, 1)), PIXELS[:, 1:7]),
        (t.ColorJitter(), PIXELS),
        (t.RandomApply([t.hflip, t.Lambda(t.vflip)], p=1), PIXELS[::-1, ::-1]),
    ],
)
def test_pixels_go_where_they_should(transform, wanted, source):
    assert_array_equal(transform(source), wanted)


def test_one_number_is_a_square_for_the_class_and_the_short_side_for_the_function():
    assert (t.Resize(3)(IMAGE).size, t.resize(IMAGE, 3).size) == ((3, 3), (4, 3))
    assert t.RandomCropAndResize(5)(IMAGE).size == (5, 5)


def test_five_and_ten_crops():
    crops = t.TenCrop(2)(IMAGE)
    for number, (top, left) in enumerate([(0, 0), (0, 6), (4, 0), (4, 6), (2, 3)]):
        assert_array_equal(crops[number], PIXELS[top : top + 2, left : left + 2])
        assert_array_equal(crops[5 + number], PIXELS[:, ::-1][top : top + 2, left : left + 2])
    assert t.to_tensor(crops).shape == (10, 3, 2, 2)


def test_random_transforms_reach_every_outcome():
    crops = {t.RandomCrop((5, 7))(IMAGE).tobytes() for _ in range(50)}
    assert crops == {PIXELS[y : y + 5, x : x + 7].tobytes() for y in (0, 1) for x in (0, 1)}
    steps = [lambda x: x + 1, lambda x: x * 10]
    assert {t.RandomChoice(steps)(1) for _ in range(30)} == {2, 10}
    assert {t.RandomOrder(steps)(1) for _ in range(30)} == {20, 11}
    assert 60 < sum(t.RandomApply(steps[:1], 0.2)(0) for _ in range(500)) < 140


def test_a_random_part_has_the_asked_area_and_proportions():
    ramps = np.dstack([*np.indices((100, 100)), np.zeros((100, 100))]).astype(np.uint8)
    cut = t.RandomCropAndResize(100, (0.2, 0.3), (2, 3), Image.NEAREST)
    for _ in range(20):
        height, width, _ = np.ptp(np.asarray(cut(ramps), int), axis=(0, 1)) + 1
        assert 1900 < height * width < 3100
        assert 1.9 < width / height < 3.1


def test_conversions_give_channel_first_floats():
    mean, std = np.array([0.1, 0.2, 0.3]), np.array([0.5, 1, 2])
    normalised = (SCALED - mean[:, None, None]) / std[:, None, None]
    for got, want, tolerance in [
        (t.ToTensor()(IMAGE), SCALED, 1e-6),
        (t.to_tensor(PIXELS[..., 0]), SCALED[:1], 1e-6),
        (t.to_tensor(Image.fromarray(LUMA > 128)), [LUMA > 128], 0),
        (t.ImageNormalize(mean, std)(IMAGE), normalised, 1e-6),
        (t.Compose([t.ToTensor(), t.ImageNormalize([0.5], 0.5)])(IMAGE), SCALED * 2 - 1, 1e-6),
        (t.Gray()(IMAGE), [LUMA / 255], 0.003),
        (t.Gray(3)(IMAGE), np.dstack([LUMA / 255] * 3), 0.003),
        (t.Compose([t.Gray(), t.hflip, t.ToTensor()])(IMAGE), [LUMA[:, ::-1] / 255], 0.003),
    ]:
        assert (got.dtype, got.shape) == (np.float32, np.shape(want))
        assert_allclose(got, want, atol=tolerance)


def test_vars_pass_through(device):
    x = jt.array(SCALED)
    assert t.to_tensor(x) is x
    assert_allclose(t.image_normalize(x, [0.5], [2]).numpy(), SCALED / 2 - 0.25, atol=1e-6)
    assert_array_equal(t.ToPILImage()(x), PIXELS)


def test_compose_carries_several_arguments():
    assert t.Compose([lambda a, b: (b, a + b)] * 3)(1, 1) == (3, 5)


@pytest.mark.parametrize(
    ("transform", "wanted"),
    [
        (t.ColorJitter(brightness=(0.5, 0.5)), PIXELS / 2),
        (t.ColorJitter(contrast=(0.5, 0.5)), (PIXELS + LUMA.mean()) / 2),
        (t.ColorJitter(saturation=(0.5, 0.5)), (PIXELS + LUMA[..., None]) / 2),
        (t.RandomGray(1), np.dstack([LUMA] * 3)),
        (lambda image: t.adjust_gamma(image, 2, gain=0.5), (PIXELS / 255) ** 2 * 127.5),
    ],
)
def test_colours_follow_their_formulas(transform, wanted):
    assert_allclose(transform(IMAGE), wanted, atol=1.3)


def test_a_third_of_a_turn_of_hue_rotates_the_channels_and_keeps_alpha():
    # Jittor's wheel has 256 steps where Pillow's has 255, and one step moves a channel by up to 6.
    assert_allclose(t.ColorJitter(hue=(1 / 3, 1 / 3))(IMAGE), np.roll(PIXELS, 1, 2), atol=8 + 6)
    turned = t.adjust_hue(Image.new("RGBA", (1, 1), (255, 0, 0, 9)), -1 / 3)
    assert_allclose(turned.getpixel((0, 0)), (0, 0, 255, 9), atol=8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: t.Resize((1, 2, 3)), "A size is"),
        (lambda: t.CenterCrop(0), "A size is"),
        (lambda: t.RandomCrop(7)(IMAGE), r"\(7, 7\) out of \(6, 8\)"),
        (lambda: t.RandomCropAndResize(4, scale=(1, 0.5)), "scale"),
        (lambda: t.RandomHorizontalFlip(2), "needs p"),
        (lambda: t.RandomRotation(-5), "degrees"),
        (lambda: t.ColorJitter(hue=0.6), "hue"),
        (lambda: t.ColorJitter(brightness=-1), "brightness"),
        (lambda: t.Gray(2)(IMAGE), "1 or 3"),
        (lambda: t.Compose([t.ToTensor]), "takes transforms"),
        (lambda: t.ToTensor()("cat.png"), "got a str"),
        (lambda: t.hflip(np.zeros((5, 5, 5))), "not an image"),
        (lambda: t.hflip(PIXELS.astype(float)), r"\[0, 1\]"),
        (lambda: t.to_pil_image(PIXELS, "RGBA"), "mode 'RGBA'"),
        (lambda: t.image_normalize(IMAGE, 0, [1, 0, 1]), "zero"),
        (lambda: t.image_normalize(PIXELS, [0] * 3, [1] * 3), "channels must come first"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
