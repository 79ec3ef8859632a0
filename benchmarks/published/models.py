"""A row's model, from `transformers` on whatever `torch` is."""

# ruff: noqa: PLC0415 - which `torch` it is must be decided first

import sys


def model_class(row):
    """Looking it up imports its code, which is then not counted as the model's memory."""
    sys.modules["torchvision"] = None  # unused, and its binary needs PyTorch's CUDA build
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(row.checkpoint)
    classes = "MODEL_FOR_CAUSAL_LM_MAPPING" if row.is_generative else "MODEL_MAPPING"
    return getattr(transformers, classes)[type(config)]


def load(row):
    """The model and its inputs."""
    import torch

    dtype = torch.bfloat16 if row.precision == "bfloat16" and not row.autocasts else torch.float32
    model = model_class(row).from_pretrained(row.checkpoint, dtype=dtype).get_submodule(row.part)
    inputs = {name: torch.tensor(array) for name, array in row.inputs().items()}
    return model, {k: x.to(dtype) if x.is_floating_point() else x for k, x in inputs.items()}


def output_of(model, row, inputs, **options):
    """The hidden states, or the logits of the next token."""
    if row.is_generative:
        return model(**inputs, logits_to_keep=1, **options).logits
    return model(**inputs).last_hidden_state
