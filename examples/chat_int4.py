"""Chat with SmolLM2 in int4. Each reply is printed as it is generated, and Ctrl-D ends the chat.

Needs `pip install transformers`. The first run downloads 269 MB from the Hugging Face Hub.
"""

import argparse

import jitloom as jt

jt.alias("torch")

import torch  # noqa: E402
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer  # noqa: E402


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=256, help="the most in one reply")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    jt.quantize(model, "int4")
    model.forward = torch.compile(model.forward)
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)

    messages = []
    while True:
        try:
            messages.append({"role": "user", "content": input("> ")})
        except EOFError:
            return
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        tokens = model.generate(**prompt, max_new_tokens=arguments.tokens, streamer=streamer)
        reply = tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)
        messages.append({"role": "assistant", "content": reply})


if __name__ == "__main__":
    main()
