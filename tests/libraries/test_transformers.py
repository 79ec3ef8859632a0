import pytest
import torch
import transformers
from tiny_models import TEXTS, bert, llama, tokenizer


def test_a_pipeline_of_a_saved_model(pytorch):
    bert(pytorch).save_pretrained("model")
    tokenizer().save_pretrained("model")
    pipe = transformers.pipeline("text-classification", "model")
    pytorch.check([pipe(TEXTS[0]), pipe(TEXTS, batch_size=2)])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_beams": 2},
        {"do_sample": True, "top_k": 3, "top_p": 1e-4, "repetition_penalty": 1.5},  # one survivor
        {"cache_implementation": "static"},
    ],
    ids=["greedy", "beams", "sampling", "static cache"],
)
def test_generate(pytorch, options):
    batch = tokenizer(padding_side="left")(TEXTS[:2], padding=True, return_tensors="pt")
    output = llama(pytorch).generate(
        **batch, max_new_tokens=3, return_dict_in_generate=True, output_logits=True, **options
    )
    pytorch.check([output.sequences, output.logits], atol=1e-4)


def trainer(model, folder, **options):
    words = tokenizer()
    data = [{**words(text), "labels": n % 2} for n, text in enumerate(TEXTS * 2)]
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=4,
        save_steps=2,
        learning_rate=1e-2,
        per_device_train_batch_size=2,
        report_to="none",
        **options,
    )
    return transformers.Trainer(model, arguments, None, data, data, processing_class=words)


@pytest.mark.parametrize(
    "options",
    [{}, {"gradient_accumulation_steps": 2, "gradient_checkpointing": True}],
    ids=["plain", "accumulating and checkpointing"],
)
def test_trainer(pytorch, options):
    run = trainer(bert(pytorch), "run", train_sampling_strategy="sequential", **options)
    loss = run.train().training_loss
    run.save_model("final")
    saved = transformers.AutoModelForSequenceClassification.from_pretrained("final")
    pytorch.check([loss, run.evaluate()["eval_loss"], saved.classifier.weight], 1e-3, 1e-4)


def test_resuming_repeats_a_run_that_shuffles_and_drops_out(pytorch):
    whole = trainer(bert(pytorch, dropout=0.1), "whole")
    whole.train()
    resumed = trainer(bert(pytorch, dropout=0.1), "resumed")
    resumed.train(resume_from_checkpoint="whole/checkpoint-2")
    torch.testing.assert_close(resumed.model.classifier.weight, whole.model.classifier.weight)
