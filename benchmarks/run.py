"""Speed against hand-written loops and Keras, as ratios within one run.

    python benchmarks/run.py [section ...]

A value that misses its target is marked. Close other programs first.
"""

import argparse
import contextlib
import functools
import os
import platform
import tempfile
from collections.abc import Callable
from typing import Any

import growth
import jax
import jax.numpy as jnp
import long_runs
import loops
import many
import networks
import numpy as np
from timing import heading, judged, race, row
from workloads import UNTUNED, WORKLOADS, Workload

from adapters.callbacks import CSVLogger, EarlyStopping, LambdaCallback

OVER_KERAS = {"tiny": 10, "deep": 3}
AGAINST_HAND = ["ours / best by hand", "ms an epoch above 1.05"]


def per_step(work: Workload, contestants: dict[str, loops.Train], rounds: int) -> dict[str, float]:
    """Microseconds per training step."""
    runs = {name: functools.partial(train, work.epochs) for name, train in contestants.items()}
    return {name: 1e6 * s / work.epochs / work.steps for name, s in race(runs, rounds).items()}


def turns(name: str, rounds: int) -> int:
    """The two workloads with short runs are the noisiest, and the cheapest to repeat."""
    return rounds * (2 if name in ("tiny", "deep") else 1)


def against_hand(work: Workload, ours: float, by_hand: float) -> list[object]:
    """The ratio of microseconds per step, and the milliseconds an epoch above 1.05 times theirs."""
    return [f"{ours / by_hand:.2f}", judged(max(ours - 1.05 * by_hand, 0) * work.steps / 1e3, 1)]


def hand_written(work: Workload) -> dict[str, loops.Train]:
    return {"jit": loops.jit_loop(work), "scan": loops.scan(work), "scan x4": loops.scan(work, 4)}


def training(rounds: int) -> None:
    peers = ["jit", "scan", "scan x4", "Keras", "Keras x32", "nnx.jit", "filter_jit"]
    heading(
        "Warm `fit`, microseconds per step",
        ["workload", "ours", *peers, *AGAINST_HAND, "Keras / ours"],
    )
    for name, make in WORKLOADS.items():
        work = make()
        contestants = {"ours": loops.ours(work), **hand_written(work)}
        contestants |= {"Keras": loops.keras(work), "Keras x32": loops.keras(work, 32)}
        contestants |= {"nnx.jit": loops.nnx_jit(work), "filter_jit": loops.filter_jit(work)}
        t = per_step(work, contestants, turns(name, rounds))
        by_hand = against_hand(work, t["ours"], min(t["jit"], t["scan"], t["scan x4"]))
        over_keras = judged(t["Keras"] / t["ours"], at_least=OVER_KERAS.get(name, 1))
        row([name, *t.values(), *by_hand, over_keras])


def untuned(rounds: int) -> None:
    heading(
        "Shapes that the rule was not tuned on, microseconds per step",
        ["workload", "ours", "jit", "scan", "scan x4", "Keras", *AGAINST_HAND, "Keras / ours"],
    )
    for name, make in UNTUNED.items():
        work = make()
        contestants = {"ours": loops.ours(work), **hand_written(work), "Keras": loops.keras(work)}
        ours, *by_hand, keras = per_step(work, contestants, 2 * rounds).values()
        ratios = *against_hand(work, ours, min(by_hand)), judged(keras / ours, at_least=1)
        row([name, ours, *by_hand, keras, *ratios])


def backends(rounds: int) -> None:
    names = ["nnx", "haiku", "equinox", "treex", "keras", "module", "function"]
    heading("Warm `fit` of each backend / linen", ["workload", *names])
    for name in ("tiny", "deep", "mlp"):
        work = WORKLOADS[name]()
        contestants = {key: loops.ours(work, getattr(networks, key)) for key in ["linen", *names]}
        t = per_step(work, contestants, turns(name, rounds))
        row([name, *(judged(t[key] / t["linen"], 1.1) for key in names)])


