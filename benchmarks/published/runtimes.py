"""Each runtime's fastest ordinary way to run a row.

Building one imports its libraries. `step` loads the model, and gives a function that does the work.
"""

# ruff: noqa: PLC0415 - a process imports only its own contender

import ctypes
import os

import numpy as np

from benchmarks.published.conversions import converted
from benchmarks.published.models import load, model_class, output_of
from benchmarks.published.rows import NEW_TOKENS

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def _threads():
    return int(os.environ.get("OMP_NUM_THREADS") or len(os.sched_getaffinity(0)))


class Runtime:
    """What `Worker` asks of its tasks."""

    def __init__(self, row):
        self.row = row

    def read(self, result):
        return np.asarray(result, np.float64)

    def wait(self):
        """A step returns only when its result is computed."""

    def compiles(self):
        """They are counted for jitloom only."""
        return 0


class Transformers(Runtime):
    """The library on whatever `torch` is."""

    def __init__(self, row, backend=None):
        import torch

        super().__init__(row)
        model_class(row)
        self.torch, self.backend = torch, backend

    def prepared(self, model):
        return model

    def step(self):
        torch, row = self.torch, self.row
        model, inputs = load(row)
        model = self.prepared(model)
        if self.backend:
            model.forward = torch.compile(model.forward, backend=self.backend)
        if row.task == "training":
            return self._training(model, inputs)

        @torch.no_grad()
        def step():
            if row.task != "decoding":
                return output_of(model, row, inputs).float().numpy()
            lengths = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
            return model.generate(**inputs, **lengths, do_sample=False)[0, -NEW_TOKENS:].numpy()

        return step

    def _training(self, model, inputs):
        """Without dropout, so that the contenders' results can be compared."""
        torch = self.torch
        optimizer = torch.optim.AdamW(model.parameters(), 2e-5, fused=True)
        labels = torch.arange(self.row.shape[0])

        def step():
            optimizer.zero_grad()
            with torch.autocast("cpu", enabled=self.row.autocasts):
                logits = output_of(model, self.row, inputs).mean(1).float()
            loss = torch.nn.functional.cross_entropy(logits, labels)
            loss.backward()
            optimizer.step()
            return np.array(loss.item())

        return step


class PyTorch(Transformers):
    def __init__(self, row, backend=None):
        libc = ctypes.CDLL(None)  # an allocator that keeps its pages
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        os.environ["TORCHINDUCTOR_FREEZING"] = str(int(row.task != "training"))
        if backend == "jitloom":  # PyTorch knows its name only where jitloom is installed
            from jitloom.dynamo import backend
        super().__init__(row, backend)

    def prepared(self, model):
        is_faster = self.row.is_convolutional and not callable(self.backend)
        return model.to(memory_format=self.torch.channels_last) if is_faster else model


class Jitloom(Transformers):
    def __init__(self, row, backend=None):
        import jitloom
        from jitloom._alias import alias_with_children

        alias_with_children("torch")
        self.jt = jitloom
        super().__init__(row, backend)

    def prepared(self, model):
        if self.row.precision.startswith("int"):
            return self.jt.quantize(model, self.row.precision)
        return model

    def compiles(self):
        return self.jt.stats().compiles


class OpenVino(Runtime):
    def __init__(self, row):
        import openvino

        super().__init__(row)
        self.core = openvino.Core()

    def step(self):
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": _threads(),
            "INFERENCE_PRECISION_HINT": {"float32": "f32", "bfloat16": "bf16"}[self.row.precision],
        }
        model = self.core.compile_model(converted(self.row, "xml"), "CPU", settings)
        request, inputs = model.create_infer_request(), list(self.row.inputs().values())
        return lambda: request.infer(inputs, share_inputs=True, share_outputs=True)[0]


class OnnxRuntime(Runtime):
    def __init__(self, row):
        import onnxruntime

        super().__init__(row)
        self.library = onnxruntime

    def step(self):
        options, inputs = self.library.SessionOptions(), self.row.inputs()
        options.intra_op_num_threads = _threads()
        path = converted(self.row, "onnx")
        session = self.library.InferenceSession(path, options, ["CPUExecutionProvider"])
        return lambda: session.run(None, inputs)[0]


class LlamaCpp(Runtime):
    def __init__(self, row):
        import llama_cpp

        super().__init__(row)
        self.library = llama_cpp
        llama_cpp._logger.set_verbose(False)
        llama_cpp.llama_backend_init()

    def step(self):
        llama, (prompt,) = self.library, self.row.inputs()["input_ids"].tolist()
        path = os.fsencode(converted(self.row, "gguf"))
        model = llama.llama_model_load_from_file(path, llama.llama_model_default_params())
        settings = llama.llama_context_default_params()
        settings.n_ctx, settings.n_threads = len(prompt) + NEW_TOKENS, _threads()
        settings.n_threads_batch = _threads()
        context = llama.llama_init_from_model(model, settings)
        vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

        def logits_after(tokens):
            array = (llama.llama_token * len(tokens))(*tokens)
            if status := llama.llama_decode(context, llama.llama_batch_get_one(array, len(tokens))):
                raise RuntimeError(f"llama_decode gave {status}")
            return np.ctypeslib.as_array(llama.llama_get_logits_ith(context, -1), [vocabulary])

        def step():
            llama.llama_memory_clear(llama.llama_get_memory(context), False)
            if self.row.task == "prompt":
                return logits_after(prompt)
            tokens = [int(logits_after(prompt).argmax())]
            while len(tokens) < NEW_TOKENS:
                tokens.append(int(logits_after(tokens[-1:]).argmax()))
            return np.array(tokens)

        return step
