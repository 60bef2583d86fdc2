"""A compiled Keras model: what its `compile` was given, and how it trains in place."""

import contextlib
import inspect
import itertools
import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from types import FunctionType, NoneType
from typing import Any

import jax
import keras

from adapters._core.contract import Options
from adapters._core.errors import refuse
from adapters._core.foreign import ForeignOptimizer, LinkedModule
from adapters._core.paths import join
from adapters._scoring.terms import Measurable
from adapters.backends.keras import private_api, scoring
from adapters.backends.keras.copies import Original, Variables, weights_of
from adapters.backends.keras.optimizer import (
    KerasOptimizer,
    translate_optimizer,
    without_loss_scale,
)
from adapters.backends.keras.private_api import layers_of, value_of

_CONSTANTS = (bool, int, float, str, NoneType, FunctionType)
_KERAS_SETS = {
    *("stop_training", "stop_evaluating", "stop_predicting", "history"),
    *("train_function", "test_function", "predict_function"),
}
_ONLY_OURS = {"params", "states", "module", "model", "apply", "batch", "grads"}
"""A function that asks for one of these was written for us, not for Keras."""

_UPDATES = "compute_loss_and_updates"
_METHODS = {
    "train": ("train_step", "fit", "train_on_batch", "make_train_function", _UPDATES),
    "test": ("test_step", "evaluate", "test_on_batch", "make_test_function", _UPDATES),
    "predict": ("predict_step", "predict", "predict_on_batch", "make_predict_function"),
}
"""By the kind of step, its method, and those that a compiled model would go through too."""


class Compiled:
    """Reads our `copy` of the user's `model`, which stays as it is now.

    Attributes:
        options: The arguments of `Model` that the model brings along.
        output_names: The layer behind each output that has only a position, by its path.
    """

    def __init__(self, copy: keras.Layer, model: keras.Layer, original: Original) -> None:
        self._original, self._class = original, type(model).__name__
        count = None if is_compiled(model) else 1
        names = ["compute_loss", "compute_metrics", "get_metrics_result"]
        names += [name for methods in _METHODS.values() for name in methods[:count]]
        self._overridden = {name for name in names if _overrides(model, name)}
        self.output_names, self._outputs = _output_names(model)
        self.options: Options = {"loss": None} if "compute_loss" in self._overridden else {}
        if not is_compiled(model):
            return
        self.options = private_api.compile_arguments(copy) | {"optimizer": None}
        if weighted := self.options.pop("weighted_metrics"):
            both = {"metrics": self.options["metrics"], "weighted_metrics": weighted}
            self.options["metrics"] = both
        if (optimizer := model.optimizer) is not None:
            self.options["optimizer"] = KerasOptimizer(optimizer, original.weights(), resumed=copy)

    def skipped(self, kind: str) -> list[str]:
        """The model's own methods that Keras would call for a step of this kind, and we cannot."""
        return [f"{self._class}.{name}" for name in _METHODS[kind] if name in self._overridden]

    def read(self, options: Options, inherited: Collection[str]) -> Options:
        """Turn the options into ours. Those that are `inherited` are read as Keras reads them."""
        loss, weights, metrics = (options[name] for name in ("loss", "loss_weights", "metrics"))
        if "loss" in inherited and "compute_loss" in self._overridden:
            loss, weights = scoring.ComputeLoss(loss, weights), None
        elif "loss" in inherited:
            loss, weights = _each(_as_loss, self._by_output(loss)), self._by_output(weights)
        elif "compute_loss" in self._overridden:
            refuse(
                "skipped_override",
                options.get("allow", ()),
                f"{self._class}.compute_loss would not be called, because Model was given a loss. "
                "Leave that out, and give any loss that it needs to Keras's compile.",
            )
        metrics, optimizer = self._metrics(metrics, "metrics" in inherited), options["optimizer"]
        if "optimizer" in inherited and isinstance(optimizer, str):
            optimizer = keras.optimizers.get(optimizer)
        optimizer = _each(lambda one: translate_optimizer(one, self._original.weights()), optimizer)
        return dict(options, loss=loss, loss_weights=weights, metrics=metrics, optimizer=optimizer)

    def _metrics(self, given: Any, is_compiled: bool) -> Any:
        has_both = isinstance(given, Mapping) and "weighted_metrics" in given
        plain, weighted = (given["metrics"], given["weighted_metrics"]) if has_both else (given, ())
        if self._overridden & {"compute_metrics", "get_metrics_result"}:
            if is_compiled and _is_keras_own("metrics", given):
                return scoring.ComputeMetrics(metrics=plain, weighted_metrics=weighted)
            return [*_as_list(given), scoring.ComputeMetrics()]
        if not is_compiled:
            return given
        plain = _each(lambda one: scoring.Unweighted(_as_metric(one)), self._by_output(plain))
        metrics = _each(_as_metric, _joined(plain, self._by_output(weighted)))
        if isinstance(metrics, Mapping):  # Keras sorts the outputs, and their metrics, by name.
            return {key: sorted(_as_list(metrics[key]), key=_name) for key in sorted(metrics)}
        is_by_output = isinstance(metrics, list) and not self._outputs
        return list(map(_as_list, metrics)) if is_by_output else metrics

    def _by_output(self, given: Any) -> Any:
        """A list or dict with an item for each output, as a dict by name or as the only item."""
        names = self._outputs
        if isinstance(given, list | tuple) and len(given) == len(names) > 1:
            given = dict(zip(names, given, strict=True))
        if not (isinstance(given, Mapping) and given.keys() <= set(names)):
            return given
        kept = {name: given[name] for name in names if given.get(name) is not None}
        return kept if len(names) > 1 else kept.get(names[0])