class Terminal:
    """Passes for a terminal, so that the bar is drawn, and writes to the null device."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def isatty(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


def extras(rounds: int) -> None:
    heading(
        "Other ways to call `fit`",
        [
            "workload",
            "bar and callbacks / none",
            "generator / `jit` loop on it",
            "one epoch a call / best by hand",
        ],
    )
    for name, make in WORKLOADS.items():
        work = make()
        with tempfile.TemporaryDirectory() as folder, open(os.devnull, "w") as null:
            hooks = [EarlyStopping("loss", patience=1000), CSVLogger(f"{folder}/log.csv")]
            plain = loops.ours(work)
            contestants = {
                "plain": plain,
                "dressed": functools.partial(plain, verbose=1, callbacks=hooks),
                "stream": loops.ours_from_stream(work),
                "jit stream": loops.jit_loop(work, from_stream=True),
                "singly": lambda epochs, plain=plain: [plain(1) for _ in range(epochs)],
                "best": loops.jit_loop(work) if name == "cnn" else loops.scan(work),
            }
            with contextlib.redirect_stdout(Terminal(null)):
                t = per_step(work, contestants, turns(name, rounds))
        dressed, stream = (
            judged(t["dressed"] / t["plain"], 1.05),
            judged(t["stream"] / t["jit stream"], 1),
        )
        row([name, dressed, stream, judged(t["singly"] / t["best"], 1.15)])


def logging(rounds: int) -> None:
    heading(
        "A log every 50 steps / none",
        ["workload", "by epochs", "by steps", "with an `on_log` of your own"],
    )
    listener = LambdaCallback(on_log=lambda step, logs: None)
    for name in ("tiny", "deep", "mlp"):
        work = WORKLOADS[name]()
        plain, logged = loops.ours(work), loops.ours(work)
        contestants = {
            "plain": plain,
            "epochs": functools.partial(logged, log_every=50),
            "steps": loops.ours_by_steps(work, log_every=50),
            "heard": loops.ours_by_steps(work, log_every=50, callbacks=[listener]),
        }
        t = per_step(work, contestants, 2 * turns(name, rounds))
        target = 1.05 if name == "deep" else float("inf")
        row([name, *(judged(t[key] / t["plain"], target) for key in ("epochs", "steps", "heard"))])


def inference_by_hand(work: Workload, params: Any) -> dict[str, Callable[[], Any]]:
    """From NumPy arrays to NumPy results, as `evaluate` and `predict` go."""
    net = networks.linen(work)
    x, y = (a.reshape(work.steps, work.batch_size, *a.shape[1:]) for a in (work.x, work.y))
    forward = jax.jit(lambda params, x: net.apply({"params": params}, x))
    test = jax.jit(lambda params, sums, x, y: sums + loops.score(forward(params, x), y)[1])
    mapped = jax.jit(lambda params, x: jax.lax.map(functools.partial(forward, params), x))

    @jax.jit
    def scanned(params: Any, x: Any, y: Any) -> Any:
        return jax.lax.scan(lambda s, b: (test(params, s, *b), None), jnp.zeros(2), (x, y))[0]

    def looped() -> Any:
        sums = np.zeros(2, np.float32)
        for batch in zip(x, y, strict=True):
            sums = test(params, sums, *batch)
        return np.asarray(sums)

    return {
        "test loop": looped,
        "test scan": lambda: np.asarray(scanned(params, x, y)),
        "predict loop": lambda: np.concatenate([forward(params, batch) for batch in x]),
        "predict scan": lambda: np.asarray(mapped(params, x)),
        "bare": lambda: [np.asarray(forward(params, work.x[:1])) for _ in range(200)],
    }


def inference(rounds: int) -> None:
    heading(
        "Inference / hand-written",
        ["workload", "rows", "`evaluate`", "bulk `predict`", "`predict` of one row"],
    )
    cases = [(name, 1) for name in WORKLOADS] + [("tiny", 50), ("deep", 50)]
    for name, copies in cases:
        work = WORKLOADS[name]()
        work = work._replace(
            x=np.concatenate([work.x] * copies), y=np.concatenate([work.y] * copies)
        )
        model, size = loops.model(work), work.batch_size
        model.init(work.x)
        contestants = {
            "evaluate": functools.partial(
                model.evaluate, work.x, work.y, batch_size=size, verbose=0
            ),
            "predict": functools.partial(model.predict, work.x, batch_size=size),
            "one": lambda model=model, work=work: [model.predict(work.x[:1]) for _ in range(200)],
        }
        t = race(contestants | inference_by_hand(work, model.params), 3 * rounds)
        evaluate = judged(t["evaluate"] / min(t["test loop"], t["test scan"]), 1.15)
        predict = judged(t["predict"] / min(t["predict loop"], t["predict scan"]), 1.15)
        row([name, f"{len(work.x):,}", evaluate, predict, judged(t["one"] / t["bare"], 3)])


SECTIONS: dict[str, Callable[[int], None]] = {
    "training": training,
    "untuned": untuned,
    "backends": backends,
    "extras": extras,
    "logging": logging,
    "inference": inference,
    "ensembles": many.ensembles,
    "second": many.second_model,
    "startup": growth.startup,
    "scaling": growth.scaling,
    "memory": growth.memory,
    "long": long_runs.long_runs,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--rounds", type=int, default=5, help="timed turns of each contestant")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - SECTIONS.keys():
        parser.error(f"there is no section {unknown.pop()!r}; choose from {', '.join(SECTIONS)}")
    device = f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores"
    print(f"JAX {jax.__version__}, Python {platform.python_version()}, {device}")
    for section in arguments.sections or SECTIONS:
        SECTIONS[section](arguments.rounds)
