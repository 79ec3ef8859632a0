import peft
import pytest
import torch
import transformers
from tiny_models import TEXTS, llama, tokenizer


@pytest.mark.parametrize("use_dora", [False, True])
def test_lora_is_trained_saved_loaded_and_merged(pytorch, use_dora):
    llama(pytorch).save_pretrained("base")
    load = transformers.AutoModelForCausalLM.from_pretrained
    config = peft.LoraConfig(r=2, task_type="CAUSAL_LM", use_dora=use_dora)
    model = pytorch.copy_weights(peft.get_peft_model(load("base"), config))
    ids = tokenizer()(TEXTS[3], return_tensors="pt").input_ids
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)
    for _ in range(2):
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        pytorch.check(loss)
    model.save_pretrained("adapter")
    merged = peft.PeftModel.from_pretrained(load("base"), "adapter").merge_and_unload()
    pytorch.check(merged(ids).logits, atol=1e-4)
