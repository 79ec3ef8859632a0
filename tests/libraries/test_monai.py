import numpy as np
import torch
from monai import data, inferers, losses, metrics, transforms, utils
from monai.networks.nets import UNet


def test_a_volume_from_its_transforms_to_its_metric(pytorch, rng):
    utils.set_determinism(0)
    volumes = rng.normal(size=(2, 10, 9, 8)).astype(np.float32)
    keys = "image", "label"
    prepare = transforms.Compose(
        [
            transforms.EnsureChannelFirstd(keys, channel_dim="no_channel"),
            transforms.Spacingd(keys, (1.2, 1.0, 1.0), mode=("bilinear", "nearest")),
            transforms.ScaleIntensityd("image"),
            transforms.RandFlipd(keys, prob=1, spatial_axis=0),
            transforms.CenterSpatialCropd(keys, 8),
        ]
    )
    cases = [{"image": x, "label": (x > 0).astype(np.float32)} for x in volumes]
    (batch,) = data.DataLoader(data.Dataset(cases, prepare), batch_size=2)
    net = pytorch.copy_weights(UNet(3, 1, 1, channels=(2, 4), strides=(2,)))
    loss = losses.DiceLoss(sigmoid=True)(net(batch["image"]), batch["label"])
    loss.backward()
    with torch.no_grad():
        scores = inferers.sliding_window_inference(batch["image"], (4, 8, 8), 2, net)
    dice = metrics.DiceMetric()(scores > 0, batch["label"])
    first = data.decollate_batch(batch)[0]["image"]
    gradients = [p.grad for p in net.parameters()]
    pytorch.check([first, first.affine, loss, gradients, scores, dice], rtol=1e-3, atol=1e-4)
