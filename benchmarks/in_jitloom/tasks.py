"""Make a step out of a jitloom model."""

from importlib import import_module

import jitloom as jt
from benchmarks import data
from benchmarks.decoding import greedy_logits
from benchmarks.in_jitloom import models
from benchmarks.workload import OPTIMIZERS
from jitloom import nn


class Tasks:
    def __init__(self, workload, device, static=False):
        jt.flags.device, jt.flags.cuda_allow_tf32 = device, workload.tf32
        self.workload = workload
        self.compiled = jt.to_static if static else lambda function: function

    def model(self):
        model = self.workload.model(models)
        if isinstance(model, nn.Module):
            for name, weight in model.state_dict().items():
                weight.assign(jt.array(data.weight(name, weight.shape)))
            model.train(self.workload.task == "training")
        return model

    def tensor(self, array):
        return jt.array(array)

    def read(self, result):
        return result.numpy()

    def wait(self):
        jt.sync([], device_sync=True)

    def compiles(self):
        return jt.stats().compiles

    def _forward(self, model):
        forward = self.compiled(model)
        return jt.no_grad()(forward) if isinstance(model, nn.Module) else forward

    def inference(self, model, *inputs):
        forward = self._forward(model)
        return lambda: forward(*inputs).sync()

    def decoding(self, model, prompt):
        forward = self._forward(model)
        return greedy_logits(forward, prompt, model.context, self.tensor, self.read).__next__

    def training(self, model, inputs, labels):
        kind, rate = self.workload.optimizer, self.workload.learning_rate
        optimizer = getattr(nn, kind)(model.parameters(), rate, **OPTIMIZERS[kind])

        @self.compiled
        def step(inputs, labels):
            loss = nn.cross_entropy_loss(model(inputs), labels)
            optimizer.step(loss)
            return loss

        return lambda: step(inputs, labels).sync()

    def gradients(self, function, x, weight, seed):
        @self.compiled
        def both_ways(x, weight, seed):
            y = function(x, weight)
            return [y, *jt.grad(y * seed, [x, weight])]

        def step():
            results = both_ways(x, weight, seed)
            jt.sync(results)
            return results[-1]

        return step

    def program(self, make_step, *inputs):
        torch = import_module("jitloom.torch")
        return make_step(torch, *[torch.tensor(x.numpy(), dtype=torch.int64) for x in inputs])
