"""A row's model in the peers' own formats. Each is made once, in a process of its own."""

# ruff: noqa: PLC0415 - only that process needs the converters

import ctypes
import multiprocessing
import os
import re
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

from benchmarks.published.models import load, output_of

FOLDER = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jitloom-benchmarks")
GGUF_TYPES = {"float32": "F32", "bfloat16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}


def converted(row, suffix):
    """The file's path. GGUF holds a precision and no shapes, and the others the reverse."""
    variant = row.precision if suffix == "gguf" else row.shape
    folder = FOLDER / "models" / re.sub(r"\W+", "-", f"{row.checkpoint} {variant} {suffix}")
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryDirectory(dir=folder.parent) as draft,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
        ):
            process.submit(_WRITERS[suffix], row, Path(draft, f"model.{suffix}")).result()
            Path(draft).rename(folder)
    return str(folder / f"model.{suffix}")


def traceable(row):
    """A module from tensors to one tensor, and its inputs."""
    import torch

    warnings.simplefilter("ignore")
    model, inputs = load(replace(row, precision="float32"))

    class Forward(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *tensors):
            named = dict(zip(inputs, tensors, strict=True))
            return output_of(self.model, row, named, use_cache=False)

    return Forward().eval().requires_grad_(False), tuple(inputs.values())


def _write_onnx(row, path):
    import torch

    torch.onnx.export(*traceable(row), path, input_names=list(row.inputs()), verbose=False)


def _write_openvino(row, path):
    import openvino
    import torch

    model = openvino.convert_model(torch.export.export(*traceable(row)))
    model.reshape({n: list(x.shape) for n, x in enumerate(row.inputs().values())})
    openvino.save_model(model, path, compress_to_fp16=False)


def _write_gguf(row, path):
    """Of the Llama architecture, and without a tokenizer."""
    if row.precision in ("int8", "int4"):
        return _quantize_gguf(row, path)
    import gguf

    model, _ = load(replace(row, precision="float32"))
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        array = parameter.detach().numpy()
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates adjacent pairs, not halves
            halves = array.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            array = halves.swapaxes(1, 2).reshape(array.shape)
        kind = gguf.GGMLQuantizationType[GGUF_TYPES[row.precision] if array.ndim == 2 else "F32"]
        stored = gguf.quants.quantize(array, kind)
        writer.add_tensor(names.get_name(name, [".weight"]), stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    return writer.close()


def _quantize_gguf(row, path):
    """With llama.cpp's own quantiser, which gives the output layer more bits."""
    import llama_cpp as llama

    llama._logger.set_verbose(False)
    _write_gguf(replace(row, precision="float32"), source := path.with_stem("float32"))
    options = llama.llama_model_quantize_default_params()
    options.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{GGUF_TYPES[row.precision]}")
    if llama.llama_model_quantize(os.fsencode(source), os.fsencode(path), ctypes.byref(options)):
        raise RuntimeError("llama.cpp could not quantise the model.")
    source.unlink()


_WRITERS = {"onnx": _write_onnx, "xml": _write_openvino, "gguf": _write_gguf}
