"""The optimizers that a name stands for: Keras's, with its defaults, made of Optax's parts."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from adapters._core.errors import listing, suggestion
from adapters._core.trees import Params

_B1, _B2, _EPSILON = 0.9, 0.999, 1e-7


def named_optimizer(name: str) -> optax.GradientTransformation:
    """One that exposes its learning rate."""
    if (key := name.lower()) not in _NAMED:
        raise ValueError(
            f"There is no optimizer called {name!r}.{suggestion(key, _NAMED)} Pass an Optax or "
            f"Keras optimizer, or choose from: {listing(sorted(_NAMED), limit=len(_NAMED))}."
        )

    def make(learning_rate: float) -> optax.GradientTransformation:
        return _NAMED[key](learning_rate)

    return optax.inject_hyperparams(make)(0.01 if key == "sgd" else 0.001)


def _adam(rate: float, weight_decay: float = 0.0) -> optax.GradientTransformation:
    def update(
        grads: Params, state: optax.ScaleByAdamState, params: Params = None
    ) -> tuple[Params, optax.ScaleByAdamState]:
        # Keras adds epsilon before it corrects the second moment's bias, and Optax after.
        epsilon = _EPSILON / jnp.sqrt(1 - _B2 ** (state.count + 1))
        return optax.scale_by_adam(eps=epsilon).update(grads, state)

    scale = optax.GradientTransformation(optax.scale_by_adam().init, update)
    decay = optax.add_decayed_weights(weight_decay) if weight_decay else optax.identity()
    return optax.chain(scale, decay, optax.scale_by_learning_rate(rate))


class _NadamState(NamedTuple):
    moments: optax.ScaleByAdamState
    product: jax.Array


def _nadam(rate: float) -> optax.GradientTransformation:
    """Unlike Optax's, it warms the momentum up, and `product` is that of the momenta so far."""
    adam = optax.scale_by_adam()

    def update(
        grads: Params, state: _NadamState, params: Params = None
    ) -> tuple[Params, _NadamState]:
        count, first, second = moments = adam.update(grads, state.moments)[1]
        now, later = (_B1 * (1 - 0.5 * 0.96 ** (count + ahead)) for ahead in (0, 1))
        product = state.product * now

        def one(grad: jax.Array, first: jax.Array, second: jax.Array) -> jax.Array:
            ahead = later * first / (1 - product * later) + (1 - now) * grad / (1 - product)
            return -rate * ahead / (jnp.sqrt(second / (1 - _B2**count)) + _EPSILON)

        return jax.tree.map(one, grads, first, second), _NadamState(moments, product)

    return optax.GradientTransformation(lambda p: _NadamState(adam.init(p), jnp.ones(())), update)


_NAMED: dict[str, Callable[[float], optax.GradientTransformation]] = {
    "sgd": optax.sgd,
    "rmsprop": partial(optax.rmsprop, eps=_EPSILON),
    "adam": _adam,
    "adamw": partial(_adam, weight_decay=0.004),
    "adadelta": partial(optax.adadelta, rho=0.95, eps=_EPSILON),
    "adagrad": partial(optax.adagrad, eps=_EPSILON),
    "adamax": partial(optax.adamax, eps=_EPSILON),
    "nadam": _nadam,
    "lion": partial(optax.lion, weight_decay=0.0),
    "lamb": partial(optax.lamb, eps=_EPSILON),
}
