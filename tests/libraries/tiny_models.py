"""Small Hugging Face models and a tokenizer, made on the spot so that nothing is downloaded."""

import tokenizers
import transformers

WORDS = ["[PAD]", "[UNK]", "good", "fun", "bad", "dull", "the", "film", "a", "was"]
TEXTS = ["the film was good", "a dull film", "fun", "the bad film was a bad film"]
SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.3,
    "pad_token_id": 0,
}


def tokenizer(**options):
    words = tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]")
    backend = tokenizers.Tokenizer(words)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.TokenizersBackend(
        tokenizer_object=backend, pad_token="[PAD]", model_max_length=32, **options
    )


def bert(pytorch, kind=transformers.BertForSequenceClassification, dropout=0.0):
    config = transformers.BertConfig(
        **SIZES, hidden_dropout_prob=dropout, attention_probs_dropout_prob=dropout
    )
    return pytorch.copy_weights(kind(config))


def llama(pytorch):
    config = transformers.LlamaConfig(
        **SIZES, num_key_value_heads=1, tie_word_embeddings=True, eos_token_id=None
    )
    return pytorch.copy_weights(transformers.LlamaForCausalLM(config)).eval()
