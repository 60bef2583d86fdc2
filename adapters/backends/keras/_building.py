"""Building a Keras model for the shapes of its inputs, and drawing its weights afterwards."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import keras

from adapters._core import added
from adapters._core.contract import Weights
from adapters._core.injection import Args, Kwargs, Request
from adapters._core.paths import join
from adapters._core.trees import strong
from adapters.backends._weights import Path, nested
from adapters.backends.keras import _private
from adapters.backends.keras._calling import seed_state
from adapters.backends.keras._copy import Copy
from adapters.backends.keras._paths import split
from adapters.backends.keras._private import layers_of


def build(
    model: keras.Layer,
    inputs: tuple[Args, Kwargs],
    call_of: Callable[[Request], tuple[keras.Layer, Args, Kwargs]],
) -> None:
    """Build a model that nobody else holds, by the calls that `call_of` describes."""
    args, kwargs = jax.tree.map(_symbolic, inputs)
    request = Request(args, kwargs, True, keras.KerasTensor((2,), "uint32"), True)
    for layer in layers_of(model):
        if isinstance(layer, keras.layers.RNN) and layer.stateful:
            _private.allow_state_in_scope(layer)
    with _building() as scope:
        layer, given, named = call_of(request)
        layer(*given, **named)
        for training in (True, False):  # Each mode may use layers that the other does not.
            if not is_built(model):
                layer, given, named = call_of(request._replace(training=training))
                keras.Operation.compute_output_spec(_Traced(layer), *given, **named)
    with jax.core.eval_context(), _private.outside_scope():
        for weight in model.weights:
            if (assigned := scope.get_current_value(weight)) is not None:
                weight.assign(assigned)


def starting_weights(template: keras.Layer, rng: jax.Array, own_seeds: bool) -> Weights:
    """The weights that a model has, and for the others, values that follow from `rng`.

    With `own_seeds`, the others are those that Keras would draw.
    """
    copy = Copy(template)
    with jax.core.eval_context():
        generator = keras.random.SeedGenerator(0, name="init")
    for part in copy.parts:
        if isinstance(part, keras.Initializer) and _private.is_unseeded(part) and not own_seeds:
            part.seed = generator

    def value(path: Path, weight: keras.Variable) -> jax.Array:
        seed = generator.state, seed_state(rng, join(*path))
        with keras.StatelessScope([seed], initialize_variables=False):
            return strong(jnp.asarray(weight.value, weight.dtype))

    params, states = ({p: value(p, w) for p, w in part.items()} for part in split(copy.root))
    return nested(params), nested(states)


def _symbolic(array: Any) -> keras.KerasTensor:
    # An exported function's batch size is a symbol, which Keras spells None.
    shape = [size if isinstance(size, int) else None for size in jnp.shape(array)]
    return keras.KerasTensor(shape, jnp.result_type(array).name)


class _Traced(keras.Operation):
    """Makes Keras trace a layer's call, even where it could work out the shapes without."""

    def __init__(self, layer: keras.Layer) -> None:
        super().__init__(name=layer.name)
        self.call = layer.__call__


@contextlib.contextmanager
def _building() -> Iterator[keras.StatelessScope]:
    """Outside any JAX trace, where new weights get no value and `add_loss` does nothing."""
    with (
        _private.leaving_variables_empty(),
        jax.core.eval_context(),
        added.suspended(),
        keras.StatelessScope(initialize_variables=False) as scope,
    ):
        yield scope


def is_built(model: keras.Layer) -> bool:
    return all(layer.built for layer in layers_of(model))
