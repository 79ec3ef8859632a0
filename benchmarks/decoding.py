"""Greedy decoding, which is the same Python for both frameworks."""

import numpy as np


def greedy_logits(forward, prompt, context, tensor, read):
    """Yields the logits of token after token, and starts again when the context is full."""
    while True:
        tokens, cache = prompt, None
        for _ in range(prompt.shape[1], context + 1):
            logits, cache = forward(tokens, cache)
            tokens = tensor(np.argmax(read(logits), -1, keepdims=True))
            yield logits
