"""What a Keras model was compiled with, and what that means in our terms."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import keras

from adapters._core.declared import Options
from adapters._core.errors import listing, warn
from adapters._scoring.measure import Measurable
from adapters.backends.keras import _metric, _optimizer
from adapters.backends.keras._compute_loss import ComputeLoss
from adapters.backends.keras._loss import KerasLoss
from adapters.backends.keras._optimizer import KerasOptimizer
from adapters.backends.keras._original import Original
from adapters.backends.keras._private import compile_arguments

_ONLY_OURS = {"params", "states", "module", "model", "apply", "batch", "grads"}
"""A function that asks for one of these was written for us, not for Keras."""

_HOOKS = ("compute_loss", "train_step", "test_step", "compute_metrics", "predict_step")


class Compiled:
    """Reads our `copy` of the user's `model`, which stays as it is now.

    Attributes:
        options: The arguments of `Model` that the model brings along.
        output_names: The layer behind each output that has only a position, by its path.
    """

    def __init__(self, copy: keras.Layer, model: keras.Layer, original: Original) -> None:
        self._original, self._class = original, type(model).__name__
        self._overridden = [name for name in _HOOKS if _overrides(model, name)]
        self.output_names, self._outputs = _output_names(model)
        self.options: Options = {"loss": None} if "compute_loss" in self._overridden else {}
        if not (isinstance(model, keras.Model) and model.compiled):
            return
        given = compile_arguments(copy)
        self.options = {name: given[name] for name in ("loss", "loss_weights")}
        self.options["metrics"] = self._all_metrics(given["metrics"], given["weighted_metrics"])
        self.options["optimizer"] = None
        if (optimizer := model.optimizer) is not None:
            self.options["optimizer"] = KerasOptimizer(optimizer, original.weights(), resumed=copy)

    def read(self, options: Options, inherited: Collection[str]) -> Options:
        """Turn the options into ours. Those that are `inherited` are read as Keras reads them."""
        self._warn_of_hooks(options, inherited)
        loss, weights, metrics = (options[name] for name in ("loss", "loss_weights", "metrics"))
        if "loss" in inherited and "compute_loss" in self._overridden:
            loss, weights = ComputeLoss(loss, weights), None
        elif "loss" in inherited:
            loss, weights = _each(_as_loss, self._by_output(loss)), self._by_output(weights)
        if "metrics" in inherited:
            metrics = self._in_order(_each(_as_metric, self._by_output(metrics)))
        optimizer, own = options["optimizer"], self._original.weights()
        if "optimizer" in inherited and isinstance(optimizer, str):
            optimizer = keras.optimizers.get(optimizer)
        optimizer = _each(lambda one: _optimizer.translate(one, own), optimizer)
        changes = {"loss": loss, "loss_weights": weights, "metrics": metrics}
        return options | changes | {"optimizer": optimizer}

    def _by_output(self, given: Any) -> Any:
        """A list or dict with an item for each output, as a dict by name or as the only item."""
        names = self._outputs
        if isinstance(given, list | tuple) and len(given) == len(names) > 1:
            given = dict(zip(names, given, strict=True))
        if not (isinstance(given, Mapping) and given.keys() <= set(names)):
            return given
        kept = {name: given[name] for name in names if given.get(name) is not None}
        return kept if len(names) > 1 else kept.get(names[0])

    def _in_order(self, metrics: Any) -> Any:
        """Keras reads a list as one item for each output, and sorts their figures by name."""
        if isinstance(metrics, list) and not self._outputs:
            return list(map(_as_list, metrics))
        if not isinstance(metrics, Mapping):
            return metrics
        return {
            output: sorted(_as_list(metrics[output]), key=lambda one: getattr(one, "name", ""))
            for output in sorted(metrics)
        }

    def _all_metrics(self, plain: Any, weighted: Any) -> Any:
        """Join `metrics` and `weighted_metrics`, since all of ours are weighted."""
        if not (plain and weighted):
            return plain or weighted or None
        plain, weighted = self._by_output(plain), self._by_output(weighted)
        if isinstance(plain, Mapping) and isinstance(weighted, Mapping):
            outputs = {**plain, **weighted}
            return {name: _concatenated(plain.get(name), weighted.get(name)) for name in outputs}
        if _are_per_output(plain, weighted):  # A subclassed model has no names for its outputs.
            return list(map(_concatenated, plain, weighted))
        return _concatenated(plain, weighted)

    def _warn_of_hooks(self, options: Options, inherited: Collection[str]) -> None:
        scores = options["loss"] is not None or options["metrics"] is not None
        if "compute_loss" in self._overridden and "loss" not in inherited:
            warn(
                f"{self._class}.compute_loss is not called, because Model was given a loss. To use "
                "it, leave that out, and give any loss that it needs to Keras's compile."
            )
        matter = {"train_step": options["optimizer"] is not None, "predict_step": True}
        matter |= {"test_step": scores, "compute_metrics": scores}
        if unused := [name for name in self._overridden if matter.get(name)]:
            warn(
                f"{self._class} overrides {listing(unused)}, which only Keras's own loop calls, so "
                "the standard step runs instead. Move a loss into compute_loss, and anything else "
                "into a subclass of adapters.Trainer."
            )


def _overrides(model: keras.Layer, method: str) -> bool:
    own = getattr(type(model), method, None)
    return isinstance(model, keras.Model) and own is not getattr(keras.Model, method)


def _output_names(model: keras.Layer) -> tuple[dict[str, str], list[str]]:
    """The names of outputs that have only a position, and the names of all, if they are flat."""
    if isinstance(model, keras.Sequential) and model.layers:
        names = [model.layers[-1].name]
        is_one = not model.built or len(getattr(model, "outputs", None) or names) == 1
        return ({"": names[0]}, names) if is_one else ({}, [])
    if not isinstance(model, keras.Function):
        return {}, []
    output, names = model.output, list(model.output_names)
    if not keras.tree.is_nested(output):
        return {"": names[0]}, names
    if len(output) != len(names):
        return {}, []
    if isinstance(output, Mapping):
        return {}, names if set(names) == set(output) else sorted(output)
    if len(set(names)) < len(names):
        return {}, []
    return {str(place): name for place, name in enumerate(names)}, names


def _each(change: Callable[[Any], Any], given: Any) -> Any:
    if isinstance(given, Mapping):
        return {key: _each(change, item) for key, item in given.items()}
    if type(given) is tuple or isinstance(given, list):
        return [_each(change, item) for item in given]
    return None if given is None else change(given)


def _as_list(given: Any) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


def _are_per_output(plain: Any, weighted: Any) -> bool:
    """Whether both have an item for each output, which only a list among the items can show."""
    if not (isinstance(plain, list | tuple) and isinstance(weighted, list | tuple)):
        return False
    has_lists = any(isinstance(item, list | tuple) for item in (*plain, *weighted))
    return has_lists and len(plain) == len(weighted)


def _concatenated(plain: Any, weighted: Any) -> list[Any]:
    """Both lists as one. As in Keras, a name that is in both gets the prefix "weighted_"."""
    taken = {getattr(_as_metric(one), "name", None) for one in _as_list(plain)}

    def renamed(one: Any) -> Any:
        name = getattr(_as_metric(one), "name", "")
        return _as_metric(one, f"weighted_{name}") if name in taken else one

    return [*_as_list(plain), *map(renamed, _as_list(weighted))]


def _as_loss(given: Any) -> Any:
    if isinstance(given, str):
        return given if (own := _named(keras.losses.get, given)) is None else KerasLoss(own, given)
    return KerasLoss(given) if _is_for_keras(given) else given


def _as_metric(given: Any, name: str | None = None) -> Any:
    if not isinstance(given, str):
        is_theirs = isinstance(given, keras.Metric | keras.Loss) or _is_for_keras(given)
        return _metric.translate(given, name) if is_theirs else given
    if given.lower() in ("accuracy", "acc"):
        return _metric.KerasAccuracy(name or given)
    own = _named(keras.metrics.get, given)
    return given if own is None else _metric.translate(own, name or given)


def _named(get: Callable[[str], Any], name: str) -> Any:
    """Keras's object of this name. If it has none, the name may be one of ours."""
    try:
        return get(name)
    except ValueError:
        return None


def _is_for_keras(f: Any) -> bool:
    """Whether a function takes labels and predictions by position, as Keras passes them."""
    if not callable(f) or isinstance(f, type | Measurable | keras.Loss | keras.Metric):
        return False
    arguments = inspect.signature(f).parameters.values()
    required = [
        a.name for a in arguments if a.default is a.empty and a.kind <= a.POSITIONAL_OR_KEYWORD
    ]
    return len(required) == 2 and _ONLY_OURS.isdisjoint(required)
