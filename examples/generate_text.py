"""Continue a text with DistilGPT2, through a GPT-2 with a key-value cache.

Needs `pip install huggingface_hub 'tokenizers>=1'`. The first run downloads 353 MB from the
Hugging Face Hub.
"""

import argparse
import json
import math
from collections.abc import Iterator
from pathlib import Path

import jitloom as jt
from jitloom import nn

REPOSITORY = "distilbert/distilgpt2"

Cache = tuple[jt.Var, jt.Var] | None
"""A layer's keys and values so far, each [batch, heads, tokens, width of a head]."""


class Projection(nn.Module):
    """A linear layer whose weight is [inputs, outputs], as GPT-2's files have it."""

    def __init__(self, inputs: int, outputs: int) -> None:
        self.weight, self.bias = jt.randn(inputs, outputs) * 0.02, jt.zeros(outputs)

    def execute(self, x: jt.Var) -> jt.Var:
        return x @ self.weight + self.bias


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        self.c_attn, self.c_proj = Projection(width, 3 * width), Projection(width, width)
        self.heads = heads

    def execute(self, x: jt.Var, cache: Cache) -> tuple[jt.Var, Cache]:
        batch, new, width = x.shape
        parts = self.c_attn(x).reshape(batch, new, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        queries, keys, values = parts[0], parts[1], parts[2]
        if cache is not None:
            keys, values = jt.concat([cache[0], keys], 2), jt.concat([cache[1], values], 2)
        scores = queries @ keys.transpose(2, 3) / math.sqrt(width // self.heads)
        if new > 1:  # a token sees only itself and those before it
            seen = keys.shape[2]
            is_later = jt.arange(seen) > jt.arange(seen - new, seen).unsqueeze(1)
            scores = scores.masked_fill(is_later, -math.inf)
        mixed = nn.softmax(scores, dim=-1) @ values
        return self.c_proj(mixed.transpose(1, 2).reshape(batch, new, width)), (keys, values)


class Perceptron(nn.Module):
    def __init__(self, width: int) -> None:
        self.c_fc, self.c_proj = Projection(width, 4 * width), Projection(4 * width, width)

    def execute(self, x: jt.Var) -> jt.Var:
        return self.c_proj(nn.gelu(self.c_fc(x), approximate="tanh"))


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        self.ln_1, self.attn = nn.LayerNorm(width), Attention(width, heads)
        self.ln_2, self.mlp = nn.LayerNorm(width), Perceptron(width)

    def execute(self, x: jt.Var, cache: Cache) -> tuple[jt.Var, Cache]:
        attended, cache = self.attn(self.ln_1(x), cache)
        x = x + attended
        return x + self.mlp(self.ln_2(x)), cache


class GPT2(nn.Module):
    def __init__(self, config: dict) -> None:
        width = config["n_embd"]
        self.wte = nn.Embedding(config["vocab_size"], width)
        self.wpe = nn.Embedding(config["n_positions"], width)
        self.h = nn.ModuleList([Block(width, config["n_head"]) for _ in range(config["n_layer"])])
        self.ln_f = nn.LayerNorm(width)

    def execute(self, tokens: jt.Var, caches: list[Cache]) -> jt.Var:
        """The logits of the token that follows. `caches` is extended by `tokens`."""
        start = 0 if caches[0] is None else caches[0][0].shape[2]
        x = self.wte(tokens) + self.wpe(jt.arange(start, start + tokens.shape[1]))
        for n, block in enumerate(self.h):
            x, caches[n] = block(x, caches[n])
        return self.ln_f(x[:, -1]) @ self.wte.weight.transpose()


def from_checkpoint(config: dict, weights: str | Path) -> GPT2:
    model = GPT2(config)
    state = {name.removeprefix("transformer."): x for name, x in jt.load(weights).items()}
    # The file also has each layer's causal mask, which `Attention` computes instead.
    state = {name: x for name, x in state.items() if not name.endswith(".attn.bias")}
    model.load_parameters(state, strict=True)
    return model.eval()


def greedy(model: GPT2, prompt: list[int], count: int) -> Iterator[int]:
    caches: list[Cache] = [None] * len(model.h)
    fresh = prompt
    for _ in range(count):
        with jt.no_grad():
            best, _ = model(jt.array([fresh]), caches).argmax(1)
            jt.sync([best, *(part for cache in caches for part in cache)])
        fresh = [best.item()]
        yield fresh[0]


def main() -> None:
    from huggingface_hub import hf_hub_download  # noqa: PLC0415 - the model needs neither
    from tokenizers import Tokenizer  # noqa: PLC0415

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The best way to learn a language is")
    parser.add_argument("--tokens", type=int, default=30, help="how many to add at most")
    arguments = parser.parse_args()

    config = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_bytes())
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    tokens = tokenizer.encode(arguments.prompt).ids or [config["bos_token_id"]]
    if not 0 <= arguments.tokens <= config["n_positions"] - len(tokens):
        parser.error(f"the prompt and the new tokens must fit in {config['n_positions']} tokens")
    model = from_checkpoint(config, f"hf://{REPOSITORY}/model.safetensors")
    for token in greedy(model, list(tokens), arguments.tokens):
        if token == config["eos_token_id"]:
            break
        tokens.append(token)
    print(tokenizer.decode(tokens))


if __name__ == "__main__":
    main()
