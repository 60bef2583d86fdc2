"""Fine-tune a text classifier from the Hugging Face Hub, and hand the result back to PyTorch.

It learns which package of Python's standard library a docstring is from, and downloads 91 MB once.
The rate warms up, the run stops on scikit-learn's macro F1, and the best three checkpoints stay.

Run: pip install torch transformers && python examples/finetune_minilm.py
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import optax
import torch
from docstrings import PACKAGES, by_package
from sklearn.metrics import f1_score
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import adapters
from adapters.callbacks import EarlyStopping, ModelCheckpoint

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SPLITS = {"test": slice(192), "validation": slice(192, 320), "train": slice(320, None)}

parser = argparse.ArgumentParser(description="Fine-tune MiniLM to classify docstrings.")
parser.add_argument("--save", type=Path, default=Path("minilm-tuned"), help="a folder")
parser.add_argument("--epochs", type=int, default=6, help="the most; default: 6")
args = parser.parse_args()

texts, labels = by_package()
tokenizer = AutoTokenizer.from_pretrained(NAME)
data = {**tokenizer(texts, truncation=True, max_length=32), "labels": labels}
test, validation, train = ({key: data[key][rows] for key in data} for rows in SPLITS.values())

torch.manual_seed(0)  # For the new head.
f1 = adapters.metrics.Whole(partial(f1_score, average="macro"), lambda logits: logits.argmax(-1))
model = adapters.Model(
    AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=len(PACKAGES)),
    metrics=["accuracy", f1],
    optimizer=lambda total_steps: optax.adamw(
        optax.warmup_cosine_decay_schedule(0, 2e-4, total_steps // 10, total_steps)
    ),
    clip_norm=1.0,
)
files = args.save / "checkpoints" / "epoch-{epoch}.safetensors"
best = ModelCheckpoint(files, "val_f1_score", save_weights_only=True, keep=3)
hooks = [EarlyStopping("val_f1_score", patience=2), best]
model.fit(
    train, epochs=args.epochs, drop_remainder=True, validation_data=validation, callbacks=hooks
)
model.load(best.best_path)
model.to_module().save_pretrained(args.save)
tokenizer.save_pretrained(args.save)

logits = model.predict(test).logits
reloaded = AutoModelForSequenceClassification.from_pretrained(args.save)
with torch.no_grad():
    theirs = reloaded(**tokenizer.pad(test, return_tensors="pt")).logits
difference = np.abs(logits - theirs.numpy()).max()
accuracy = (logits.argmax(-1) == test["labels"]).mean()
baseline = np.bincount(test["labels"]).max() / len(logits)

print(f"{best.best_path} was the best, with a macro F1 of {best.best:.3f} in validation.")
print(f"PyTorch reloaded {args.save}; its logits differ by at most {difference:.1e}.")
print(f"Held-out accuracy: {accuracy:.3f} (always the commonest package: {baseline:.3f})")
if difference > 1e-4 or accuracy < 2 * baseline:
    raise SystemExit("Expected equal logits, and twice the baseline's accuracy.")
