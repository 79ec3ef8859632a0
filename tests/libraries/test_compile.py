"""`torch.compile(fullgraph=True)` of published architectures gives what they give without it."""

import pytest
import timm
import torch
import transformers
from tiny_models import SIZES

import jitloom as jt

pytestmark = pytest.mark.jitloom_only

BATCHES_AND_LENGTHS = (2, 5), (3, 7), (4, 6)
TEXT = {**SIZES, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = {**TEXT, "num_key_value_heads": 1, "head_dim": 8}
SLIDING = {**GROUPED, "sliding_window": 4}
PATCHES = {**SIZES, "image_size": 16, "patch_size": 8}
SEQ2SEQ = {**TEXT, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_start_token_id": 1}
TRANSFORMERS = {
    **dict.fromkeys(["bert", "roberta", "distilbert", "mpnet", "deberta-v2"], TEXT),
    **dict.fromkeys(["gpt2", "gpt_neox", "opt", "bloom", "falcon", "clip_text_model"], TEXT),
    **dict.fromkeys(["llama", "qwen3", "phi3", "olmo2"], GROUPED),
    **dict.fromkeys(["mistral", "gemma3_text"], SLIDING),
    "mixtral": {**GROUPED, "num_local_experts": 4},
    **dict.fromkeys(["vit", "dinov2"], PATCHES),
    "resnet": {"hidden_sizes": [8], "depths": [1], "embedding_size": 4},
    "bart": {**SEQ2SEQ, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8},
    "wav2vec2": {**TEXT, "conv_dim": [8], "conv_stride": [2], "conv_kernel": [3]},
}
ONE_BLOCK = {"img_size": 16, "patch_size": 8, "embed_dim": 24, "depth": 1, "num_heads": 2}
TIMM = {
    "vit_tiny_patch16_224": ONE_BLOCK,
    "deit_tiny_distilled_patch16_224": ONE_BLOCK,
    "beit_base_patch16_224": ONE_BLOCK,
    "eva02_tiny_patch14_224": ONE_BLOCK,
    "cait_xxs24_224": ONE_BLOCK,
    "xcit_nano_12_p16_224": {**ONE_BLOCK, "embed_dim": 16},
    "swin_tiny_patch4_window7_224": {"img_size": 16, "embed_dim": 6, "depths": (2,)},
    "convnext_atto": {"depths": [1] * 4, "dims": [4] * 4, "patch_size": 1},
    "densenet121": {"growth_rate": 2, "block_config": (2, 2)},
    "resnet18": {"layers": [1] * 4, "channels": [4] * 4, "stem_type": "deep", "stem_width": 2},
}


@pytest.fixture(autouse=True)
def _inference_that_compiles_no_kernel():
    with jt.flag_scope(device="reference"), torch.no_grad():
        yield


def inputs_of(model, batch, length):
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(batch, 3, 16, 16)}
    if model.main_input_name == "input_values":
        return {"input_values": torch.randn(batch, 4 * length)}
    ids = torch.randint(3, SIZES["vocab_size"], (batch, length))
    mask = torch.ones_like(ids)
    mask[0, 5:] = 0
    return {"input_ids": ids, "attention_mask": mask}


@pytest.mark.parametrize("family", TRANSFORMERS)
def test_a_family_of_transformers(family):
    config = transformers.AutoConfig.for_model(family, **TRANSFORMERS[family])
    model = transformers.AutoModel.from_config(config).eval()
    compiled = torch.compile(model, fullgraph=True)
    for sizes in BATCHES_AND_LENGTHS:
        inputs = inputs_of(model, *sizes)
        found, wanted = compiled(**inputs), model(**inputs)
        assert (type(found), list(found)) == (type(wanted), list(wanted))
        torch.testing.assert_close(found[0], wanted[0], rtol=1e-3, atol=1e-4)
    assert (compiled.trace_count, compiled.fallback_count) == (2, 0), compiled.explain()


@pytest.mark.parametrize("name", TIMM)
def test_a_family_of_timm(name):
    model = timm.create_model(name, num_classes=4, **TIMM[name]).eval()
    compiled = torch.compile(model, fullgraph=True)
    for batch, _ in BATCHES_AND_LENGTHS:
        images = torch.randn(batch, 3, 16, 16)
        torch.testing.assert_close(compiled(images), model(images), rtol=1e-3, atol=1e-4)
    assert (compiled.trace_count, compiled.fallback_count) == (2, 0), compiled.explain()


@pytest.mark.parametrize(("cache", "traces"), [("dynamic", 3), ("static", 2)])
def test_decoding_with_a_cache(cache, traces):
    config = transformers.LlamaConfig(**{**GROUPED, "num_hidden_layers": 2, "eos_token_id": None})
    model = transformers.LlamaForCausalLM(config).eval()
    compiled, prompt = torch.compile(model, fullgraph=True), torch.tensor([[6, 7, 9], [8, 5, 7]])
    options = {"max_new_tokens": 8, "return_dict_in_generate": True, "output_logits": True}
    found, wanted = [
        each.generate(prompt, cache_implementation=cache, **options) for each in (compiled, model)
    ]
    torch.testing.assert_close(found.logits, wanted.logits, rtol=1e-3, atol=1e-4)
    assert (compiled.trace_count, compiled.fallback_count) == (traces, 0), compiled.explain()


@pytest.mark.parametrize("option", ["labels", "output_hidden_states"])
def test_what_the_library_sets_up_in_its_first_call(option):
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**TEXT)).eval()
    compiled, ids = torch.compile(model, fullgraph=True), torch.tensor([[6, 7, 9]])
    options = {option: ids if option == "labels" else True, "use_cache": False}
    results = [compiled(ids, **options) for _ in range(3)]
    torch.testing.assert_close(results[-1].to_tuple(), model(ids, **options).to_tuple())
    assert compiled.trace_count == 1, compiled.explain()
    assert compiled.fallback_count <= 1, compiled.explain()
