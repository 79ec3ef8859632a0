import segmentation_models_pytorch as smp
import torch


def test_a_unet_with_its_loss_and_metric(pytorch, rng):
    model = smp.Unet("resnet18", 3, None, decoder_channels=(8, 8, 4), classes=3)
    images = torch.tensor(rng.normal(size=(2, 3, 16, 16)), dtype=torch.float32)
    labels = torch.tensor(rng.integers(0, 3, (2, 16, 16)))
    scores = pytorch.copy_weights(model)(images)
    loss = smp.losses.DiceLoss("multiclass")(scores, labels)
    loss.backward()
    counts = smp.metrics.get_stats(scores.argmax(1), labels, "multiclass", num_classes=3)
    overlap = smp.metrics.iou_score(*counts, reduction="macro")
    gradient = model.segmentation_head[0].weight.grad
    pytorch.check([scores, loss, overlap, gradient], rtol=1e-3, atol=1e-4)