def is_compiled(module: Any) -> bool:
    return isinstance(module, keras.Model) and module.compiled


def _is_keras_own(option: str, given: Any) -> bool:
    """Whether Keras's `compile` could take this as that option."""
    if option == "optimizer":
        return isinstance(given, str | keras.Optimizer)
    read = {"loss": _as_loss, "metrics": _as_metric}.get(option)
    parts = (part for part in keras.tree.flatten(given) if part is not None)
    return read is None or all(read(part) is not part for part in parts)


def _overrides(model: keras.Layer, method: str) -> bool:
    own = getattr(model, method) if isinstance(model, keras.Model) else None
    return own is not None and getattr(own, "__func__", own) is not getattr(keras.Model, method)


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
    if len(output) == len(names) and isinstance(output, Mapping):
        return {}, names if set(names) == set(output) else sorted(output)
    if len(output) == len(names) == len(set(names)):
        return {str(place): name for place, name in enumerate(names)}, names
    return {}, []


def _each(change: Callable[[Any], Any], given: Any) -> Any:
    if isinstance(given, Mapping):
        return {key: _each(change, item) for key, item in given.items()}
    if type(given) is tuple or isinstance(given, list):
        return [_each(change, item) for item in given]
    return None if given is None else change(given)


def _as_list(given: Any) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


def _joined(plain: Any, weighted: Any) -> Any:
    """The `metrics` and the `weighted_metrics`, output by output."""
    if not (plain and weighted):
        return plain or weighted or None
    if isinstance(plain, Mapping) and isinstance(weighted, Mapping):
        outputs = {**plain, **weighted}
        return {name: _concatenated(plain.get(name), weighted.get(name)) for name in outputs}
    # A subclassed model has no names for its outputs. Only a list of lists shows that it has many.
    are_lists = isinstance(plain, list | tuple) and isinstance(weighted, list | tuple)
    nests = are_lists and any(isinstance(item, list | tuple) for item in (*plain, *weighted))
    if nests and len(plain) == len(weighted):
        return list(map(_concatenated, plain, weighted))
    return _concatenated(plain, weighted)


