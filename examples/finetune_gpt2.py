"""Teach the Hub's distilgpt2 to say what a Python function does, with LoRA.

It downloads 353 MB once. The prompts and answers come from Python's standard library.

Run: pip install torch transformers && python examples/finetune_gpt2.py
"""

import argparse
from pathlib import Path

import optax
from docstrings import prompts_and_answers
from transformers import AutoModelForCausalLM, AutoTokenizer

import adapters

NAME, LONGEST, HELD_OUT = "distilbert/distilgpt2", 256, 32


def main() -> None:
    parser = argparse.ArgumentParser(description="Tune distilgpt2 on prompts and answers.")
    parser.add_argument("--steps", type=int, default=40, help="default: 40")
    parser.add_argument("--save", type=Path, default=Path("gpt2-lora.safetensors"))
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    tokenizer, examples = AutoTokenizer.from_pretrained(NAME), []
    for prompt, answer in prompts_and_answers():
        given, wanted = tokenizer([prompt, answer + tokenizer.eos_token], verbose=False).input_ids
        if len(given + wanted) <= LONGEST:  # The label -100 leaves the prompt unscored.
            examples.append({"input_ids": given + wanted, "labels": [-100] * len(given) + wanted})
    test, train = examples[:HELD_OUT], examples[HELD_OUT:]

    net = adapters.lora(AutoModelForCausalLM.from_pretrained(NAME), "*/c_attn/weight", rank=8)
    optimizer = optax.adamw(optax.cosine_decay_schedule(3e-3, args.steps))
    model = adapters.Model(net, metrics=["perplexity"], optimizer=optimizer, pad=0)
    before = model.evaluate(test, batch_size=8)["perplexity"]
    model.fit(train, batch_size=8, max_steps=args.steps, log_every=10)
    after = model.evaluate(test, batch_size=8)["perplexity"]
    model.save(args.save, trainable_only=True)

    prompt = tokenizer(prompts_and_answers()[0][0], return_tensors="pt")
    written = model.to_module().generate(**prompt, max_new_tokens=20, pad_token_id=0)  # PyTorch.
    print(tokenizer.decode(written[0], skip_special_tokens=True))
    print(f"Saved {args.save.stat().st_size / 1e6:.1f} MB to {args.save}.")
    print(f"Held-out perplexity: {after:.1f} (before tuning: {before:.1f})")
    if after >= before:
        raise SystemExit("Expected the perplexity to fall. Try more --steps.")


if __name__ == "__main__":
    main()
