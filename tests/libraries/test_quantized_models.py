"""`jitloom.quantize` on the models of transformers, which PyTorch has nothing to compare with."""

import subprocess
import sys
import tempfile
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers
from huggingface_hub import hf_hub_download

import jitloom as jt

pytestmark = pytest.mark.jitloom_only

EXAMPLE = Path(__file__).parents[2] / "examples/chat_int4.py"
CONFIGS = {
    "llama": transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=32,
        intermediate_size=40,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=True,
    ),
    "gpt2": transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=1, n_head=2, n_positions=16),
}


@pytest.fixture(autouse=True)
def _on_the_reference_device():
    with jt.flag_scope(device="reference"):
        yield


def build(name, dtype=torch.float32):
    """Its weights come from a file, as a published model's do."""
    folder = tempfile.mkdtemp(dir=".")
    transformers.AutoModelForCausalLM.from_config(CONFIGS[name], dtype=dtype).save_pretrained(
        folder
    )
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def tokens():
    return torch.tensor([[3, 14, 15, 9, 26, 5]])


@pytest.mark.parametrize(("name", "dtype"), [("llama", torch.bfloat16), ("gpt2", torch.float32)])
def test_every_matrix_is_quantised_saved_and_loaded(name, dtype):
    model = build(name, dtype)
    expected = model(tokens()).logits
    found = jt.quantize(model, "int8")(tokens()).logits
    torch.testing.assert_close(found, expected, atol=0.02, rtol=0)
    assert all(each.ndim == 1 for each in model.parameters())
    assert model.dtype is dtype
    safetensors.torch.save_model(model, "model.safetensors")
    safetensors.torch.load_model(
        loaded := jt.quantize(build(name, dtype), "int8"), "model.safetensors"
    )
    assert torch.equal(loaded(tokens()).logits, found)
    assert loaded.generate(tokens(), max_new_tokens=2, min_new_tokens=2).shape == (1, 8)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("name", CONFIGS)
def test_lora_trains_on_a_quantised_model(name):
    config = peft.LoraConfig(r=4, task_type="CAUSAL_LM", target_modules="all-linear")
    model = peft.get_peft_model(jt.quantize(build(name), "int4"), config).eval()
    optimizer, losses = (
        torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.01),
        [],
    )
    for _ in range(10):
        loss = model(tokens(), labels=tokens()).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < losses[0] - 0.2
    model.save_pretrained("adapter")
    assert Path("adapter/adapter_model.safetensors").exists()
    with pytest.raises(RuntimeError, match="cannot be changed"):
        model.merge_and_unload()


def test_the_chat_answers_in_int4():
    try:
        hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    except OSError as error:
        pytest.skip(f"The model cannot be downloaded: {error}")
    command = [sys.executable, EXAMPLE, "--tokens", "12"]
    question = "What is the capital of France?\n"
    done = subprocess.run(command, input=question, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Paris" in done.stdout
