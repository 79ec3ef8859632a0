import kornia
import torch
from kornia import augmentation


def test_colours_filters_and_warps_with_gradients(pytorch, rng):
    images = torch.tensor(rng.random((2, 3, 12, 16)), dtype=torch.float32, requires_grad=True)
    corners = torch.tensor([[[0.0, 0], [15, 0], [15, 11], [0, 11]]]).expand(2, 4, 2)
    moved = corners + torch.tensor(rng.uniform(-2, 2, (2, 4, 2)), dtype=torch.float32)
    homography = kornia.geometry.get_perspective_transform(corners, moved)
    blurred = kornia.filters.gaussian_blur2d(images, (3, 5), (1.0, 1.5))
    results = [
        kornia.geometry.warp_perspective(blurred, homography, (8, 8)),
        kornia.filters.sobel(kornia.color.rgb_to_grayscale(images)),
        kornia.color.rgb_to_hsv(images),
        kornia.morphology.dilation(images, torch.ones(3, 3)),
        kornia.losses.ssim_loss(images, blurred, 5),
    ]
    sum(each.square().mean() for each in results).backward()
    pytorch.check([results, images.grad], rtol=1e-3, atol=1e-4)


def test_augmentations_move_points_with_their_image(pytorch, rng):
    images = torch.tensor(rng.random((2, 3, 12, 16)), dtype=torch.float32)
    points = torch.tensor(rng.uniform(2, 10, (2, 3, 2)), dtype=torch.float32)
    steps = augmentation.AugmentationSequential(
        augmentation.RandomHorizontalFlip(p=1),
        augmentation.RandomAffine((20.0, 20.0), scale=(1.2, 1.2), p=1),
        augmentation.RandomBrightness((1.1, 1.1), p=1),
        data_keys=["input", "keypoints"],
    )
    changed = steps(images, points)
    pytorch.check([changed, steps.inverse(*changed)[1]], rtol=1e-3, atol=1e-3)
