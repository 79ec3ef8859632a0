"""A GPT whose attention is written out in matmuls and a softmax."""

from typing import NamedTuple

import jitloom as jt
from jitloom import nn


class Size(NamedTuple):
    vocabulary: int
    length: int
    width: int
    heads: int
    layers: int


class Block(nn.Module):
    def __init__(self, size):
        self.heads = size.heads
        self.norm1, self.norm2 = nn.LayerNorm(size.width), nn.LayerNorm(size.width)
        self.qkv, self.out = (
            nn.Linear(size.width, 3 * size.width),
            nn.Linear(size.width, size.width),
        )
        self.up, self.down = (
            nn.Linear(size.width, 4 * size.width),
            nn.Linear(4 * size.width, size.width),
        )

    def execute(self, x, future):
        batch, length, width = x.shape
        q, k, v = (
            part.reshape(batch, length, self.heads, -1).transpose(1, 2)
            for part in self.qkv(self.norm1(x)).chunk(3, -1)
        )
        scores = (q @ k.transpose(2, 3)) * q.shape[-1] ** -0.5
        mixed = nn.softmax(scores.masked_fill(future, float("-inf")), -1) @ v
        x = x + self.out(mixed.transpose(1, 2).reshape(batch, length, width))
        return x + self.down(nn.gelu(self.up(self.norm2(x))))


class GPT(nn.Module):
    def __init__(self, size):
        self.tokens = nn.Embedding(size.vocabulary, size.width)
        self.positions = nn.Embedding(size.length, size.width)
        self.blocks = nn.Sequential([Block(size) for _ in range(size.layers)])
        self.norm, self.head = nn.LayerNorm(size.width), nn.Linear(size.width, size.vocabulary)

    def execute(self, tokens):
        steps = jt.arange(tokens.shape[1])
        x = self.tokens(tokens) + self.positions(steps)
        future = steps[None] > steps[:, None]
        for block in self.blocks:
            x = block(x, future)
        return self.head(self.norm(x)).flatten(0, 1)
