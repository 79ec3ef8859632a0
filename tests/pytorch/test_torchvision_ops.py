"""The ops behind `torch.ops.torchvision`, against their definitions as loops in PyTorch."""

import itertools
import math

import numpy as np
import pytest

import jitloom.torch as ours

torch = pytest.importorskip("torch")
ours.ops.load_library("torchvision/_C.so")
ops = ours.ops.torchvision

# Inside, across the edges, wholly outside, and smaller than a pixel.
REGIONS = np.float32(
    [[0, 1, 2, 9, 11], [1, -4.5, -3, 20, 7.4], [1, 30, 30, 40, 44], [0, 5.2, 5.1, 5.6, 5.9]]
)
BINS = list(itertools.product(range(3), range(2)))


def assert_agrees(op, reference, rng, *shapes):
    arrays = [rng.standard_normal(shape, "float32") for shape in shapes]
    results = []
    for library, function in (ours, op), (torch, reference):
        inputs = [library.tensor(x, requires_grad=True) for x in arrays]
        y = function(*inputs)
        (y * library.arange(y.numel()).view(y.shape).cos()).sum().backward()
        results.append([y.detach().numpy(), *(x.grad.numpy() for x in inputs)])
    for found, expected in zip(*results, strict=True):
        np.testing.assert_allclose(found, expected, 1e-4, 1e-5, strict=True)


def bilinear(image, y, x):
    """All the channels at one point, among zeros."""
    down = (1 - (torch.arange(image.shape[1]).float() - y).abs()).relu()
    across = (1 - (torch.arange(image.shape[2]).float() - x).abs()).relu()
    return image @ across @ down


def roi_align(x, ratio, aligned):
    height, width = x.shape[2:]
    y = x.new_zeros(len(REGIONS), x.shape[1], 3, 2)
    for k, (n, *box) in enumerate(REGIONS.tolist()):
        left, top, right, bottom = (side / 2 - aligned / 2 for side in box)
        tall, wide = max(bottom - top, 1 - aligned) / 3, max(right - left, 1 - aligned) / 2
        rows, columns = ratio or math.ceil(tall), ratio or math.ceil(wide)
        for (i, j), s, t in itertools.product(BINS, range(rows), range(columns)):
            a, b = top + (i + (s + 0.5) / rows) * tall, left + (j + (t + 0.5) / columns) * wide
            if -1 <= a <= height and -1 <= b <= width:
                point = min(max(a, 0), height - 1), min(max(b, 0), width - 1)
                y[k, :, i, j] += bilinear(x[int(n)], *point) / (rows * columns)
    return y


@pytest.mark.parametrize(("ratio", "aligned"), [(0, False), (0, True), (2, False)])
def test_roi_align(ratio, aligned, rng, device):
    def op(x):
        return ops.roi_align(x, ours.tensor(REGIONS), 0.5, 3, 2, ratio, aligned)

    assert_agrees(op, lambda x: roi_align(x, ratio, aligned), rng, (2, 3, 7, 8))


def test_ps_roi_align_gives_each_bin_its_channels(rng, on_reference):
    def op(x):
        return ops.ps_roi_align(x, ours.tensor(REGIONS), 0.5, 3, 2, 2)[0]

    def reference(x):
        return torch.einsum("kcijij->kcij", roi_align(x, 2, True).unflatten(1, (2, 3, 2)))

    assert_agrees(op, reference, rng, (2, 12, 7, 8))


def roi_pool(x, reduction, inclusive):
    def pixels(start, end, number, count):
        size = max(end - start + inclusive, 1) / count
        edges = math.floor(number * size), math.ceil((number + 1) * size)
        return slice(*(max(start + edge, 0) for edge in edges))

    y = x.new_zeros(len(REGIONS), x.shape[1], 3, 2)
    for (k, (n, *box)), (i, j) in itertools.product(enumerate(REGIONS.tolist()), BINS):
        left, top, right, bottom = (int(side / 2 + math.copysign(0.5, side)) for side in box)
        window = x[int(n), :, pixels(top, bottom, i, 3), pixels(left, right, j, 2)]
        if window.numel():
            y[k, :, i, j] = reduction(window, (1, 2))
    return y


def test_roi_pool(rng, device):
    def op(x):
        return ops.roi_pool(x, ours.tensor(REGIONS), 0.5, 3, 2)[0]

    assert_agrees(op, lambda x: roi_pool(x, torch.amax, True), rng, (2, 3, 7, 8))


def test_ps_roi_pool_averages_short_of_the_last_row_and_column(rng, device):
    def op(x):
        return ops.ps_roi_pool(x, ours.tensor(REGIONS), 0.5, 3, 2)[0]

    def reference(x):
        means = roi_pool(x[..., :-1, :-1], torch.mean, False)
        return torch.einsum("kcijij->kcij", means.unflatten(1, (2, 3, 2)))

    assert_agrees(op, reference, rng, (2, 12, 7, 8))


