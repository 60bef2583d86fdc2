"""All that we need of Keras and that has no public name. If a new Keras breaks us, look here."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter, methodcaller
from typing import Any

import jax
import keras
from keras.src import backend
from keras.src.backend.common import global_state, masking

from adapters._core.paths import PyTree, by_path
from adapters._wrappers.attention import in_half, suits_cudnn

mask_of = masking.get_keras_mask
layers_of = methodcaller("_flatten_layers")
"""A layer, and then all those in it. Only a `keras.Model` has `layers`."""
children_of = attrgetter("_layers")
trained_by = attrgetter("_trainable_variables")
"""The weights that an optimizer was built for, or a layer's own that train unless frozen."""
value_of = attrgetter("_value")
"""A variable's array, whatever scope is open. One that was made in a scope has none yet."""


@functools.cache
def cast_for_fused_attention() -> None:
    """Keras chooses cuDNN only for 16-bit operands, so give it those under `precision=`."""

    def applies(given: dict[str, Any]) -> bool:
        is_open = given.get("flash_attention") is not False and given.get("bias") is None
        operands = given["query"], given["key"], given["value"]
        return is_open and suits_cudnn(*operands, is_masked=given.get("mask") is not None)

    nn = getattr(backend, "ops", backend).nn  # Older versions have no `ops` between the two.
    nn.dot_product_attention = in_half(nn.dot_product_attention, applies)


def set_masks(outputs: PyTree, masks: Mapping[str, jax.Array | None]) -> None:
    for path, output in by_path(outputs).items():
        masking.set_keras_mask(output, masks.get(path))


def accept_any_argument(layer: keras.Layer) -> None:
    layer._allow_non_tensor_positional_args = True


def set_value(variable: keras.Variable, value: jax.Array) -> jax.Array:
    """Like `assign`, without its checks, which would cost a small step most of its time."""
    variable._direct_assign(value)
    return variable._value


def set_dtype(variable: keras.Variable, dtype: str) -> None:
    variable._dtype = dtype


def is_unseeded(initializer: keras.Initializer) -> bool:
    """Whether it drew its seed from Python's global state when it was made."""
    return getattr(initializer, "_init_seed", 0) is None


def compiled_parts(model: keras.Model) -> dict[str, Any]:
    """The loss and the metrics as Keras holds them. Each `compile` that names one replaces it."""
    return {"loss": model._compile_loss, "metrics": model._compile_metrics}


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    """The objects that `compile` was given, or that it has kept from an earlier call."""
    loss, metrics = model._compile_loss, model._compile_metrics
    return {
        "optimizer": model.optimizer,
        "loss": loss and loss._user_loss,
        "loss_weights": loss and loss._user_loss_weights,
        "metrics": metrics and metrics._user_metrics,
        "weighted_metrics": metrics and metrics._user_weighted_metrics,
    }


def forget_compiled(model: keras.Model) -> None:
    model._compile_loss = model._compile_metrics = None


def set_optimizer(model: keras.Model, optimizer: keras.Optimizer) -> None:
    """Replace the optimizer of a compiled model, also in the config that its `save` writes."""
    model.optimizer = model._compile_config.config["optimizer"] = optimizer


def set_losses(model: keras.Model, losses: list[jax.Array]) -> None:
    """Say what `model.losses` gives."""
    model._losses_override = losses


def higher_is_better(metric: keras.Metric) -> bool | None:
    return {"up": True, "down": False}.get(getattr(metric, "_direction", ""))


def rate_of(optimizer: keras.Optimizer | None) -> object:
    """The variable or the schedule behind the learning rate."""
    return getattr(optimizer, "_learning_rate", None)


def undo_build(optimizer: keras.Optimizer, built_twice: keras.Optimizer) -> None:
    """Drop its count of steps and its slots. A copy that was built twice shows how many."""
    before_build = 2 * len(optimizer._variables) - len(built_twice._variables)
    for slot in optimizer._variables[before_build:]:
        optimizer._untrack_variable(slot)
    optimizer._trainable_variables_indices.clear()
    optimizer._variables[0].assign(0)


def decay_exclusions(optimizer: keras.Optimizer) -> tuple[set[int], re.Pattern[str] | None]:
    """What `exclude_from_weight_decay` was given: the ids of variables, and a pattern of names."""
    ids: set[int] = getattr(optimizer, "_exclude_from_weight_decay", set())
    return ids, getattr(optimizer, "_exclude_from_weight_decay_pattern", None)


def repair_copied(attributes: dict[str, Any], new_id: Callable[[int], int]) -> None:
    """In a copied object, redo what Keras keys by `id`."""
    if "stored_ids" in attributes:
        stored = attributes["stored_ids"]
        stored.update({name: set(map(new_id, ids)) for name, ids in stored.items()})
    if "_nodes_by_depth" in attributes:
        keys = (key.partition("_") for key in attributes["_nodes"])
        attributes["_nodes"] = {f"{new_id(int(old))}_{rest}" for old, _, rest in keys}


def allow_state_in_scope(layer: keras.layers.RNN) -> None:
    """A stateful RNN makes variables from values, which Keras refuses in a stateless scope."""
    layer._create_state_variables = functools.partial(_create_state, layer)


def _create_state(layer: keras.layers.RNN, batch_size: int) -> None:
    with jax.core.eval_context(), outside_scope():
        type(layer)._create_state_variables(layer, batch_size)


def global_seed() -> int | None:
    """What this thread last gave `keras.utils.set_random_seed`."""
    return global_state.get_global_attribute("global_random_seed")


def in_scope() -> bool:
    return global_state.get_global_attribute("stateless_scope") is not None


def outside_scope() -> contextlib.AbstractContextManager[None]:
    """Leave any stateless scope for a while."""
    return _replacing("stateless_scope", None)


def leaving_variables_empty() -> contextlib.AbstractContextManager[None]:
    """Keras would give a scope's new variables a value when some later scope of its own ends."""
    return _replacing("uninitialized_variables", [])


@contextlib.contextmanager
def _replacing(name: str, value: object) -> Iterator[None]:
    before = global_state.get_global_attribute(name)
    global_state.set_global_attribute(name, value)
    try:
        yield
    finally:
        global_state.set_global_attribute(name, before)
