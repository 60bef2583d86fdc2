"""Many models: an ensemble against one after another, and a second model against the first."""

import functools
import json
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import loops
import networks
import numpy as np
import optax
from timing import heading, judged, race, row
from workloads import WORKLOADS, Workload

import adapters

MEMBERS = {"tiny": 32, "mlp": 8, "cnn": 4}


def rates(count: int) -> np.ndarray:
    return np.geomspace(1e-4, 1e-2, count)


def build(work: Workload, seed: int, rate: float) -> adapters.Model:
    net = networks.linen(work)
    return adapters.Model(net, "crossentropy", ["accuracy"], optax.adam(rate), seed=seed)


def fit(work: Workload, model: Any) -> None:
    model.fit(work.x, work.y, batch_size=work.batch_size, epochs=work.epochs, verbose=0)


def ensemble(work: Workload, count: int) -> Callable[[], None]:
    many = adapters.Ensemble(functools.partial(build, work), seed=range(count), rate=rates(count))
    return functools.partial(fit, work, many)


def in_turn(work: Workload, count: int) -> Callable[[], Any]:
    models = [build(work, seed, rate) for seed, rate in enumerate(rates(count))]
    return lambda: [fit(work, model) for model in models]


def vmapped(work: Workload, count: int) -> Callable[[], None]:
    """By hand: a `scan` over an epoch of steps under `vmap`. Each member has its own shuffle."""
    net, adam, orders = networks.linen(work), optax.scale_by_adam(), loops.shuffles(work)
    x, y = jnp.asarray(work.x), jnp.asarray(work.y)
    params = jax.vmap(net.init, (0, None))(jax.random.split(jax.random.key(0), count), x[:1])
    state = [params, jax.vmap(adam.init)(params)]

    def step(carry: Any, rate: Any, x: Any, y: Any) -> Any:
        params, opt_state, sums = carry
        grads, figures = jax.grad(lambda p: loops.score(net.apply(p, x), y), has_aux=True)(params)
        updates, opt_state = adam.update(grads, opt_state)
        return jax.tree.map(lambda p, u: p - rate * u, params, updates), opt_state, sums + figures

    @functools.partial(jax.jit, donate_argnums=0)
    def epoch(carry: Any, x: Any, y: Any, order: Any) -> Any:
        def one(carry: Any, rows: Any) -> Any:
            return jax.vmap(step)(carry, rates(count), x[rows], y[rows]), None

        return jax.lax.scan(one, carry, order)[0]

    def train() -> None:
        for _ in range(work.epochs):
            order = np.stack([next(orders) for _ in range(count)], axis=1)
            *state[:], sums = epoch((*state, np.zeros((count, 2), np.float32)), x, y, order)
            np.asarray(sums)

    return train


def seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def in_new_process(*arguments: str) -> list[float]:
    """What this file prints as a program, where nothing has been compiled yet."""
    done = subprocess.run([sys.executable, __file__, *arguments], capture_output=True, check=True)
    return json.loads(done.stdout)


def cold(way: str, name: str) -> list[float]:
    work = WORKLOADS[name]()
    networks.linen(work)  # Importing is no part of any contestant's time.
    if way == "twice":
        return [seconds(lambda: fit(work._replace(epochs=1), loops.model(work))) for _ in range(2)]
    make = {"ensemble": ensemble, "in turn": in_turn}[way]
    return [seconds(lambda: make(work, MEMBERS[name])())]


def ensembles(rounds: int) -> None:
    heading(
        "Members with their own seeds and rates",
        [
            *("workload", "members", "first `fit`, ms", "one after another / first `fit`"),
            *("one after another / warm `fit`", "warm `fit` / `vmap` by hand"),
        ],
    )
    for name, count in MEMBERS.items():
        work, is_tiny, has_target = WORKLOADS[name](), name == "tiny", name in ("tiny", "cnn")
        first = np.array(
            [
                in_new_process("ensemble", name) + in_new_process("in turn", name)
                for _ in range(3 if has_target else 1)
            ]
        )
        contestants = {"ours": ensemble(work, count), "in turn": in_turn(work, count)}
        if name != "cnn":  # By hand, its convolutions would fall into the trap of a CPU's loops.
            contestants["vmap"] = vmapped(work, count)
        t = race(contestants, rounds)
        gain = judged(np.median(first[:, 1] / first[:, 0]), at_least=6 if is_tiny else has_target)
        warm = judged(t["in turn"] / t["ours"], at_least=name == "cnn")
        by_hand = judged(t["ours"] / t["vmap"], 1.15 if is_tiny else np.inf) if "vmap" in t else ""
        row([name, count, 1e3 * np.median(first[:, 0]), gain, warm, by_hand])


def second_model(rounds: int) -> None:
    heading(
        "A new `Model` to the end of its first epoch, milliseconds",
        ["workload", "the first", "a second, equal one", "second / first"],
    )
    for name in WORKLOADS:
        times = 1e3 * np.array([in_new_process("twice", name) for _ in range(3)])
        row([name, *np.median(times, axis=0), judged(np.median(times[:, 1] / times[:, 0]), 0.35)])


if __name__ == "__main__":
    print(json.dumps(cold(*sys.argv[1:])))
