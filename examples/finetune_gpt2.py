"""Teach distilgpt2 the style of Python's language reference, with LoRA.

It downloads 353 MB once. The text ships with Python.

Run: pip install huggingface_hub tokenizers && python examples/finetune_gpt2.py
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import jax
import numpy as np
import optax
from flax import nnx
from gpt2 import GPT2, from_pytorch
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import adapters

NAME, LENGTH, PROMPT = "distilbert/distilgpt2", 64, "A class is"


def pretrained(**options: object) -> adapters.Model:
    """The module starts as shapes alone, so the file's weights are the only ones ever made."""
    shapes = nnx.eval_shape(lambda: GPT2(nnx.Rngs(0)))
    model = adapters.Model(adapters.lora(shapes, "h/*/attn/*", rank=8), "crossentropy", **options)
    model.load_weights(hf_hub_download(NAME, "model.safetensors"), rename=from_pytorch)
    return model


def read_text(tokenizer: Tokenizer) -> list[tuple[np.ndarray, np.ndarray]]:
    """To test and to train on: rows of tokens, and the token after each."""
    # Topics repeat one another, so each paragraph counts once.
    paragraphs = {" ".join(p.split()) for topic in topics.values() for p in topic.split("\n\n")}
    prose = sorted(p for p in paragraphs if len(p) > 200 and p[0].isalpha())
    tokens = tokenizer.encode("\n".join(np.random.default_rng(0).permutation(prose))).ids
    rows = np.lib.stride_tricks.sliding_window_view(tokens, LENGTH + 1)[::LENGTH]
    return [(part[:, :-1], part[:, 1:]) for part in np.split(rows, [32])]


def sample(module: GPT2, tokenizer: Tokenizer, length: int = 32) -> str:
    """Plain NNX: the merged module has no need of this library."""
    prompt, forward = tokenizer.encode(PROMPT).ids, nnx.jit(GPT2.__call__)
    tokens = np.pad(prompt, (0, length - len(prompt)))
    for place in range(len(prompt), length):
        logits, best = jax.lax.top_k(forward(module, tokens[None])[0, place - 1], 20)
        tokens[place] = best[jax.random.categorical(jax.random.key(place), logits / 0.7)]
    return tokenizer.decode(tokens.tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description="Tune distilgpt2 with LoRA.")
    parser.add_argument("--steps", type=int, default=60, help="default: 60")
    parser.add_argument("--save", type=Path, default=Path("gpt2-lora.safetensors"))
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # From tokenizers 1.0 on. Transformers needs an older one.
        tokenizer = tokenizer.compile()
    test, train = read_text(tokenizer)
    model = pretrained(optimizer=optax.adam(optax.cosine_decay_schedule(2e-3, args.steps)))
    before = np.exp(model.evaluate(*test, batch_size=4)["loss"])
    print(f"Before: {sample(model.to_module(), tokenizer)!r}")

    model.fit(*train, batch_size=4, drop_remainder=True, max_steps=args.steps, log_every=20)
    model.save(args.save, trainable_only=True)

    served = pretrained()
    served.load(args.save)
    after = np.exp(served.evaluate(*test, batch_size=4)["loss"])
    print(f"After: {sample(served.to_module(), tokenizer)!r}")

    saved, whole = args.save.stat().st_size, sum(a.nbytes for a in jax.tree.leaves(served.params))
    print(f"Saved {saved / 1e6:.1f} MB to {args.save}: {saved / whole:.1%} of the model.")
    print(f"Held-out perplexity: {after:.1f} (before tuning: {before:.1f})")
    if after >= before:
        raise SystemExit("Expected the perplexity to fall. Try more --steps.")


if __name__ == "__main__":
    main()
