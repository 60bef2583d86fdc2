"""Teach the Hub's distilgpt2 to prefer a function's own docstring to another's, by DPO with LoRA.

The reference policy shares the model's weights, so one copy is held. It downloads 353 MB once.

Run: pip install torch transformers && python examples/finetune_dpo.py
"""

import itertools
import math

import jax
import optax
from docstrings import prompts_and_answers
from transformers import AutoModelForCausalLM, AutoTokenizer

import adapters

NAME, BETA, HELD_OUT = "distilbert/distilgpt2", 0.1, 64
KEYS = "chosen", "rejected"


def dpo(module, reference, batch: dict[str, jax.Array]):
    def log_probability(policy, key: str) -> jax.Array:
        tokens, is_answer = batch[key], batch[f"{key}_mask"]
        logits = policy(input_ids=tokens, use_cache=False).logits[:, :-1]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
        return -(losses * is_answer[:, 1:]).sum(-1)

    gains = [log_probability(module, key) - log_probability(reference, key) for key in KEYS]
    return -jax.nn.log_sigmoid(BETA * (gains[0] - gains[1])), {"preferred": gains[0] > gains[1]}


def main() -> None:
    tokenizer, examples = AutoTokenizer.from_pretrained(NAME), []
    pairs = [tokenizer(list(pair), verbose=False).input_ids for pair in prompts_and_answers()]
    for (prompt, own), (_, other) in itertools.pairwise(pairs):
        given, example = (
            prompt[:-5][:19] + prompt[-5:],
            {},
        )  # The function's start, and the question.
        for key, answer in zip(KEYS, (own[:8], other[:8]), strict=True):
            example |= {key: given + answer, f"{key}_mask": [0] * len(given) + [1] * len(answer)}
        examples.append(example)
    test, train = examples[:HELD_OUT], examples[HELD_OUT:]

    net = adapters.lora(AutoModelForCausalLM.from_pretrained(NAME), "*/c_attn/weight", rank=8)
    model = adapters.Model(net, dpo, None, optax.adam(2e-3), pad=0, inference="*")  # No dropout.
    before = model.evaluate(test, batch_size=8)["loss"]
    model.fit(train, batch_size=8, max_steps=40, log_every=10, drop_remainder=True)
    after = model.evaluate(test, batch_size=8)

    print(f"The right docstring gained more in {after['preferred']:.0%} of the held-out pairs.")
    print(f"Held-out loss: {after['loss']:.4f} (before tuning: {before:.4f}, and ln 2 is 0.6931)")
    if abs(before - math.log(2)) > 1e-4 or after["loss"] >= before:
        raise SystemExit("Expected the loss to start at ln 2, and to fall.")


if __name__ == "__main__":
    main()
