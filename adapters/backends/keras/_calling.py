"""Getting a copy of a Keras model ready for one call."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import keras

from adapters._core.calling import Modes
from adapters._core.flags import Flags, from_framework, parts
from adapters._core.keys import named_key
from adapters._core.paths import join
from adapters._core.trees import PyTree
from adapters.backends._modes import ModeArguments, mode_arguments
from adapters.backends.keras._paths import layer_paths
from adapters.backends.keras._private import accept_any_argument, layers_of


class MethodLayer(keras.Layer):
    """A method as a layer: only within a layer's call does Keras hand `training` to the others."""

    def __init__(self, method: Callable[..., Any]) -> None:
        super().__init__(name="method", autocast=False)
        self._method, self.built = method, True
        accept_any_argument(self)

    def call(self, *args: PyTree, training: bool = False, **kwargs: PyTree) -> Any:
        asks = "training" in inspect.signature(self._method).parameters
        return self._method(*args, **kwargs, **{"training": training} if asks else {})


def set_modes(model: keras.Layer, modes: Modes) -> None:
    """Keras passes `training` on by itself. This sets users' flags and obeys `inference=`."""
    for names, layer in layer_paths(model).items():
        path, is_users = join(*names), not from_framework(type(layer))
        if is_users and (mode := modes.of(path)) is not None:
            public = {name: value for name, value in parts(layer).items() if name[0] != "_"}
            Flags(modes.calling, mode).set(layer, public)
        modes.calling.seen.note(layer, type(layer).call)
        needs_mode = modes.forced(path) or is_users
        if needs_mode and (mode_args := mode_arguments(modes, path, layer, type(layer).call)):
            layer.call = functools.partial(_call_in_mode, mode_args, layer.call)


def _call_in_mode(
    mode_args: ModeArguments, call: Callable[..., Any], /, *args: PyTree, **kwargs: PyTree
) -> Any:
    args, kwargs = mode_args.fill(call, args, kwargs)
    return call(*args, **kwargs)


def seed_state(rng: jax.Array, name: str) -> jax.Array:
    """A state for a Keras seed generator, which is also a raw JAX key."""
    return jax.random.bits(named_key(rng, name), (2,), jnp.uint32)


def refresh_normalization(model: keras.Layer) -> None:
    """Renew the copy of its weights with which each Normalization layer computes."""
    for layer in layers_of(model):
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()


def compute_in(model: keras.Layer, dtype: str) -> None:
    """Give float32 layers a 16-bit policy, or they would cast their inputs back to float32."""
    for layer in layers_of(model):
        # A graph holds token ids as float32, which a container must not round.
        container = isinstance(layer, keras.Function | keras.Sequential)
        if layer.dtype_policy.name == "float32" and not container:
            layer.dtype_policy = f"mixed_{dtype}"
