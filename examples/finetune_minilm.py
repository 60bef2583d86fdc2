"""Fine-tune a PyTorch model from the Hugging Face Hub, and hand the result back to PyTorch.

It learns which package of Python's standard library a docstring is from, and downloads 91 MB once.

Run: pip install torch transformers && python examples/finetune_minilm.py
"""

import argparse
from pathlib import Path

import numpy as np
import optax
import torch
from docstrings import PACKAGES, by_package
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import adapters

NAME = "sentence-transformers/all-MiniLM-L6-v2"
HELD_OUT = 256


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune MiniLM to classify docstrings.")
    parser.add_argument("--save", type=Path, default=Path("minilm-tuned"), help="a folder")
    folder = parser.parse_args().save

    texts, labels = by_package()
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    tokens = tokenizer(texts, truncation=True, max_length=32)
    data = {**tokens, "labels": labels}
    test = {name: column[:HELD_OUT] for name, column in data.items()}
    train = {name: column[HELD_OUT:] for name, column in data.items()}

    torch.manual_seed(0)  # For the new head.
    net = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=len(PACKAGES))
    model = adapters.Model(net, metrics=["accuracy"], optimizer=optax.adamw(1e-4))
    model.fit(train, epochs=3, drop_remainder=True, validation_data=test)
    model.to_module().save_pretrained(folder)
    tokenizer.save_pretrained(folder)

    logits = model.predict(test).logits
    reloaded = AutoModelForSequenceClassification.from_pretrained(folder)
    with torch.no_grad():
        theirs = reloaded(**tokenizer.pad(test, return_tensors="pt")).logits
    difference = np.abs(logits - theirs.numpy()).max()
    accuracy = (logits.argmax(-1) == test["labels"]).mean()
    baseline = np.bincount(test["labels"]).max() / HELD_OUT

    print(f"PyTorch reloaded {folder}; its logits differ by at most {difference:.1e}.")
    print(f"Held-out accuracy: {accuracy:.3f} (always the commonest package: {baseline:.3f})")
    if difference > 1e-4 or accuracy < 2 * baseline:
        raise SystemExit("Expected equal logits, and twice the baseline's accuracy.")


if __name__ == "__main__":
    main()
