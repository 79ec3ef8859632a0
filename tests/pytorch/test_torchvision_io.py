"""The codecs behind `torch.ops.image`."""

import io

import numpy as np
import pytest
from PIL import ExifTags, Image

import jitloom.torch as torch

torch.ops.load_library("torchvision/image.so")
codecs = torch.ops.image
UNCHANGED, GRAY, GRAY_ALPHA, RGB, RGBA = range(5)

pytestmark = pytest.mark.usefixtures("on_reference")


@pytest.fixture
def pixels(rng):
    return rng.integers(256, size=(4, 6, 4), dtype="uint8")


def encoded(image, format, **options):
    file = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(
        file, format, **options
    )
    return torch.tensor(list(file.getvalue()), dtype=torch.uint8)


def assert_holds(tensor, pixels):
    np.testing.assert_array_equal(
        tensor.movedim(-3, -1).numpy(), np.atleast_3d(pixels), strict=True
    )


def test_a_mode_chooses_the_channels(pixels):
    assert_holds(codecs.decode_image(encoded(pixels, "PNG"), UNCHANGED), pixels)
    assert_holds(codecs.decode_png(encoded(pixels, "PNG"), RGB), pixels[..., :3])
    grey = pixels[..., 0]
    assert_holds(codecs.decode_png(encoded(grey, "PNG"), RGB), np.dstack([grey] * 3))
    assert_holds(codecs.decode_png(encoded(grey, "PNG"), GRAY_ALPHA), np.dstack([grey, grey | 255]))
    assert_holds(
        codecs.decode_png(encoded(grey > 99, "PNG"), UNCHANGED), np.uint8(255) * (grey > 99)
    )
    colour = pixels[..., :3]
    assert_holds(codecs.decode_webp(encoded(colour, "WEBP", lossless=True), UNCHANGED), colour)


def test_a_mask_with_a_palette_keeps_its_labels(pixels):
    labels, palette = pixels[..., 0] % 6, pixels[0, :, :3]
    mask = Image.fromarray(labels)
    mask.putpalette(palette.tobytes())
    assert_holds(codecs.decode_image(encoded(mask, "PNG"), UNCHANGED), labels)
    assert_holds(codecs.decode_image(encoded(mask, "PNG"), RGB), palette[labels])


def test_16_bits_are_kept_or_refused(pixels):
    depths = pixels[..., 0].astype("uint16") * 251
    assert_holds(codecs.decode_image(encoded(depths, "PNG"), UNCHANGED), depths)
    with pytest.raises(NotImplementedError, match="16-bit"):
        codecs.decode_image(encoded(depths, "PNG"), RGBA)


def test_a_photo_is_turned_only_on_request(pixels):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    photo = encoded(pixels[..., :3], "JPEG", exif=exif)
    stored = codecs.decode_jpeg(photo, RGB)
    assert stored.shape == (3, 4, 6)
    assert torch.equal(codecs.decode_jpeg(photo, RGB, True), stored.rot90(-1, (1, 2)))
    assert codecs.decode_jpeg(photo, GRAY).shape == (1, 4, 6)


def test_the_frames_of_a_gif_are_stacked(pixels):
    frames = pixels[..., :3], pixels[..., 1:]
    gif = encoded(frames[0], "GIF", save_all=True, append_images=[Image.fromarray(frames[1])])
    assert_holds(codecs.decode_gif(gif), np.stack(frames))


@pytest.mark.parametrize("channels", [1, 3])
def test_images_come_back_from_files(channels, pixels, tmp_path):
    image, path = torch.tensor(pixels[..., :channels]).permute(2, 0, 1), str(tmp_path / "é")
    codecs.write_file(path, codecs.encode_png(image, 6))
    assert torch.equal(codecs.decode_image(codecs.read_file(path), UNCHANGED), image)
    flat = image * 0 + 77
    assert torch.equal(codecs.decode_image(codecs.encode_jpeg(flat, 95), UNCHANGED), flat)


def test_what_cannot_be_read_says_why(pixels, tmp_path):
    png = encoded(pixels, "PNG")
    with pytest.raises(RuntimeError, match="no JPEG file"):
        codecs.decode_jpeg(png, UNCHANGED)
    with pytest.raises(RuntimeError, match="truncated"):
        codecs.decode_image(png[:80], UNCHANGED)
    with pytest.raises(RuntimeError, match="row of uint8"):
        codecs.decode_image(png.float(), UNCHANGED)
    with pytest.raises(RuntimeError, match=r"missing\.png"):
        codecs.read_file(str(tmp_path / "missing.png"))
    with pytest.raises(RuntimeError, match="1 or 3"):
        codecs.encode_png(torch.tensor(pixels), 6)
