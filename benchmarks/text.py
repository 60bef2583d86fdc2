"""Real text of different lengths under `fit` and `predict`, beside PyTorch and a loop in JAX.

All take the same examples in float32, with AdamW and with the module's own dropout.

Run: python benchmarks/text.py [lora nnx classify untuned memory]
"""

import os

os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # Or PyTorch's idle threads spin, on others' time.

import collections
import contextlib
import copy
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import peft
import torch
import transformers
from flax import nnx
from timing import heading, judged, race, row

import adapters

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import docstrings
import gpt2

GPT2, MINILM = "distilbert/distilgpt2", "sentence-transformers/all-MiniLM-L6-v2"
ROWS, BATCHES, LONGEST, ROUNDS, RATE, RANK = 8, 12, 256, 2, 1e-4, 8
Examples = list[dict[str, Any]]
Run = Callable[[], object]


def prompts(name: str, lengths: range = range(LONGEST + 1)) -> Examples:
    """Only the answers are scored. For an encoder and a decoder, they are the labels alone."""
    tokenizer, examples = transformers.AutoTokenizer.from_pretrained(name), []
    for pair in docstrings.prompts_and_answers():
        ids, labels = tokenizer(pair).input_ids
        if not transformers.AutoConfig.from_pretrained(name).is_encoder_decoder:
            answer = [*labels, tokenizer.eos_token_id]
            ids, labels = ids + answer, [-100] * len(ids) + answer
        if len(ids) in lengths:
            examples.append({"input_ids": ids, "attention_mask": [1] * len(ids), "labels": labels})
        if len(examples) == ROWS * BATCHES:
            break
    return examples


def sentences(name: str, count: int) -> Examples:
    texts, labels = (part[:count] for part in docstrings.by_package())
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        texts, truncation=True, max_length=128
    )
    return [{k: v[i] for k, v in tokens.items()} | {"labels": n} for i, n in enumerate(labels)]


def spread(examples: Examples) -> str:
    lengths = [len(one["input_ids"]) for one in examples]
    least, median, most = np.percentile(lengths, [0, 50, 100]).astype(int)
    return f"{len(lengths)} examples of {least} to {most} tokens, median {median}"


def padded(examples: Examples, key: str, length: int = 0) -> np.ndarray:
    length, fill = length or max(len(one[key]) for one in examples), -100 * (key == "labels")
    return np.array([one[key] + [fill] * (length - len(one[key])) for one in examples])


def batches(examples: Examples, grouped: bool = False) -> list[Examples]:
    """At random, or sorted by length, which is the best that grouping can do."""
    order = np.random.default_rng(0).permutation(len(examples)).tolist()
    order = sorted(order, key=lambda i: len(examples[i]["input_ids"])) if grouped else order
    return [[examples[i] for i in order[at : at + ROWS]] for at in range(0, len(order), ROWS)]


