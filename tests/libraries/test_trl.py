import peft
import trl
from datasets import Dataset
from tiny_models import TEXTS, llama, tokenizer

SETTINGS = {
    "max_steps": 2,
    "learning_rate": 1e-2,
    "per_device_train_batch_size": 4,  # all of the data, so that its order does not matter
    "bf16": False,
    "report_to": "none",
    "save_strategy": "no",
}


def test_supervised_fine_tuning_with_lora(pytorch):
    trainer = trl.SFTTrainer(
        llama(pytorch),
        trl.SFTConfig("run", **SETTINGS),
        train_dataset=Dataset.from_dict({"text": TEXTS}),
        processing_class=tokenizer(eos_token="[UNK]"),
        peft_config=peft.LoraConfig(r=2),
    )
    pytorch.copy_weights(trainer.model)
    pytorch.check(trainer.train().training_loss, 1e-3)


def test_direct_preference_optimisation(pytorch):
    pairs = {"prompt": TEXTS, "chosen": [" good fun"] * 4, "rejected": [" dull"] * 4}
    trainer = trl.DPOTrainer(
        llama(pytorch),
        llama(pytorch),
        trl.DPOConfig("run", **SETTINGS),
        train_dataset=Dataset.from_dict(pairs),
        processing_class=tokenizer(eos_token="[UNK]"),
    )
    pytorch.check(trainer.train().training_loss, 1e-3)
