"""Make a step out of a PyTorch model, in the fastest form that is still ordinary."""

from importlib import import_module

import torch
from torch import nn
from torch.nn import functional

from benchmarks import data
from benchmarks.decoding import greedy_logits
from benchmarks.in_torch import models
from benchmarks.in_torch.onnx_runtime import exported
from benchmarks.workload import OPTIMIZERS


class Tasks:
    def __init__(self, workload, device, channels_last=False, engine="eager"):
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = workload.tf32
        if workload.task == "training" or engine == "compile":
            import_module("torch._dynamo")  # now, or its 80 MB would count as the step's memory
        self.workload, self.device, self.engine = workload, device, engine
        self.compiled = torch.compile if engine == "compile" else lambda function: function
        channels_last &= workload.has_images
        self.layout = torch.channels_last if channels_last else torch.contiguous_format

    def model(self):
        model = self.workload.model(models)
        if isinstance(model, nn.Module):
            for name, weight in model.state_dict().items():
                if weight.is_floating_point():
                    weight.copy_(torch.from_numpy(data.weight(name, weight.shape)))
            model.to(self.device, memory_format=self.layout)
            model.train(self.workload.task == "training")
        return model

    def tensor(self, array):
        tensor = torch.tensor(array, device=self.device)
        return tensor.contiguous(memory_format=self.layout) if tensor.ndim == 4 else tensor

    def read(self, result):
        return result.numpy(force=True)

    def wait(self):
        getattr(torch, self.device).synchronize()

    def compiles(self):
        """They are counted for jitloom only."""
        return 0

    def _forward(self, model):
        forward = self.compiled(model)
        return torch.inference_mode()(forward) if isinstance(model, nn.Module) else forward

    def inference(self, model, *inputs):
        if self.engine == "onnx":
            return exported(model, inputs)
        forward = self._forward(model)
        return lambda: forward(*inputs)

    def decoding(self, model, prompt):
        forward = self._forward(model)
        return greedy_logits(forward, prompt, model.context, self.tensor, self.read).__next__

    def training(self, model, inputs, labels):
        kind, rate = self.workload.optimizer, self.workload.learning_rate
        settings = {"lr": rate, "fused": True, **OPTIMIZERS[kind]}
        optimizer = getattr(torch.optim, kind)(model.parameters(), **settings)

        @self.compiled
        def loss_of(inputs, labels):
            return functional.cross_entropy(model(inputs), labels)

        def step():
            optimizer.zero_grad()
            loss = loss_of(inputs, labels)
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step

    def gradients(self, function, x, weight, seed):
        forward, leaves = self.compiled(function), (x.requires_grad_(), weight.requires_grad_())
        return lambda: torch.autograd.grad(forward(*leaves), leaves, seed)[-1]

    def program(self, make_step, *inputs):
        return make_step(torch, *inputs)