def with_peft(net: Any, layers: list[str], groups: list[Examples]) -> Run:
    is_gpt2 = net.config.model_type == "gpt2"
    config = peft.LoraConfig(r=RANK, target_modules=layers, fan_in_fan_out=is_gpt2)
    net = peft.get_peft_model(copy.deepcopy(net), config).train()
    optimizer = torch.optim.AdamW(
        [p for p in net.parameters() if p.requires_grad], RATE, fused=True
    )

    def epoch() -> None:
        for group in groups:
            tensors = {key: torch.tensor(padded(group, key)) for key in group[0]}
            net(**tensors, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return epoch


@contextlib.contextmanager
def compiling() -> Iterator[collections.Counter[str]]:
    """The seconds that go into each stage of making programs. Inner traces count once."""
    seconds, spans, export = collections.Counter[str](), [], torch.export.export
    stages = {"jaxpr_trace": "trace", "to_mlir": "lower", "backend_compile": "compile"}

    def note(event: str, start: float, end: float, **_: Any) -> None:
        spans.extend((name, start, end) for part, name in stages.items() if part in event)

    def timed_export(*args: Any, **kwargs: Any) -> Any:
        start, program = time.time(), export(*args, **kwargs)
        spans.append(("export", start, time.time()))
        return program

    jax.monitoring.register_event_time_span_listener(note)
    torch.export.export = timed_export
    yield seconds
    torch.export.export = export
    jax.monitoring.unregister_event_time_span_listener(note)
    for name in ("export", *stages.values()):
        reached = 0.0
        for _, start, end in sorted(span for span in spans if span[0] == name):
            seconds[name] += max(end - max(start, reached), 0)
            reached = max(reached, end)
    seconds["trace"] -= seconds["export"]


def lora(name: str = GPT2, layers: Any = ("c_attn",), lengths: range = range(LONGEST + 1)) -> None:
    examples = prompts(name, lengths)
    is_causal = len(examples[0]["labels"]) == len(examples[0]["input_ids"])
    kind = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForSeq2SeqLM
    net, start = kind.from_pretrained(name), time.perf_counter()
    with compiling() as seconds:
        tuned = adapters.lora(net, [f"*/{layer}/weight" for layer in layers], rank=RANK)
        model = adapters.Model(tuned, optimizer=optax.adamw(RATE))
        (fit := lambda: model.fit(examples, batch_size=ROWS, verbose=0))()
    first = time.perf_counter() - start
    others = {str(g): with_peft(net, [*layers], batches(examples, g)) for g in (False, True)}
    ours, each, grouped = race({"fit": fit, **others}, ROUNDS).values()
    heading(f"LoRA on {name}: {spread(examples)}", ["What", "Result", "Target"])
    row(["A warm step, ms", 1e3 * ours / BATCHES, ""])
    row(["Speed-up over PEFT, padding each batch", judged(each / ours, at_least=2), "2"])
    row(["Speed-up over PEFT, grouped by length", judged(grouped / ours, at_least=1.1), "1.1"])
    row(["Start-up, in warm steps", judged((first - ours) / ours * BATCHES, 20), "20"])
    where = ", ".join(f"{stage} {own:.1f}" for stage, own in seconds.items())
    row(["Start-up, s", f"{first - ours:.1f}: {where}", ""])


def in_nnx() -> None:
    from huggingface_hub import hf_hub_download

    examples = prompts(GPT2)
    x, y = [one["input_ids"][:-1] for one in examples], [one["labels"][1:] for one in examples]
    tuned = adapters.lora(
        nnx.eval_shape(lambda: gpt2.GPT2(nnx.Rngs(0))), "h/*/attn/[qkv]", rank=RANK
    )
    loss, optimizer = adapters.losses.Crossentropy(ignore_label=-100), optax.adamw(RATE)
    model = adapters.Model(tuned, loss, optimizer=optimizer, pad=0)
    model.load_weights(hf_hub_download(GPT2, "model.safetensors"), rename=gpt2.from_pytorch)
    model.init(x)

    module = model.to_module()
    for block in module.h:
        for name in "qkv":
            base, rngs = getattr(block.attn, name), nnx.Rngs(0)
            setattr(
                block.attn,
                name,
                nnx.LoRA(gpt2.WIDTH, RANK, gpt2.WIDTH, base_module=base, rngs=rngs),
            )
    graph, factors, frozen = nnx.split(module, nnx.LoRAParam, ...)

    @jax.jit
    def step(factors: Any, state: Any, frozen: Any, tokens: Any, labels: Any) -> Any:
        def mean_loss(factors: Any) -> jax.Array:
            logits, scored = nnx.merge(graph, factors, frozen)(tokens), labels >= 0
            values = optax.softmax_cross_entropy_with_integer_labels(logits, labels * scored)
            return (values * scored).sum() / scored.sum()

        updates, state = optimizer.update(jax.grad(mean_loss)(factors), state, factors)
        return optax.apply_updates(factors, updates), state

    def by_hand() -> None:
        carried = factors, optimizer.init(factors)
        for group in batches(examples):
            tokens, labels = (padded(group, key, LONGEST + 1) for key in ("input_ids", "labels"))
            carried = step(*carried, frozen, tokens[:, :-1], labels[:, 1:])
        jax.block_until_ready(carried)

    contestants = {"fit": lambda: model.fit(x, y, batch_size=ROWS, verbose=0), "by hand": by_hand}
    ours, theirs = race(contestants, ROUNDS).values()
    heading(f"LoRA on {GPT2} in NNX: {spread(examples)}", ["What", "Result", "Target"])
    row(["A warm step, ms", 1e3 * ours / BATCHES, ""])
    row([f"Speed-up over a loop padded to {LONGEST}", judged(theirs / ours, at_least=2.5), "2.5"])


def classify(name: str = MINILM, count: int = 1024, rows: int = 32) -> None:
    examples = sentences(name, count)
    net = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=5)
    model = adapters.Model(net, optimizer=optax.adamw(RATE))
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": True}
    sizes = {f"per_device_{mode}_batch_size": rows for mode in ("train", "eval")}
    arguments = transformers.TrainingArguments(
        tempfile.gettempdir(), num_train_epochs=1, max_grad_norm=0, **sizes, **quiet
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    trainer = transformers.Trainer(
        net, arguments, train_dataset=examples, processing_class=tokenizer
    )
    trainer.remove_callback(transformers.PrinterCallback)
    ours = {
        "fit": lambda: model.fit(examples, batch_size=rows, verbose=0),
        "predict": lambda: model.predict(examples, batch_size=rows, verbose=0),
    }
    theirs = {"fit": (trainer.train, 1.5), "predict": (lambda: trainer.predict(examples), 2)}
    columns = ["Call", "Seconds", "Speed-up over the Trainer", "Target"]
    heading(f"Classifying with {name}, in batches of {rows}: {spread(examples)}", columns)
    for call, (other, target) in theirs.items():
        own, peer = race({"ours": ours[call], "theirs": other}, ROUNDS + 1).values()
        row([call, f"{own:.1f}", judged(peer / own, at_least=target), str(target)])


def untuned() -> None:
    lora("google-t5/t5-small", ("q", "v"), range(60, 513))
    classify("distilbert/distilbert-base-uncased", 256, 16)


def memory(classes: int = 50_000, width: int = 256) -> None:
    def tied(params: Any, tokens: jax.Array) -> jax.Array:
        return jax.nn.gelu(params["table"][tokens] @ params["dense"]) @ params["table"].T

    params = {"table": np.zeros((classes, width), "f"), "dense": np.zeros((width, width), "f")}
    model = adapters.Model(tied, "crossentropy", ["accuracy", "perplexity"], "adam", params=params)
    tokens = jax.ShapeDtypeStruct((8, 1024), "int32")
    with contextlib.redirect_stdout(None):
        used = model.inspect(tokens, tokens).memory["temporaries"]
    heading(f"8,192 tokens and {classes:,} classes, width {width}", ["What", "Result", "Target"])
    row(
        ["Temporaries, as a share of the logits", judged(used / (8192 * classes * 4), 0.25), "0.25"]
    )


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    parts = {
        "lora": lora,
        "nnx": in_nnx,
        "classify": classify,
        "untuned": untuned,
        "memory": memory,
    }
    for chosen in sys.argv[1:] or parts:
        parts[chosen]()
