"""Fine-tune a small published encoder with transformers' Trainer, to tell praise from complaints.

pip install transformers accelerate
python examples/transformers_finetune.py
"""

import itertools
import tempfile

from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    set_seed,
)

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
THINGS = "film", "meal", "hotel", "book", "concert", "service", "journey", "game"
TRAINING_WORDS = ("awful", "boring", "poor", "terrible"), ("great", "lovely", "superb", "excellent")
TEST_WORDS = ("dreadful", "bad"), ("wonderful", "fantastic")

set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=2)


def reviews(words):
    return [
        {**tokenizer(f"The {thing} was {word}."), "label": label}
        for label, choices in enumerate(words)
        for thing, word in itertools.product(THINGS, choices)
    ]


def accuracy(result):
    return {"accuracy": (result.predictions.argmax(1) == result.label_ids).mean()}


with tempfile.TemporaryDirectory() as folder:
    settings = TrainingArguments(
        folder, num_train_epochs=3, learning_rate=1e-4, save_strategy="no", report_to="none"
    )
    trainer = Trainer(
        model,
        settings,
        train_dataset=reviews(TRAINING_WORDS),
        processing_class=tokenizer,
        compute_metrics=accuracy,
    )
    trainer.train()
    print(f"accuracy on new words: {trainer.evaluate(reviews(TEST_WORDS))['eval_accuracy']:.0%}")