def test_rotated_iou_is_the_share_of_points_in_both_boxes(rng, device):
    boxes = rng.uniform([-2, -2, 1, 1, -180], [2, 2, 5, 5, 180], (9, 5))
    # Edges that coincide, one box within another, one that only touches, and one with no area.
    upright = [0, 0, 4, 2, 0], [0, 0, 2, 4, 90], [1, 0, 2, 2, 0], [3, 0, 2, 2, 0], [0, 0, 0, 2, 0]
    boxes = np.float32([*upright, *boxes])
    x, y = np.mgrid[-6:6:0.025, -6:6:0.025].reshape(2, -1) + 0.0125
    cx, cy, width, height, degrees = boxes.T[..., None]
    turned = (x - cx + 1j * (y - cy)) * np.exp(1j * np.radians(degrees))
    inside = np.float32((abs(turned.real) < width / 2) & (abs(turned.imag) < height / 2))
    shared, areas = inside @ inside.T, inside.sum(1)
    expected = shared / np.maximum(areas[:, None] + areas - shared, 1)
    found = ops.box_iou_rotated(ours.tensor(boxes), ours.tensor(boxes)).numpy()
    np.testing.assert_allclose(found, expected, atol=2e-3, strict=True)
    np.testing.assert_allclose(found[0, :5], [1, 1, 0.5, 0, 0], 1e-6)


def test_deform_conv2d(rng, device):
    """With two groups of weights and three of offsets."""

    def op(*tensors):
        return ops.deform_conv2d(*tensors, 2, 1, 1, 0, 2, 1, 2, 3, True)

    def reference(x, weight, offset, mask, bias):
        columns = x.new_zeros(6, 2, 2, 3, 2)
        for g, ky, kx, (i, j) in itertools.product(range(3), range(2), range(2), BINS):
            tap, channels = 4 * g + 2 * ky + kx, slice(2 * g, 2 * g + 2)
            dy, dx = offset[0, 2 * tap : 2 * tap + 2, i, j]
            sample = bilinear(x[0, channels], 2 * i - 1 + 2 * ky + dy, j + kx + dx)
            columns[channels, ky, kx, i, j] = sample * mask[0, tap, i, j]
        y = weight.view(2, 2, 12) @ columns.view(2, 12, 6)
        return y.view(1, 4, 3, 2) + bias.view(4, 1, 1)

    assert_agrees(
        op, reference, rng, (1, 6, 5, 3), (4, 3, 2, 2), (1, 24, 3, 2), (1, 12, 3, 2), (4,)
    )


def test_nms_is_greedy_and_keeps_a_box_at_the_limit(on_reference):
    boxes = ours.tensor([[0.0, 0, 4, 1], [1, 0, 5, 1], [2, 0, 6, 1], [2, 0, 4, 1], [9, 9, 9, 9]])
    scores = ours.tensor([0.9, 0.8, 0.7, 0.7, 1.0])
    assert ops.nms(boxes, scores, 0.5).tolist() == [4, 0, 2, 3]
    assert ops.nms(boxes, scores, 0.4).tolist() == [4, 0, 2]
    nothing = ops.nms(boxes[:0], scores[:0], 0.5)
    assert (nothing.shape, nothing.dtype) == ((0,), ours.int64)


def test_nms_of_many_blocks_is_that_of_a_loop(rng, on_reference):
    corners, scores, kept = rng.uniform(0, 30, (150, 2)), rng.permutation(150) / 150, []
    for n in np.argsort(-scores):  # all are squares of side 10
        shared = (10 - abs(corners[kept] - corners[n])).clip(0).prod(1)
        kept += [n] * bool((shared / (200 - shared) <= 0.4).all())
    boxes = ours.tensor(np.hstack([corners, corners + 10]))
    assert ops.nms(boxes, ours.tensor(scores), 0.4).tolist() == kept


def test_many_channels_are_pooled_as_few_are(rng, device):
    x, regions = ours.tensor(rng.standard_normal((2, 18, 4, 4), "f")), ours.tensor(REGIONS)

    def pooled(x):
        aligned = ops.roi_align(x, regions, 0.3, 3, 2, 2, True)
        return ours.stack([aligned, ops.roi_pool(x, regions, 0.3, 3, 2)[0]])

    np.testing.assert_allclose(pooled(x)[:, :, 15:].numpy(), pooled(x[:, 15:]).numpy(), atol=1e-6)


def test_no_regions_give_no_rows(on_reference):
    x, none = ours.ones(1, 3, 4, 4), ours.ones(0, 5)
    assert ops.roi_align(x, none, 1.0, 2, 2, -1, False).shape == (0, 3, 2, 2)
    assert ops.roi_pool(x, none, 1.0, 2, 2)[0].shape == (0, 3, 2, 2)


def test_bad_operands_are_named(on_reference):
    x, regions = ours.ones(1, 3, 4, 4), ours.tensor(REGIONS)
    with pytest.raises(IndexError, match="image"):
        ops.roi_align(x, regions, 1.0, 2, 2, 2, False).tolist()
    with pytest.raises(RuntimeError, match=r"rows \[image, x1"):
        ops.roi_pool(x, regions[:, 1:], 1.0, 2, 2)
    with pytest.raises(RuntimeError, match="one floating dtype"):
        ops.roi_align(x, regions.double(), 1.0, 2, 2, 2, False)
    with pytest.raises(RuntimeError, match=r"boxes \[n, 4\]"):
        ops.nms(regions, regions[:, 0], 0.5)
    with pytest.raises(RuntimeError, match=r"offsets of shape \[1, 2, 4, 4\]"):
        ops.deform_conv2d(x, ours.ones(1, 3, 1, 1), x, x, None, 1, 1, 0, 0, 1, 1, 1, 1, False)
    with pytest.raises(RuntimeError, match="3 channels among 4 bins"):
        ops.ps_roi_pool(x, regions[:1], 1.0, 2, 2)
    with pytest.raises(RuntimeError, match=r"rows \[cx, cy"):
        ops.box_iou_rotated(regions, regions[:, 1:])
    with pytest.raises(NotImplementedError, match="qnms"):
        ops.qnms(regions[:, 1:], regions[:, 0], 0.5)
