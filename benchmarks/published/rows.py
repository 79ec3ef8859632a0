"""What is measured, in terms of no framework."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

TOLERANCES = {"float32": 1e-3, "bfloat16": 0.1, "int8": 0.1, "int4": 0.5}
"""For each precision. The integers are those of a language model's weights."""
NEW_TOKENS = 32
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DISTILBERT = "distilbert/distilbert-base-uncased"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Row:
    checkpoint: str
    input: str
    """The name of the model's argument."""
    shape: tuple[int, ...]
    task: Literal["inference", "training", "prompt", "decoding"] = "inference"
    part: str = ""
    """The submodule that runs, if not the whole model."""
    is_convolutional: bool = False
    precision: str = "float32"
    first_steps: int = 3

    @property
    def is_generative(self):
        return self.task in ("prompt", "decoding")

    @property
    def autocasts(self):
        """Training in bfloat16 keeps its weights in float32."""
        return self.task == "training" and self.precision == "bfloat16"

    @property
    def tolerance(self):
        """Decoding gives tokens, which must be the same."""
        return 0 if self.task == "decoding" else TOLERANCES[self.precision]

    def inputs(self):
        rng = np.random.default_rng(0)
        if self.input != "input_ids":
            return {self.input: rng.standard_normal(self.shape, np.float32)}
        tokens = rng.integers(1000, 20_000, self.shape)
        if self.is_generative:  # a cycle, which a model of any precision continues alike
            return {self.input: np.resize(tokens[0, :3], self.shape)}
        return {self.input: tokens, "attention_mask": np.ones_like(tokens)}


def _images(checkpoint, batch, **options):
    return Row(checkpoint, "pixel_values", (batch, 3, 224, 224), **options)


FLOAT32_ROWS = {
    "MiniLM, 1x16 tokens": Row(MINILM, "input_ids", (1, 16)),
    "MiniLM, 16x64 tokens": Row(MINILM, "input_ids", (16, 64)),
    "DistilBERT, 1x128 tokens": Row(DISTILBERT, "input_ids", (1, 128)),
    "DINOv2-small, batch 1": _images("facebook/dinov2-small", 1),
    "ResNet-50, batch 1": _images("microsoft/resnet-50", 1, is_convolutional=True),
    "ResNet-50, batch 8": _images("microsoft/resnet-50", 8, is_convolutional=True),
    "Whisper-tiny's encoder, 30 s": Row(
        "openai/whisper-tiny", "input_features", (1, 80, 3000), part="encoder"
    ),
    "wav2vec2-base, 3 s": Row("facebook/wav2vec2-base-960h", "input_values", (1, 48_000)),
    "SmolLM2-135M, a prompt of 512": Row(SMOLLM, "input_ids", (1, 512), "prompt"),
    f"SmolLM2-135M, decoding {NEW_TOKENS}": Row(SMOLLM, "input_ids", (1, 16), "decoding"),
    "MiniLM, AdamW step, 8x64": Row(MINILM, "input_ids", (8, 64), "training", first_steps=4),
}

ROWS = FLOAT32_ROWS | {
    f"{name}, {precision}": replace(row, precision=precision)
    for precision in list(TOLERANCES)[1:]
    for name, row in FLOAT32_ROWS.items()
    if row.is_generative or precision == "bfloat16"
}
