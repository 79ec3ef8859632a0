"""A GPT whose attention is written out, GPT-2 with a cache, and a vision transformer."""

from functools import partial

import jitloom as jt
from jitloom import nn


def written_out_attention(q, k, v, future):
    scores = (q @ k.transpose(2, 3)) * q.shape[-1] ** -0.5
    return nn.softmax(scores.masked_fill(future, float("-inf")), -1) @ v


class Block(nn.Module):
    def __init__(self, size, approximate="none"):
        width, self.heads, self.approximate = size.width, size.heads, approximate
        self.norm1, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.out, self.norm2 = nn.Linear(width, width), nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def execute(self, x, attend, past=None):
        """Also gives the keys and values, with those of the `past` before them."""
        batch, length, width = x.shape
        q, k, v = (
            part.reshape(batch, length, self.heads, -1).transpose(1, 2)
            for part in self.qkv(self.norm1(x)).chunk(3, -1)
        )
        if past:
            k, v = jt.concat([past[0], k], 2), jt.concat([past[1], v], 2)
        x = x + self.out(attend(q, k, v).transpose(1, 2).reshape(batch, length, width))
        return x + self.down(nn.gelu(self.up(self.norm2(x)), self.approximate)), (k, v)


class GPT(nn.Module):
    def __init__(self, size):
        self.tokens = nn.Embedding(size.vocabulary, size.width)
        self.positions = nn.Embedding(size.length, size.width)
        self.blocks = nn.ModuleList([Block(size) for _ in range(size.layers)])
        self.norm, self.head = nn.LayerNorm(size.width), nn.Linear(size.width, size.vocabulary)

    def execute(self, tokens):
        steps = jt.arange(tokens.shape[1])
        x = self.tokens(tokens) + self.positions(steps)
        attend = partial(written_out_attention, future=steps[None] > steps[:, None])
        for block in self.blocks:
            x, _ = block(x, attend)
        return self.head(self.norm(x)).flatten(0, 1)


class GPT2(nn.Module):
    def __init__(self, size):
        self.context = size.length
        self.tokens = nn.Embedding(size.vocabulary, size.width)
        self.positions = nn.Embedding(size.length, size.width)
        self.blocks = nn.ModuleList([Block(size, "tanh") for _ in range(size.layers)])
        self.norm = nn.LayerNorm(size.width)

    def execute(self, tokens, cache):
        """The next token's logits and the longer cache, from a prompt or from one more token."""
        seen = cache[0][0].shape[2] if cache else 0
        x = self.tokens(tokens) + self.positions(jt.arange(seen, seen + tokens.shape[1]))
        attend, longer = partial(nn.scaled_dot_product_attention, is_causal=not cache), []
        for number, block in enumerate(self.blocks):
            x, present = block(x, attend, cache[number] if cache else None)
            longer.append(present)
        return nn.linear(self.norm(x[:, -1]), self.tokens.weight), longer


class ViT(nn.Module):
    def __init__(self, size, patch):
        self.patches = nn.Conv(3, size.width, patch, patch)
        self.class_token = jt.zeros(1, 1, size.width)
        self.positions = jt.zeros(size.length, size.width)
        self.blocks = nn.ModuleList([Block(size) for _ in range(size.layers)])
        self.norm, self.head = nn.LayerNorm(size.width), nn.Linear(size.width, size.vocabulary)

    def execute(self, images):
        x = self.patches(images).flatten(2).transpose(1, 2)
        x = jt.concat([self.class_token.expand(x.shape[0], -1, -1), x], 1) + self.positions
        for block in self.blocks:
            x, _ = block(x, nn.scaled_dot_product_attention)
        return self.head(self.norm(x[:, 0]))