def _concatenated(plain: Any, weighted: Any) -> list[Any]:
    """Both lists as one. As in Keras, a name that is in both gets the prefix "weighted_"."""
    metrics = _as_list(plain)
    taken = set(map(_name, metrics)) - {""}
    for one in _as_list(weighted):
        name = _name(_as_metric(one))
        metrics.append(_as_metric(one, f"weighted_{name}") if name in taken else one)
    return metrics


def _name(metric: Any) -> str:
    return getattr(metric, "name", "")


def _as_loss(given: Any) -> Any:
    if isinstance(given, str):
        with contextlib.suppress(ValueError):  # A name that Keras lacks may be one of ours.
            return scoring.KerasLoss(keras.losses.get(given), given, compiled=True)
    is_theirs = isinstance(given, keras.Loss) or _is_for_keras(given)
    return scoring.KerasLoss(given, compiled=True) if is_theirs else given


def _as_metric(given: Any, name: str | None = None) -> Any:
    if isinstance(given, str):
        if given.lower() in ("accuracy", "acc"):
            return scoring.KerasAccuracy(name or given)
        with contextlib.suppress(ValueError):
            return scoring.translate_metric(keras.metrics.get(given), name or given)
    is_theirs = isinstance(given, keras.Metric | keras.Loss) or _is_for_keras(given)
    return scoring.translate_metric(given, name) if is_theirs else given


def _is_for_keras(f: Any) -> bool:
    """Whether a function takes labels and predictions by position, as Keras passes them."""
    if not callable(f) or isinstance(f, type | Measurable | keras.Loss | keras.Metric):
        return False
    arguments = inspect.signature(f).parameters.values()
    required = [
        a.name for a in arguments if a.default is a.empty and a.kind <= a.POSITIONAL_OR_KEYWORD
    ]
    return len(required) == 2 and _ONLY_OURS.isdisjoint(required)


