"""Behaviour that was read from Jittor 1.3.11, where NumPy and PyTorch do otherwise."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

import jitloom as jt
from jitloom import lr_scheduler, nn, transform
from jitloom.gradfunctional import jvp, vjp


@pytest.fixture(autouse=True)
def _reference():
    with jt.flag_scope(device="reference"):
        yield


def complex_array(rng, *shape):
    return (rng.standard_normal(shape) + 1j * rng.standard_normal(shape)).astype(np.complex64)


def test_pixels_are_truncated_and_three_greys_come_last():
    assert transform.ToPILImage()(jt.full([1, 1, 3], 0.5)).getpixel((0, 0)) == (127,) * 3
    assert transform.ToPILImage()(np.ones((1, 1), np.int16)).mode == "I;16"
    every_level = np.arange(256, dtype=np.uint8).reshape(16, 16, 1).repeat(3, 2)
    assert np.array_equal(transform.to_pil_image(every_level / np.float32(255)), every_level)
    image = Image.new("RGB", (5, 2), (135, 226, 54))
    assert (transform.Gray()(image).shape, transform.Gray(3)(image).shape) == ((1, 2, 5), (2, 5, 3))
    assert transform.adjust_gamma(image, 0.5).getpixel((0, 0)) == (186, 241, 117)
    hue, *others = image.convert("HSV").getpixel((0, 0))
    turned = Image.new("HSV", (1, 1), ((hue - 127) % 256, *others)).convert("RGB")
    assert transform.adjust_hue(image, -0.5).getpixel((0, 0)) == turned.getpixel((0, 0))


def test_a_frozen_module_runs_without_autograd():
    model, x = nn.Sequential(nn.Linear(2, 2), nn.ReLU()), jt.ones(1, 2)
    assert not model[0].requires_grad_(False)(x).requires_grad
    assert not jt.to_static(model)(x).requires_grad
    assert model.requires_grad_(True)(x).requires_grad
    assert (list(model._modules), list(model[0]._parameters)) == (["0", "1"], ["weight", "bias"])


def test_overlapping_windows_add_up_when_unpooled():
    x = jt.zeros(1, 1, 5, 5)
    x[0, 0, 2, 2] = 3
    pooled, indices = nn.MaxPool2d(3, 2, return_indices=True)(x)
    assert nn.MaxUnpool2d(3, 2)(pooled, indices, x.shape).tolist() == (x * 4).tolist()
    assert nn.MaxUnpool2d(3, 2)(pooled, indices).shape == [1, 1, 4, 4]


@pytest.mark.parametrize("shapes", [((2, 3, 3), (2, 3)), ((1, 3, 3), (4, 3)), ((2, 3, 3), (1, 3))])
def test_solve_takes_a_batch_of_vectors(shapes, rng):
    a, b = (rng.standard_normal(shape).astype(np.float32) for shape in shapes)
    assert_allclose(jt.linalg.solve(a, b).numpy(), np.linalg.solve(a, b[..., None])[..., 0], 1e-4)


@pytest.mark.parametrize(
    ("ours", "numpys"), [(jt.matmul, np.matmul), (nn.tensordot, np.tensordot), (nn.kron, np.kron)]
)
def test_products_of_complex_arrays(ours, numpys, rng):
    a, b = complex_array(rng, 2, 3, 3)
    assert_allclose(ours(*map(nn.ComplexNumber, (a, b))).numpy(), numpys(a, b), 1e-4)
    assert_allclose(ours(jt.array(a.real), nn.ComplexNumber(b)).numpy(), numpys(a.real, b), 1e-4)


def test_jacobian_products_of_complex_arrays(rng):
    z, v = complex_array(rng, 2, 3)
    arguments = lambda z: z * z, nn.ComplexNumber(z), nn.ComplexNumber(v)
    assert_allclose([x.numpy() for x in jvp(*arguments)], [z * z, 2 * z * v], 1e-5)
    assert_allclose(vjp(*arguments)[1].numpy(), 2 * z.conj() * v, 1e-5)


def test_fft2_of_stacked_parts(rng):
    parts = nn.ComplexNumber(z := complex_array(rng, 1, 2, 4)).value
    assert_allclose(nn.view_as_complex(nn._fft2(parts, True)).numpy(), np.fft.ifft2(z), atol=1e-6)


def test_a_candidate_condition_sees_the_element_type():
    condition = "std::max((Tx)0, @x(j, 0) - @x(i, xshape1 - 1)) > abs(0.5f)"
    assert jt.candidate(jt.array([[2.0], [1.0], [1.75]]), condition).tolist() == [0, 2]


def test_small_things():
    x = jt.array([-1.0, 2.0])
    assert (x.safe_clip().tolist(), x.safe_clip(0).tolist()) == ([-1, 2], [0, 2])
    assert jt.zeros(0, 3).reshape(0, -1).uncertain_shape == [0, 0]
    assert jt.broadcast_var([1], np.arange(3)).tolist() == [1, 1, 1]
    assert jt.arctan2(y=x, x=x * 0).numpy() == pytest.approx([-np.pi / 2, np.pi / 2])
    assert isinstance(jt.where(x > 0), tuple)
    assert nn.conv_transpose2d(*[jt.ones(1, 1, 1, 1)] * 2, bias=False).item() == 1
    for name in ("resolution", "smallest_subnormal", "nmant", "maxexp", "epsneg", "dtype"):
        assert getattr(jt.finfo(jt.float16), name) == getattr(np.finfo(np.float16), name)


def test_a_schedules_methods_can_be_overridden():
    class Halving(lr_scheduler.StepLR):
        def get_gamma(self):
            return 0.5

    class Rising(lr_scheduler.CosineAnnealingLR):
        def get_lr(self, base_lr, now_lr):
            return now_lr + base_lr

    optimizer = jt.optim.SGD([jt.ones(1)], 1.0)
    for schedule in (Halving(optimizer, 10), Rising(optimizer, 10)):
        schedule.step()
    assert optimizer.lr == 1.5
