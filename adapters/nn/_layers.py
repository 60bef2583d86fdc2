"""Layers that act on the last axis, or on no axis in particular."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.nn import initializers

from adapters._core.errors import check_count, check_number
from adapters._core.trees import PyTree, is_array
from adapters.nn._module import Module, label_of

Initializer = Callable[..., Any]


def _global(name: str, init: Initializer) -> Initializer:
    """JAX's initializers are local functions. This tells pickle where to find one of ours."""
    init.__module__, init.__qualname__ = __name__, name
    return init


LECUN_NORMAL = _global("LECUN_NORMAL", initializers.lecun_normal())
UNIT_ROWS = _global("UNIT_ROWS", initializers.variance_scaling(1.0, "fan_in", "normal", out_axis=0))


def weight(module: Module, name: str, init: Initializer, shape: tuple[int, ...]) -> jax.Array:
    """A trainable parameter from an initializer of `jax.nn.initializers`' form."""
    return module.add_parameter(name, lambda: init(module.next_key(), shape))


def with_axes(module: Module, x: Any, least: int, layout: str) -> jax.Array:
    """`x` as a JAX array. Raises unless it is one array with `least` axes or more."""
    if not is_array(x):
        raise TypeError(f"{label_of(module)} takes one array, got a {type(x).__name__}.")
    if x.ndim < least:
        raise ValueError(f"{label_of(module)} takes {layout}, got shape {x.shape}. Add an axis.")
    return jnp.asarray(x)


class Linear(Module):
    """`x @ kernel + bias` over the last axis, whose size is read from the input.

    Args:
        features: The size of the output's last axis.
        use_bias: Whether to add a bias.
        kernel_init: A function of `(key, shape)`; by default LeCun normal.
        bias_init: The same for the bias; by default zeros.
        name: Its name in paths.
    """

    def __init__(
        self,
        features: int,
        *,
        use_bias: bool = True,
        kernel_init: Initializer = LECUN_NORMAL,
        bias_init: Initializer = initializers.zeros,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.features, self.use_bias = check_count("features", features), use_bias
        self.kernel_init, self.bias_init = kernel_init, bias_init

    def call(self, x: Any) -> jax.Array:
        # With one axis, the rows of a batch would be taken for features.
        x = with_axes(self, x, 2, "(batch, ..., features)")
        y = x @ weight(self, "kernel", self.kernel_init, (x.shape[-1], self.features))
        if self.use_bias:
            y = y + jnp.broadcast_to(weight(self, "bias", self.bias_init, y.shape[-1:]), y.shape)
        return y


class Embedding(Module):
    """Looks up a vector for each integer. An index past the end gives NaN.

    Args:
        num_embeddings: The number of vectors.
        features: The size of each.
        embedding_init: A function of `(key, shape)`; by default normal, of variance 1 / features.
        name: Its name in paths.
    """

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        embedding_init: Initializer = UNIT_ROWS,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.num_embeddings = check_count("num_embeddings", num_embeddings)
        self.features, self.embedding_init = check_count("features", features), embedding_init

    def call(self, x: Any) -> jax.Array:
        x = jnp.asarray(x)
        if not jnp.issubdtype(x.dtype, jnp.integer):
            raise TypeError(
                f"{label_of(self)} takes integer indices, got {x.dtype}. Use x.astype('int32')."
            )
        shape = self.num_embeddings, self.features
        return jnp.take(weight(self, "embedding", self.embedding_init, shape), x, axis=0)


class Dropout(Module):
    """In training, zeroes elements at random and scales up the rest.

    Args:
        rate: The chance that an element is zeroed, from 0 to 1.
        name: Its name in paths.
    """

    def __init__(self, rate: float, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.rate = check_number("The rate of Dropout", rate, 0, 1)

    def call(self, x: Any, training: bool) -> jax.Array:
        if not training or self.rate == 0:
            return jnp.asarray(x)
        if self.rate == 1:
            return jnp.zeros_like(x)
        kept = jax.random.bernoulli(self.next_key(), 1 - self.rate, jnp.shape(x))
        return jnp.where(kept, jnp.asarray(x) / (1 - self.rate), 0)


class Flatten(Module):
    """Joins all axes but the first.

    Args:
        name: Its name in paths.
    """

    def call(self, x: Any) -> jax.Array:
        x = with_axes(self, x, 1, "(batch, ...)")
        return x.reshape(x.shape[0], math.prod(x.shape[1:]))


class Sequential(Module):
    """Feeds each layer's output to the next. The first layer receives all the inputs.

    Args:
        *layers: Modules and plain functions, or one list of them.
        name: Its name in paths.
    """

    def __init__(self, *layers: Any, name: str | None = None) -> None:
        super().__init__(name=name)
        listed = len(layers) == 1 and isinstance(layers[0], Sequence)
        self.layers = tuple(layers[0]) if listed else layers
        if not self.layers:
            raise ValueError("Sequential got no layers. Write Sequential(Linear(8), jax.nn.relu).")
        for layer in self.layers:
            if isinstance(layer, type) or not callable(layer):
                raise TypeError(
                    f"Sequential takes module instances and functions, got {layer!r}. "
                    "Write Flatten(), not Flatten."
                )
            if any(map(is_array, jax.tree.leaves(layer))):
                raise TypeError(
                    f"Sequential got a {type(layer).__name__}, whose own arrays it would not "
                    "train. Join modules of different frameworks with adapters.chain."
                )

    def __getstate__(self) -> dict[str, Any]:
        # Most of JAX's activations do not pickle, so their names stand for them.
        names = {id(function): name for name, function in vars(jax.nn).items()}
        return vars(self) | {"layers": [names.get(id(layer), layer) for layer in self.layers]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        layers = (getattr(jax.nn, one) if isinstance(one, str) else one for one in state["layers"])
        vars(self).update(state, layers=tuple(layers))

    def call(self, *args: PyTree, **kwargs: PyTree) -> Any:
        x = self.layers[0](*args, **kwargs)
        for layer in self.layers[1:]:
            x = layer(x)
        return x
