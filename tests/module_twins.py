"""The same module in PyTorch and in `jitloom.torch`: equal weights, and all that it shows."""

import zlib

import numpy as np
from differential import with_gradients

import jitloom as jt


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def labels(classes, *shape):
    return np.random.default_rng(shape).integers(classes, size=shape)


def filled(torch, module):
    """Give every float tensor numbers that depend on its key alone."""
    state = module.state_dict()
    for key, x in state.items():
        if x.is_floating_point():
            values = normal(*x.shape, seed=zlib.crc32(key.encode())) / 2
            state[key] = torch.tensor(abs(values) + 0.5 if "var" in key else values)
    module.load_state_dict(state)
    return module


def observed(torch, module, *arrays, call=None):
    """The output, the gradients of the inputs and of the parameters, and the state afterwards."""
    filled(torch, module)

    def flat(*inputs):
        return list(_leaves(call(module, *inputs) if call else module(*inputs)))

    results = with_gradients(torch, flat, *arrays)
    grads = {name: parameter.grad for name, parameter in module.named_parameters()}
    jt.sync_all()  # one plan, and not one for each tensor that is compared
    return results, grads, module.state_dict()


def _leaves(tree):
    for each in tree if isinstance(tree, list | tuple) else [tree]:
        yield from _leaves(each) if isinstance(each, list | tuple) else [each]
