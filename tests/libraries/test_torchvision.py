import struct
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import datasets, io, models, ops, transforms, tv_tensors, utils
from torchvision.models import detection
from torchvision.transforms import v2

BOXES = [[1.0, 2, 10, 12], [5, 5, 20, 15]]


@pytest.fixture
def pixels(rng):
    return rng.integers(256, size=(17, 23, 3), dtype="uint8")


@pytest.fixture
def sample(pixels):
    image = v2.functional.to_image(pixels)
    return {
        "image": image,
        "boxes": tv_tensors.BoundingBoxes(BOXES, format="XYXY", canvas_size=(17, 23)),
        "masks": tv_tensors.Mask(image[:2] // 128),
        "labels": torch.tensor([1, 2]),
    }


def test_an_image_folder_through_the_first_transforms(pytorch, pixels):
    for number in range(3):
        Path(f"{number % 2}").mkdir(exist_ok=True)
        Image.fromarray(pixels + number).save(f"{number % 2}/{number}.png")
    steps = [transforms.Resize(12), transforms.CenterCrop(8), transforms.ToTensor()]
    steps += [transforms.Normalize([0.5] * 3, [0.25] * 3), transforms.RandomHorizontalFlip(1)]
    folder = datasets.ImageFolder(".", transforms.Compose(steps))
    ((images, labels),) = DataLoader(folder, 3, num_workers=1)
    pytorch.check([labels, utils.make_grid(images, normalize=True)])


def test_mnist(pytorch, rng):
    (raw := Path("MNIST/raw")).mkdir(parents=True)
    for part in "train", "t10k":
        images = struct.pack(">4i", 2051, 2, 28, 28) + rng.bytes(2 * 28 * 28)
        (raw / f"{part}-images-idx3-ubyte").write_bytes(images)
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2i2b", 2049, 2, 7, 3))
    pytorch.check(list(DataLoader(datasets.MNIST(".", transform=transforms.ToTensor()), 2)))


def test_boxes_and_masks_follow_the_image(pytorch, sample):
    steps = [v2.Resize((12, 30)), v2.RandomHorizontalFlip(1), v2.Pad([1, 2])]
    steps += [v2.ToDtype({tv_tensors.Image: torch.float32, "others": None}, scale=True)]
    steps += [v2.RandomRotation((30, 30), v2.InterpolationMode.BILINEAR), v2.CenterCrop(12)]
    result = v2.Compose([*steps, v2.SanitizeBoundingBoxes(), v2.ConvertBoundingBoxFormat("XYWH")])(
        sample
    )
    pytorch.check(
        [result, [type(x).__name__ for x in result.values()], result["boxes"].canvas_size]
    )


@pytest.mark.parametrize(
    "transform",
    [v2.AugMix(), v2.RandomErasing(1), v2.RandomResizedCrop(8), transforms.ColorJitter(0.3, 0.3)],
    ids=lambda each: type(each).__name__,
)
def test_a_random_augmentation_changes_the_pixels(transform, pytorch, sample):
    result = transform(sample["image"])
    assert not torch.equal(result, sample["image"])
    pytorch.check([type(result).__name__, str(result.dtype), tuple(result.shape)])


def test_a_resnet_trains(pytorch, rng):
    model = pytorch.copy_weights(models.ResNet(models.resnet.BasicBlock, [1] * 4, 2))
    logits = model(torch.tensor(rng.standard_normal((4, 3, 40, 40), "float32")))
    torch.nn.functional.cross_entropy(logits, torch.tensor([0, 1, 1, 0])).backward()
    pytorch.check([logits, model.fc.weight.grad, model.bn1.running_var], 1e-3, 1e-4)


# On PyTorch's CPU build torchvision's binary does not load. tests/pytorch checks these ops' values.


@pytest.mark.jitloom_only
def test_io(pixels):
    image = torch.tensor(pixels).permute(2, 0, 1)
    io.write_png(image, "a.png")
    assert torch.equal(io.decode_image("a.png"), image)
    assert io.decode_jpeg(io.encode_jpeg(image), "GRAY").shape == (1, 17, 23)


@pytest.mark.jitloom_only
def test_ops(rng):
    x, boxes = torch.tensor(rng.standard_normal((1, 2, 6, 6), "float32")), torch.tensor(BOXES)
    assert ops.nms(boxes, torch.tensor([0.1, 0.2]), 0.1).tolist() == [1]
    whole, pools = [torch.tensor([[0.0, 0, 6, 6]])], torch.nn.functional
    torch.testing.assert_close(ops.roi_pool(x, [whole[0] * 5 / 6], 2), pools.max_pool2d(x, 3))
    torch.testing.assert_close(ops.roi_align(x, whole, 2, aligned=True), pools.avg_pool2d(x, 3))
    corner = x[:, :1, :5, :5].mean((2, 3), keepdim=True)
    torch.testing.assert_close(ops.ps_roi_pool(x, whole, 1)[:, :1], corner)
    # Half of the first, which points up and to the right from the same corner.
    slanted = torch.tensor([[0.0, 0, 4, 1, 30], [0, 0, 2, 1, 30]])
    assert ops.box_iou(slanted[:1], slanted[1:], "xywhr").item() == pytest.approx(0.5, 1e-5)
    with torch.autocast("cpu"):
        assert ops.roi_align(x.bfloat16(), whole, 2).dtype == torch.bfloat16
    layer = ops.DeformConv2d(2, 3, 3)
    expected = torch.nn.functional.conv2d(x, layer.weight, layer.bias)
    torch.testing.assert_close(layer(x, torch.zeros(1, 18, 4, 4)), expected)


@pytest.mark.jitloom_only
def test_a_mask_rcnn_has_gradients_and_detects(sample):
    backbone = torch.nn.Conv2d(3, 4, 4, 4)
    backbone.out_channels = 4
    model = detection.MaskRCNN(
        backbone,
        min_size=32,
        rpn_anchor_generator=detection.rpn.AnchorGenerator(((16,),), ((1.0,),)),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(1024, 3),
        box_detections_per_img=2,
        mask_head=torch.nn.Identity(),
        mask_predictor=torch.nn.Conv2d(4, 3, 1),
    )
    images = [sample.pop("image") / 255]
    losses = model(images, [sample])
    sum(losses.values()).backward()
    assert losses["loss_classifier"].item() == pytest.approx(1.1, abs=0.2)  # of 3 even classes
    assert 0 < backbone.weight.grad.norm() < 100
    with torch.no_grad():
        (found,) = model.eval()(images)
    assert found["masks"].shape == (2, 1, 17, 23)
    assert ops.box_area(found["boxes"]).min() > 0