class LinkedModel(LinkedModule):
    """The compiled model that a script goes on using beside the `Model` around it.

    It notes the identity of each array and attribute, and so sees cheaply what was replaced.
    """

    def __init__(self, model: keras.Model) -> None:
        self.module = model
        self.watch(())
        self.note()

    @property
    def seed(self) -> int | None:
        return private_api.global_seed()

    @property
    def is_eager(self) -> bool:
        return bool(self.module.run_eagerly)

    def require_outside(self) -> None:
        if private_api.in_scope():
            raise TypeError(
                "An adapters.Model was used inside a Keras layer, where Keras would neither train "
                "nor save its weights. Give the layer the Keras model that you wrapped."
            )

    def watch(
        self, paths: Collection[str], optimizer: ForeignOptimizer | None = None, build: bool = False
    ) -> dict[str, str]:
        own, found = without_loss_scale(self.module.optimizer), {}
        for path, weight in weights_of(self.module).items():
            found[join("params" if join("params", path) in paths else "states", path)] = weight
        if isinstance(optimizer, KerasOptimizer) and optimizer.is_from(own):
            found |= self._optimizer_variables(paths, optimizer) if build or own.built else {}
        elif not paths and own is not None:
            found |= {f"opt_state/{place}": one for place, one in enumerate(own.variables)}
        self._variables: Variables = found
        self._values = {path: value_of(variable) for path, variable in found.items()}
        return {path: found[path].dtype for path in found if path in paths}

    def write(self, values: Mapping[str, jax.Array]) -> None:
        for path, value in values.items():
            self._values[path] = private_api.set_value(self._variables[path], value)
        for layer in self._normalizations:
            layer.finalize_state()

    def assigned(self) -> dict[str, jax.Array]:
        new = {
            path: array
            for path, variable in self._variables.items()
            # Keras empties the variables while its own loop runs.
            if (array := value_of(variable)) is not self._values[path] and array is not None
        }
        self._values.update(new)
        return new

    def note(self) -> None:
        self._layers = layers_of(self.module)
        normalization = keras.layers.Normalization  # It computes with a copy of its weights.
        self._normalizations = [one for one in self._layers if isinstance(one, normalization)]
        self._parts = [*self._layers, *self.module.weights]
        self._trainable = [part.trainable for part in self._parts]
        self._held, self._known = self._attributes(), self._outline()

    def changed(self, with_trainable: bool) -> tuple[list[str], bool] | None:
        refrozen = with_trainable and self._trainable != [part.trainable for part in self._parts]
        now, held = self._attributes(), self._held
        if not refrozen and len(now) == len(held) and all(map(operator.is_, now, held)):
            return None
        names = [name for name, part in self._outline().items() if part != self._known[name]]
        if refrozen or names:
            return [name for name in names if name not in ("tuning", "layers")], "tuning" in names
        self._held = now
        return None

    def owns(self, optimizer: Any) -> bool:
        return isinstance(optimizer, KerasOptimizer) and optimizer.is_from(self.module.optimizer)

    @contextlib.contextmanager
    def compiled(self, given: Options, others: Options) -> Iterator[list[str]]:
        model = self.module
        now, before = private_api.compile_arguments(model), dict(vars(model))
        if given.get("loss") is not None and "loss_weights" not in given and now["loss_weights"]:
            raise ValueError(
                f"The model has loss_weights={now['loss_weights']}, which Keras would drop for a "
                "new loss. Pass them again to keep them, or pass loss_weights=None."
            )
        given = {k: v for k, v in given.items() if v is not None or k == "loss_weights"}
        taken = {name: one for name, one in given.items() if _is_keras_own(name, one)}
        if "metrics" in taken or "weighted_metrics" in others:
            metrics = given.get("metrics")
            is_one = not isinstance(metrics, list | tuple | dict | None)
            taken |= {"metrics": [metrics] if is_one else metrics}
            now["weighted_metrics"] = None
        try:
            model.compile(**now | taken | others)
            yield list(taken)
        except BaseException:
            vars(model).update(before)
            raise

    def _optimizer_variables(self, paths: Collection[str], ours: KerasOptimizer) -> Variables:
        """The variables of the user's optimizer, if they can hold our state. This builds it."""
        model, inner = self.module, without_loss_scale(self.module.optimizer)
        trained = private_api.trained_by(inner) if inner.built else model.trainable_weights
        own = weights_of(model, trained)
        if {join("params", path) for path in own} != {p for p in paths if p.startswith("params/")}:
            return {}
        places = [join("opt_state", place) for place in ours.places(own)]
        if not places or not all(place in paths for place in places):  # As under `freeze=`.
            return {}
        if not inner.built:
            model.optimizer.build(trained)
            model.optimizer.built = inner.built = True
        return dict(zip(places, inner.variables, strict=True))

    def _attributes(self) -> list[Any]:
        inner = without_loss_scale(self.module.optimizer)
        own = (vars(one).values() for one in (*self._layers, inner) if one is not None)
        return list(itertools.chain(*own, *map(private_api.children_of, self._layers)))

    def _outline(self) -> dict[str, Any]:
        """All that a trace depends on, apart from the values of the weights and `trainable`."""
        model, optimizer = self.module, without_loss_scale(self.module.optimizer)
        layers = [(one, one.dtype_policy.name, _settings(one)) for one in layers_of(model)]
        return private_api.compiled_parts(model) | {
            "optimizer": optimizer,
            "tuning": (_settings(optimizer), id(private_api.rate_of(optimizer))),
            "layers": (layers, list(map(id, model.weights))),
        }


def _settings(holder: Any) -> dict[str, Any]:
    """The public attributes of a layer or an optimizer that a trace takes for constants."""
    public = {k: v for k, v in getattr(holder, "__dict__", {}).items() if k[0] != "_"}
    return {k: v for k, v in public.items() if isinstance(v, _CONSTANTS) and k not in _KERAS_SETS}
