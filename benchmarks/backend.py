"""The back end for the real PyTorch beside its eager mode, where sizes change or dropout draws.

python -m benchmarks.backend [TASK ...] [--inductor] [--cpu-time]
"""

import argparse
import statistics
import sys
import time
from functools import partial

import torch

from benchmarks.published.rows import DISTILBERT, MINILM, SMOLLM
from jitloom.dynamo import backend

sys.modules["torchvision"] = None  # unused, and its binary needs PyTorch's CUDA build
import transformers  # noqa: E402

WARM_UPS, ROUNDS = 3, 3


def text(batch, length):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[0, length // 2 :] = 0
    return {"input_ids": torch.randint(1000, 20_000, mask.shape), "attention_mask": mask}


def ragged():
    """No round has a size that an earlier one had."""
    model = transformers.AutoModel.from_pretrained(MINILM)

    @torch.no_grad()
    def step(number):
        for n in range(6):
            model(**text(2 + n, 12 + 3 * n + number))

    return model, step


def decoding():
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)

    def step(number):
        ids = torch.randint(1000, 20_000, (1, 8 + 16 * number))
        model.generate(ids, min_new_tokens=16, max_new_tokens=16, do_sample=False, pad_token_id=0)

    return model, step


def fine_tuning(kind, checkpoint, inputs):
    model, inputs = kind.from_pretrained(checkpoint).train(), inputs()
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5, fused=True)
    labels = torch.arange(len(next(iter(inputs.values())))) % 2

    def step(_):
        optimizer.zero_grad()
        model(**inputs, labels=labels).loss.backward()
        optimizer.step()

    return model, step


def images():
    return {"pixel_values": torch.randn(4, 3, 224, 224)}


_of_text = partial(fine_tuning, transformers.AutoModelForSequenceClassification)
_of_images = partial(fine_tuning, transformers.AutoModelForImageClassification)
TASKS = {
    "ragged": ragged,
    "decoding": decoding,
    "minilm": partial(_of_text, MINILM, partial(text, 8, 64)),
    "distilbert": partial(_of_text, DISTILBERT, partial(text, 8, 64)),
    "resnet": partial(_of_images, "microsoft/resnet-50", images),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=TASKS, help=", ".join(TASKS))
    parser.add_argument("--inductor", action="store_true")
    parser.add_argument("--cpu-time", action="store_true", help="of one thread, on a busy machine")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    if options.cpu_time:
        torch.set_num_threads(1)
    for task in options.tasks:
        torch.compiler.reset()
        model, step = TASKS[task]()
        forwards = {
            "eager": model.forward,
            "jitloom": torch.compile(model.forward, backend=backend),
        }
        if options.inductor:
            forwards["Inductor"] = torch.compile(model.forward)
        medians = {}
        for name, model.forward in forwards.items():
            times = []
            for number in range(WARM_UPS + ROUNDS):
                start = clock()
                step(number)
                times.append(clock() - start)
            medians[name] = statistics.median(times[WARM_UPS:])
        print(task, *(f"{name} {x * 1e3:.0f} ms" for name, x in medians.items()), flush=True)


if __name__ == "__main__":
    main()
