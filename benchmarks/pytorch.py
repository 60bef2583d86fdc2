"""PyTorch modules under `fit`, beside PyTorch's own loop and Hugging Face's Trainer.

All three train the same module on the same batches with AdamW, in float32 and with dropout on.

Run: python benchmarks/pytorch.py [minilm distilgpt2 resnet18 loading]
"""

import os

os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # Or PyTorch's idle threads spin, on others' time.

import copy
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import optax
import torch
import transformers
from timing import heading, judged, race, row

import adapters

STEPS, ROUNDS, RATE = 4, 4, 1e-5
MINILM, GPT2 = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
Data = dict[str, np.ndarray]
random = np.random.default_rng(0)


def tokens(rows: int, length: int) -> Data:
    """Rows that are between half full and full."""
    mask = np.arange(length) < random.integers(length // 2, length + 1, (STEPS * rows, 1))
    return {"input_ids": random.integers(1, 30_000, mask.shape) * mask, "attention_mask": mask * 1}


def minilm(rows: int = 32, length: int = 64) -> tuple[Any, Data]:
    net = transformers.AutoModelForSequenceClassification.from_pretrained(MINILM, num_labels=5)
    return net, tokens(rows, length) | {"labels": random.integers(5, size=STEPS * rows)}


def distilgpt2(rows: int = 4, length: int = 128) -> tuple[Any, Data]:
    net, data = transformers.AutoModelForCausalLM.from_pretrained(GPT2), tokens(rows, length)
    return net, data | {"labels": np.where(data["attention_mask"], data["input_ids"], -100)}


def resnet18(rows: int = 16, side: int = 224) -> tuple[Any, Data]:
    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
    config = transformers.ResNetConfig(**sizes, num_labels=10)
    pixels = random.normal(size=(STEPS * rows, 3, side, side)).astype("float32")
    data = {"pixel_values": pixels, "labels": random.integers(10, size=len(pixels))}
    return transformers.ResNetForImageClassification(config), data


# The function that makes each workload, its batch shapes, and its target beside PyTorch's loop.
WORKLOADS = {
    "minilm": (minilm, [(32, 64), (8, 256)], 1),
    "distilgpt2": (distilgpt2, [(4, 128), (8, 256)], 1),
    "resnet18": (resnet18, [(16, 224), (64, 64)], 1.2),
}


def with_fit(net: Any, data: Data, rows: int) -> Callable[[], object]:
    model = adapters.Model(net, optimizer=optax.adamw(RATE))
    return lambda: model.fit(data, batch_size=rows, verbose=0)


def by_hand(net: Any, data: Data, rows: int) -> Callable[[], object]:
    optimizer = torch.optim.AdamW(net.train().parameters(), RATE, fused=True)
    tensors = {name: torch.tensor(array) for name, array in data.items()}

    def epoch() -> None:
        for picks in torch.randperm(STEPS * rows).split(rows):
            net(**{name: tensor[picks] for name, tensor in tensors.items()}).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return epoch


def with_trainer(net: Any, data: Data, rows: int) -> Callable[[], object]:
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": True}
    arguments = transformers.TrainingArguments(
        tempfile.gettempdir(),
        per_device_train_batch_size=rows,
        num_train_epochs=1,
        learning_rate=RATE,
        max_grad_norm=0,
        **quiet,
    )
    examples = [{name: array[at] for name, array in data.items()} for at in range(STEPS * rows)]
    trainer = transformers.Trainer(net, arguments, train_dataset=examples)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer.train


def steps(names: list[str]) -> None:
    columns = "Time relative to PyTorch's loop", "Target", "Relative to the Trainer"
    heading("A warm step", ["Model, batch", "ms", *columns, "Start-up, s"])
    for name in names:
        make, shapes, target = WORKLOADS[name]
        for rows, size in shapes:
            net, data = make(rows, size)
            start = time.perf_counter()
            (ours := with_fit(net, data, rows))()
            first = time.perf_counter() - start
            others = {
                f.__name__: f(copy.deepcopy(net), data, rows) for f in (by_hand, with_trainer)
            }
            fit, loop, trainer = race({"fit": ours, **others}, ROUNDS).values()
            ratios = judged(fit / loop, target), str(target), judged(fit / trainer)
            row([f"{name}, {rows} by {size}", 1e3 * fit / STEPS, *ratios, first - fit])


def copies_while_loading(way: str) -> float:
    """The growth of this process's peak memory, as a multiple of the weights' size."""
    from huggingface_hub import hf_hub_download

    file, config = (
        hf_hub_download(GPT2, "model.safetensors"),
        transformers.AutoConfig.from_pretrained(GPT2),
    )
    small = transformers.GPT2Config(n_layer=1, n_embd=12, vocab_size=8)
    adapters.Model(transformers.AutoModelForCausalLM.from_config(small))  # All imports happen here.
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if way == "from_pretrained":
        adapters.Model(net := transformers.AutoModelForCausalLM.from_pretrained(GPT2))
    else:
        with torch.device("meta"):
            net = transformers.AutoModelForCausalLM.from_config(config)
        assert not adapters.Model(net).load_weights(file, strict=False).missing
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return 1024 * grown / sum(weight.nbytes for weight in net.parameters())


def loading() -> None:
    heading("Peak memory while loading distilgpt2", ["Way", "Copies of the weights"])
    for way in ("from_pretrained", "meta"):
        done = subprocess.run(
            [sys.executable, __file__, "--load", way], capture_output=True, check=True
        )
        row([way, f"{float(done.stdout):.2f}"])


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    chosen = sys.argv[1:] or [*WORKLOADS, "loading"]
    if chosen[0] == "--load":
        print(copies_while_loading(chosen[1]))
    else:
        if "loading" in chosen:  # First, since a child process starts with its parent's peak.
            loading()
        steps([name for name in chosen if name != "loading"])
