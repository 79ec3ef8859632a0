from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from ultralytics import YOLO
from ultralytics.cfg import get_cfg
from ultralytics.utils.nms import TorchNMS

LAYERS = """
nc: 2
backbone:
  - [-1, 1, Conv, [8, 3, 4]]
  - [-1, 1, C2f, [8, true]]
  - [-1, 1, Conv, [16, 3, 2]]
  - [-1, 1, SPPF, [16, 5]]
head:
  - [[3], 1, Detect, [nc]]
"""


@pytest.fixture
def detector(pytorch, monkeypatch):
    if pytorch.is_recording:  # torchvision's binary may not load
        monkeypatch.setattr("torchvision.ops.nms", TorchNMS.nms)
    Path("small.yaml").write_text(LAYERS)
    detector = YOLO("small.yaml", task="detect")
    pytorch.copy_weights(detector.model)
    return detector


def test_the_detection_loss_and_its_gradients(pytorch, rng, detector):
    model, model.args = detector.model.train(), get_cfg()
    batch = {
        "img": torch.tensor(rng.random((2, 3, 64, 64)), dtype=torch.float32),
        "batch_idx": torch.tensor([0.0, 0, 1]),
        "cls": torch.tensor([[0.0], [1], [1]]),
        "bboxes": torch.tensor(rng.uniform(0.3, 0.6, (3, 4)), dtype=torch.float32),
    }
    losses, _ = model(batch)
    losses.sum().backward()
    pytorch.check([losses, model.model[0].conv.weight.grad], rtol=1e-3, atol=1e-3)


def test_training_on_a_folder(pytorch, rng, detector, monkeypatch):
    monkeypatch.setattr("ultralytics.data.utils.check_font", lambda name: None)  # it downloads one
    for folder in "images", "labels":
        Path(folder).mkdir()
    Image.fromarray(rng.integers(0, 256, (64, 64, 3), np.uint8)).save("images/a.png")
    Path("labels/a.txt").write_text("0 0.5 0.5 0.4 0.5\n1 0.3 0.6 0.3 0.3")
    Path("data.yaml").write_text(f"path: {Path.cwd()}\ntrain: images\nval: images\nnames: [a, b]")
    detector.save("start.pt")
    detector = YOLO("start.pt")
    settings = {"epochs": 2, "imgsz": 64, "nbs": 1, "warmup_epochs": 0, "optimizer": "SGD"}
    detector.train(data="data.yaml", project=str(Path.cwd()), plots=False, **settings)
    trained = detector.model.model[0].conv.weight  # stored in half precision
    pytorch.check([detector.trainer.tloss, trained], rtol=2e-3, atol=1e-3)


def test_a_saved_detector_predicts(pytorch, rng, detector):
    for module in detector.model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.running_var.fill_(0.1)  # so that the picture reaches the untrained head
    detector.save("detector.pt")
    picture = rng.integers(0, 256, (48, 64, 3), np.uint8)
    (found,) = YOLO("detector.pt").predict(picture, imgsz=64, conf=1e-6, max_det=3)
    assert len(found.boxes) == 3
    pytorch.check([found.boxes.xyxy, found.boxes.conf, found.boxes.cls], rtol=1e-3)
