"""The PyTorch programs among the examples, unchanged, on PyTorch and on `jitloom.torch`."""

import builtins
from pathlib import Path
from types import SimpleNamespace

from benchmarks import data
from benchmarks.workload import Size, Workload

EXAMPLES = Path(__file__).parents[1] / "examples"


def example(name, torch):
    """The names that an example defines when `import torch` gives it `torch`."""

    def importing(module, *args):
        return torch if module.partition(".")[0] == "torch" else __import__(module, *args)

    names = {"__name__": name, "__builtins__": vars(builtins) | {"__import__": importing}}
    path = EXAMPLES / f"{name}.py"
    exec(compile(path.read_text(), path, "exec"), names)
    return SimpleNamespace(**names)


def _prepared(torch, model, device):
    for name, weight in model.state_dict().items():
        weight.copy_(torch.tensor(data.weight(name, weight.shape)))
    return model.to(device)


def _row(size, make_step, inputs, multiply_adds):
    """Dropout is off, so that the losses can be compared."""
    return Workload(
        size,
        "program",
        lambda models: make_step,
        inputs,
        multiply_adds=3 * multiply_adds,
        without=("static", "compile", "onnx"),
    )


def char_gpt(size, batch):
    def make_step(torch, inputs, targets):
        program = example("pytorch_char_gpt", torch)
        model = _prepared(torch, program.GPT(*size, dropout=0.0), inputs.device)
        optimizer = program.make_optimizer(model, 1e-3)
        return lambda: torch.tensor(program.train_step(model, optimizer, inputs, targets))

    codes = data.labels(size.vocabulary, batch, size.length)
    work = batch * (size.multiply_adds() + size.length * size.width * size.vocabulary)
    words = f"{size.layers} layers of {size.width}, {batch * size.length} tokens"
    return _row(words, make_step, (codes, codes), work)


def lstm_language_model(vocabulary, width, layers, steps, batch):
    def make_step(torch, inputs, targets):
        program, state = example("pytorch_lstm_lm", torch), None
        model = program.LanguageModel(vocabulary, width, layers, dropout=0.0)
        optimizer = torch.optim.Adam(_prepared(torch, model, inputs.device).parameters())

        def step():
            nonlocal state
            loss, state = program.train_step(model, optimizer, inputs, targets, state)
            return torch.tensor(loss)

        return step

    inputs = data.labels(vocabulary, steps, batch), data.labels(vocabulary, steps * batch)
    work = steps * batch * width * (8 * width * layers + vocabulary)
    return _row(f"{layers} layers of {width}, {steps * batch} tokens", make_step, inputs, work)


PROGRAMS = {
    "PyTorch program: character GPT": char_gpt(Size(100, 64, 128, 4, 4), batch=16),
    "PyTorch program: LSTM language model": lstm_language_model(2000, 200, 2, steps=35, batch=20),
}
