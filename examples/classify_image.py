"""Say what a photograph shows, with a pretrained ResNet-18.

Needs `pip install huggingface_hub`. The first run downloads 47 MB from the Hugging Face Hub.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps

import jitloom as jt
from jitloom import models, nn

WEIGHTS = "hf://timm/resnet18.a1_in1k/model.safetensors"
NAMES = "microsoft/resnet-50", "config.json"
"""The weights come without the names of the ImageNet classes, which this file lists."""

SIDE, CROPPED_SHARE = 224, 0.95
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def prepared(photograph: Image.Image) -> jt.Var:
    """The middle of the picture, scaled as the network's training images were."""
    upright = ImageOps.exif_transpose(photograph).convert("RGB")
    square = ImageOps.fit(upright, (SIDE, SIDE), bleed=(1 - CROPPED_SHARE) / 2)
    pixels = (np.asarray(square) / 255 - MEAN) / DEVIATION
    return jt.array(pixels.transpose(2, 0, 1)[None])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path)
    try:
        image = prepared(Image.open(parser.parse_args().image))
    except OSError as error:
        parser.error(str(error))

    model = models.resnet18()
    model.load(WEIGHTS, strict=True)
    model.eval()
    chances = nn.softmax(model(image), dim=1).numpy()[0]

    names = json.loads(Path(hf_hub_download(*NAMES)).read_bytes())["id2label"]
    for label in np.argsort(-chances)[:5]:
        print(f"{chances[label]:6.1%}  {names[str(label)]}")


if __name__ == "__main__":
    main()
