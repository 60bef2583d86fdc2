"""The contestants. Each trains with Adam on shuffled rows, and reads loss and accuracy every epoch.

A contestant is a function of the workload, which returns a function that trains for some epochs.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import networks
import numpy as np
import optax
from workloads import Workload

Train = Callable[[int], Any]
RATE = 1e-3


def score(logits: Any, y: Any) -> tuple[Any, Any]:
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()
    return loss, jnp.stack([loss, (logits.argmax(-1) == y).mean()])


def shuffles(work: Workload) -> Iterator[np.ndarray]:
    """For each epoch, the rows of each step."""
    random = np.random.default_rng(0)
    while True:
        yield random.permutation(len(work.x)).astype(np.int32).reshape(-1, work.batch_size)


def stream(work: Workload) -> Callable[[], Iterator[Any]]:
    """A function that returns a generator of one epoch's batches."""
    orders = shuffles(work)
    return lambda: ((work.x[rows], work.y[rows]) for rows in next(orders))


def model(work: Workload, network: Any = networks.linen) -> Any:
    import adapters

    return adapters.Model(network(work), "crossentropy", ["accuracy"], optax.adam(RATE))


def ours(work: Workload, network: Any = networks.linen) -> Callable[..., Any]:
    fit = functools.partial(model(work, network).fit, work.x, work.y, batch_size=work.batch_size)
    return lambda epochs, verbose=0, **options: fit(epochs=epochs, verbose=verbose, **options)


def ours_by_steps(work: Workload, **options: Any) -> Train:
    own = model(work)
    fit = functools.partial(own.fit, work.x, work.y, batch_size=work.batch_size, **options)
    return lambda epochs: fit(max_steps=own.step + epochs * work.steps, verbose=0)


def ours_from_stream(work: Workload) -> Train:
    fit, batches = model(work).fit, stream(work)
    return lambda epochs: fit(batches, epochs=epochs, verbose=0)


def _by_hand(work: Workload) -> tuple[Any, Any]:
    net, optimizer = networks.linen(work), optax.adam(RATE)
    params = net.init(jax.random.key(0), work.x[:1])

    def step(carry: Any, x: Any, y: Any) -> Any:
        params, opt_state, sums = carry
        grads, figures = jax.grad(lambda p: score(net.apply(p, x), y), has_aux=True)(params)
        updates, opt_state = optimizer.update(grads, opt_state)
        return optax.apply_updates(params, updates), opt_state, sums + figures

    return step, [params, optimizer.init(params)]


def _epochs_of(state: list[Any], epoch: Callable[[Any], Any]) -> Train:
    def train(epochs: int) -> None:
        for _ in range(epochs):
            *state[:], sums = epoch((*state, np.zeros(2, np.float32)))
            np.asarray(sums)

    return train


def jit_loop(work: Workload, from_stream: bool = False) -> Train:
    """One call a step, with donated buffers. Unless streamed, the data stays on the device."""
    step, state = _by_hand(work)
    if from_stream:
        call, batches = jax.jit(step, donate_argnums=0), stream(work)
        return _epochs_of(state, lambda c: functools.reduce(lambda c, b: call(c, *b), batches(), c))
    x, y, orders = jnp.asarray(work.x), jnp.asarray(work.y), shuffles(work)
    call = jax.jit(lambda carry, x, y, rows: step(carry, x[rows], y[rows]), donate_argnums=0)
    return _epochs_of(
        state, lambda c: functools.reduce(lambda c, r: call(c, x, y, r), next(orders), c)
    )


def scan(work: Workload, unroll: int = 1) -> Train:
    """One call an epoch."""
    step, state = _by_hand(work)
    x, y, orders = jnp.asarray(work.x), jnp.asarray(work.y), shuffles(work)

    @functools.partial(jax.jit, donate_argnums=0)
    def epoch(carry: Any, x: Any, y: Any, order: Any) -> Any:
        return jax.lax.scan(lambda c, r: (step(c, x[r], y[r]), None), carry, order, unroll=unroll)[
            0
        ]

    return _epochs_of(state, lambda carry: epoch(carry, x, y, next(orders)))


def keras_model(work: Workload, steps_per_execution: int = 1) -> Any:
    import keras

    net = networks.keras(work)
    net.compile(
        keras.optimizers.Adam(RATE),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
        steps_per_execution=steps_per_execution,
    )
    return net


def keras(work: Workload, steps_per_execution: int = 1) -> Train:
    net = keras_model(work, steps_per_execution)
    return lambda epochs: net.fit(work.x, work.y, work.batch_size, epochs, verbose=0)


def nnx_jit(work: Workload) -> Train:
    """NNX's own loop, with the graph walk cached as its performance guide advises."""
    from flax import nnx

    net, batches = networks.nnx(work), stream(work)
    optimizer = nnx.Optimizer(net, optax.adam(RATE), wrt=nnx.Param)

    @nnx.jit
    def step(net: Any, optimizer: Any, sums: Any, x: Any, y: Any) -> Any:
        grads, figures = nnx.grad(lambda net: score(net(x), y), has_aux=True)(net)
        optimizer.update(net, grads)
        return sums + figures

    call = nnx.cached_partial(step, net, optimizer)
    return _epochs_of([], lambda c: [functools.reduce(lambda s, b: call(s, *b), batches(), c[0])])


def filter_jit(work: Workload) -> Train:
    """Equinox's own loop, with donated buffers."""
    import equinox as eqx

    net, optimizer, batches = networks.equinox(work), optax.adam(RATE), stream(work)

    @eqx.filter_jit(donate="all-except-first")
    def step(batch: Any, net: Any, opt_state: Any, sums: Any) -> Any:
        loss = eqx.filter_grad(lambda net: score(jax.vmap(net)(batch[0]), batch[1]), has_aux=True)
        grads, figures = loss(net)
        updates, opt_state = optimizer.update(grads, opt_state)
        return eqx.apply_updates(net, updates), opt_state, sums + figures

    state = [net, optimizer.init(eqx.filter(net, eqx.is_array))]
    return _epochs_of(state, lambda c: functools.reduce(lambda c, b: step(b, *c), batches(), c))
