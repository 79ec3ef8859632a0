"""The memory and the quality of a quantised language model, the quality beside llama.cpp's.

Quality is the mean Kullback-Leibler divergence from float32's next-token distribution.
"""

# ruff: noqa: PLC0415 - `torch` is jitloom's, which must be decided first

import argparse
import ctypes
import gc
import os
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import jitloom as jt
from benchmarks import tables
from benchmarks.published.conversions import converted
from benchmarks.published.models import load
from benchmarks.published.rows import NEW_TOKENS, ROWS
from jitloom._engine.backends.memory import HOST_POOL

ROW = ROWS["SmolLM2-135M, a prompt of 512"]
WINDOW = ROW.shape[1]
SCHEMES = "int8", "int4"


def on_jitloom(model):
    import torch

    return torch.no_grad()(lambda tokens: model(torch.tensor([tokens])).logits[0].numpy())


def on_llama_cpp(scheme):
    import llama_cpp as llama

    llama._logger.set_verbose(False)
    llama.llama_backend_init()
    path = os.fsencode(converted(replace(ROW, precision=scheme), "gguf"))
    model = llama.llama_model_load_from_file(path, llama.llama_model_default_params())
    context = llama.llama_init_from_model(model, llama.llama_context_default_params())
    vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def logits(tokens):
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        array = (llama.llama_token * WINDOW)(*tokens)
        batch = llama.llama_batch_get_one(array, WINDOW)
        batch.logits = (ctypes.c_int8 * WINDOW)(*[1] * WINDOW)
        if status := llama.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode gave {status}")
        return np.ctypeslib.as_array(llama.llama_get_logits(context), [WINDOW, vocabulary])

    return logits


def divergence(expected, found):
    wanted, got = (jt.nn.log_softmax(jt.array(each), -1) for each in (expected, found))
    return (wanted.exp() * (wanted - got)).sum(-1).mean().item()


def memory_row(scheme):
    """Of the arrays that are alive once a reply to the prompt has been generated twice."""
    before = HOST_POOL.used_bytes
    model, inputs = load(ROW)
    jt.quantize(model, scheme)
    stored = sum(each.nbytes for each in (*model.parameters(), *model.buffers()))
    for _ in range(2):
        options = {"max_new_tokens": NEW_TOKENS, "return_dict_in_generate": True}
        layers = model.generate(**inputs, **options).past_key_values.layers
    cache = sum(each.keys.nbytes + each.values.nbytes for each in layers)
    gc.collect()
    figures = {"Stored weights": stored, "Cache": cache, "Alive": HOST_POOL.used_bytes - before}
    return model, {"Scheme": scheme} | {k: tables.megabytes(n) for k, n in figures.items()}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.published.quantized", None, __doc__)
    parser.add_argument("--text", type=Path, help="by default, Python's language reference")
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW} tokens each")
    arguments = parser.parse_args()
    jt.alias("torch")
    models, memory = zip(*map(memory_row, SCHEMES), strict=True)
    print(tables.markdown(memory), end="\n\n")

    import transformers

    text = arguments.text.read_text("utf-8") if arguments.text else "\n".join(topics.values())
    tokens = transformers.AutoTokenizer.from_pretrained(ROW.checkpoint).encode(text)
    if len(tokens) < WINDOW:
        parser.error(f"the text has fewer than {WINDOW} tokens")
    starts = np.linspace(0, len(tokens) - WINDOW, arguments.windows, dtype=int)
    oracle, totals = on_jitloom(load(ROW)[0]), np.zeros((len(SCHEMES), 2))
    pairs = zip(models, SCHEMES, strict=True)
    runs = [(on_jitloom(model), on_llama_cpp(scheme)) for model, scheme in pairs]
    for window in (tokens[start : start + WINDOW] for start in starts):
        expected = oracle(window)
        totals += [[divergence(expected, run(window)) for run in pair] for pair in runs]
    rows = [
        {"Divergence": scheme, "jitloom": f"{ours:.5f}", "llama.cpp": f"{theirs:.5f}"}
        for scheme, (ours, theirs) in zip(SCHEMES, totals / len(starts), strict=True)
    ]
    print(tables.markdown(rows))


if __name__ == "__main__":
    main()
