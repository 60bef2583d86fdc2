"""What a Keras model was compiled with, and what that means in our terms."""

import dataclasses
import inspect
import itertools
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import keras

from adapters._core import added
from adapters._core.call_config import MatchedNames
from adapters._core.contract import Options
from adapters._core.errors import refuse
from adapters._core.paths import by_path
from adapters._core.trees import Preds, PyTree, Shapes, cast_like, strong, with_zeros
from adapters._scoring.labels import ADDED, LOSSES, OUTPUTS
from adapters._scoring.scorer import LossArguments, Scorer, rows_of
from adapters._scoring.terms import Measurable, Measure, Named
from adapters._scoring.weighting import BatchSums, weigh_mean
from adapters.backends.keras import private_api, scoring
from adapters.backends.keras.copies import Copy, Original, refresh_normalization
from adapters.backends.keras.optimizer import KerasOptimizer, translate_optimizer
from adapters.backends.keras.private_api import compile_arguments, mask_of, outside_scope
from adapters.backends.keras.scoring import KerasLoss
from adapters.losses import Loss
from adapters.metrics import Metric

REGULARIZATION = "regularization"


def reset_trackers(model: keras.Layer) -> None:
    """Reset the model's own `Mean` metrics, so that after a call they hold that call's alone."""
    with outside_scope():
        for metric in filter(_is_mean, model.metrics):
            metric.reset_state()


def report(
    model: keras.Layer, preds: Preds, scope: keras.StatelessScope, seen: MatchedNames
) -> None:
    """Add the losses, masks and tracked means of a call. Run this after it, still in its scope."""
    regularized = [weight for weight in model.trainable_weights if weight.regularizer]
    losses = scope.losses + [w.regularizer(scope.get_current_value(w)) for w in regularized]
    if losses:
        added.add_loss(REGULARIZATION, sum(jnp.sum(loss, dtype=float) for loss in losses))
    added.set_masks({path: mask_of(output) for path, output in by_path(preds).items()})
    for metric in {id(metric): metric for metric in model.metrics}.values():
        if all(scope.get_current_value(variable) is None for variable in metric.variables):
            continue
        if _is_mean(metric):
            added.add_metric(metric.name, metric.result())
        else:
            seen.unlogged.add(metric.name)


def _is_mean(metric: keras.Metric) -> bool:
    return type(metric).result is keras.metrics.Mean.result


class ComputeLoss(Loss):
    """The whole loss: `compute_loss` decides what becomes of regularizers and sample weights.

    `loss` and `loss_weights` are those that `super().compute_loss` is to use.
    """

    def __init__(self, loss: Any, loss_weights: Any) -> None:
        super().__init__(self._compute, name="compute_loss")
        self._loss, self._loss_weights = loss, loss_weights

    def _measure(self) -> Measure[Named]:
        return super()._measure()._replace(absorbs=REGULARIZATION)

    def _take(self, scorer: Scorer, offer: LossArguments, *, differentiated: bool = True) -> Named:
        value = scorer.invoke({**offer, "added": offer[ADDED], "masks": offer[OUTPUTS].masks})
        return {"": weigh_mean(value, rows_of(offer))}

    def _compute(
        self,
        module: keras.Model,
        x: PyTree,
        y_pred: PyTree,
        training: bool,
        y_true: PyTree = None,
        sample_weight: PyTree = None,
        added: jax.Array | None = None,
        masks: dict[str, jax.Array | None] | None = None,
    ) -> jax.Array:
        for path, output in by_path(y_pred).items():
            private_api.set_mask(output, (masks or {}).get(path))
        private_api.set_losses(module, [] if added is None else [added])
        asks = "training" in inspect.signature(module.compute_loss).parameters
        with private_api.leaving_variables_empty():
            keras.Model.compile(module, None, self._loss, self._loss_weights)
            mode = {"training": training} if asks else {}
            return module.compute_loss(x, y_true, y_pred, sample_weight, **mode)


class _Batch(NamedTuple):
    """The arguments of one call, and all that it may read of the model.

    Attributes:
        tracked: The batch's loss, and the other means that Keras has updated by then, by name.
    """

    arguments: tuple[PyTree, PyTree, PyTree, PyTree]
    masks: dict[str, jax.Array | None]
    weights: list[jax.Array]
    tracked: dict[str, jax.Array]
    rows: jax.Array


class _Total(NamedTuple):
    variables: list[jax.Array]
    logs: OrderedDict[str, jax.Array]


class ComputeMetrics(Metric):
    """Logs what the method returns. Its `super()` updates `metrics` and `weighted_metrics`."""

    def __init__(self, metrics: Any, weighted_metrics: Any) -> None:
        Measurable.__init__(self, lambda y_pred, y_true=None: None, "compute_metrics", None)
        self._compiled = {"metrics": metrics, "weighted_metrics": weighted_metrics}

    def _take(self, scorer: Scorer, offer: LossArguments) -> BatchSums:
        models, losses = [], offer[LOSSES]

        def weights_of(lent: dict[str, keras.Model]) -> list[jax.Array]:
            models.append(lent["module"])
            return [weight.value for weight in lent["module"].weights]

        with added.collect():  # The forward pass has added the regularizers already.
            weights = offer["module"].lend(weights_of)
        tracked = {name: term.mean() for name, term in losses.logged.items()} | losses.added.metrics
        tracked["loss"] = sum(term.mean() for term in losses.terms.values())
        arguments = offer["x"], offer["y_true"], offer["y_pred"], offer["sample_weight"]
        masks, rows = dict(offer[OUTPUTS].masks), rows_of(offer)
        batch = _Batch(arguments, masks, weights, *jax.tree.map(_float, (tracked, rows)))
        fold = _Compute(models[-1], {name: one for name, one in self._compiled.items() if one})
        return BatchSums(batch, fold, keys=fold.directions(batch))


@dataclasses.dataclass(frozen=True, eq=False)
class _Compute:
    """The `Fold` that carries the variables of all the model's metrics from batch to batch."""

    model: keras.Model
    compiled: dict[str, Any]

    def start(self, like: Shapes) -> _Total:
        def empty() -> _Total:
            model, logs = self._reset(with_zeros(like))
            return _total(model, logs)

        return jax.jit(empty)()

    def merge(self, total: _Total, measured: _Batch) -> _Total:
        model, _ = self._reset(measured)
        for variable, value in zip(model.metrics_variables, total.variables, strict=True):
            variable.assign(value)
        return cast_like(_total(model, _computed(model, measured)), total)

    def finish(self, total: _Total, like: Shapes) -> PyTree:
        return total.logs

    def directions(self, batch: _Batch) -> tuple[tuple[str, bool | None], ...]:
        metrics = self._reset(batch)[0].metrics
        metrics += [inner for metric in metrics for inner in getattr(metric, "metrics", ())]
        return tuple((metric.name, private_api.higher_is_better(metric)) for metric in metrics)

    def _reset(self, batch: _Batch) -> tuple[keras.Model, dict[str, PyTree]]:
        """A copy with empty metrics. It sees a batch first, as some make their variables then."""
        model, compiled = Copy((self.model, self.compiled)).root
        for weight, value in zip(model.weights, batch.weights, strict=True):
            weight.assign(value)
        refresh_normalization(model)
        private_api.forget_compiled(model)
        keras.Model.compile(model, None, **compiled)
        model.reset_metrics()
        logs = _computed(model, batch)
        model.reset_metrics()
        return model, logs


def _computed(model: keras.Model, batch: _Batch) -> dict[str, PyTree]:
    """Call the method, and leave out what it only passes on: the step logs those itself."""
    for metric in model.metrics:
        if isinstance(metric, keras.metrics.Mean) and metric.name in batch.tracked:
            metric.update_state(batch.tracked[metric.name], sample_weight=batch.rows)
    for path, output in by_path(batch.arguments[2]).items():
        private_api.set_mask(output, batch.masks.get(path))
    logs = model.compute_metrics(*batch.arguments)
    return {key: value for key, value in logs.items() if key not in batch.tracked}


def _total(model: keras.Model, logs: dict[str, PyTree]) -> _Total:
    figures = OrderedDict((key, keras.ops.convert_to_tensor(one)) for key, one in logs.items())
    return jax.tree.map(strong, _Total([one.value for one in model.metrics_variables], figures))


def _float(value: Any) -> jax.Array:
    return keras.ops.cast(value, "float32")


_ONLY_OURS = {"params", "states", "module", "model", "apply", "batch", "grads"}
"""A function that asks for one of these was written for us, not for Keras."""

_STEPS = {"train": "train_step", "test": "test_step", "predict": "predict_step"}
_LOOPS = {
    "train": ("fit", "train_on_batch", "make_train_function", "compute_loss_and_updates"),
    "test": ("evaluate", "test_on_batch", "make_test_function", "compute_loss_and_updates"),
    "predict": ("predict", "predict_on_batch", "make_predict_function"),
}
"""By the kind of step, the other methods that Keras would go through for a compiled model."""
_HOOKS = ("compute_loss", "compute_metrics", "get_metrics_result", *_STEPS.values())


class Compiled:
    """Reads our `copy` of the user's `model`, which stays as it is now.

    Attributes:
        options: The arguments of `Model` that the model brings along.
        output_names: The layer behind each output that has only a position, by its path.
    """

    def __init__(self, copy: keras.Layer, model: keras.Layer, original: Original) -> None:
        self._original, self._class = original, type(model).__name__
        hooks = {*_HOOKS, *itertools.chain(*_LOOPS.values() if is_compiled(model) else ())}
        self._overridden = [name for name in hooks if _overrides(model, name)]
        self.output_names, self._outputs = _output_names(model)
        self.options: Options = {"loss": None} if "compute_loss" in self._overridden else {}
        if not is_compiled(model):
            return
        self.options = compile_arguments(copy) | {"optimizer": None}
        if weighted := self.options.pop("weighted_metrics"):
            both = {"metrics": self.options["metrics"], "weighted_metrics": weighted}
            self.options["metrics"] = both
        if (optimizer := model.optimizer) is not None:
            self.options["optimizer"] = KerasOptimizer(optimizer, original.weights(), resumed=copy)

    def skipped(self, kind: str) -> list[str]:
        """The model's own methods that Keras would call for a step of this kind, and we cannot."""
        names = (name for name in (_STEPS[kind], *_LOOPS[kind]) if name in self._overridden)
        return [f"{self._class}.{name}" for name in names]

    def read(self, options: Options, inherited: Collection[str]) -> Options:
        """Turn the options into ours. Those that are `inherited` are read as Keras reads them."""
        loss, weights, metrics = (options[name] for name in ("loss", "loss_weights", "metrics"))
        if "loss" in inherited and "compute_loss" in self._overridden:
            loss, weights = ComputeLoss(loss, weights), None
        elif "loss" in inherited:
            loss, weights = _each(_as_loss, self._by_output(loss)), self._by_output(weights)
        elif "compute_loss" in self._overridden:
            refuse(
                "skipped_override",
                options.get("allow", ()),
                f"{self._class}.compute_loss would not be called, because Model was given a loss. "
                "Leave that out, and give any loss that it needs to Keras's compile.",
            )
        metrics = self._metrics(metrics, "metrics" in inherited)
        optimizer, own = options["optimizer"], self._original.weights()
        if "optimizer" in inherited and isinstance(optimizer, str):
            optimizer = keras.optimizers.get(optimizer)
        optimizer = _each(lambda one: translate_optimizer(one, own), optimizer)
        changes = {"loss": loss, "loss_weights": weights, "metrics": metrics}
        return options | changes | {"optimizer": optimizer}

    def _metrics(self, given: Any, is_compiled: bool) -> Any:
        has_both = isinstance(given, Mapping) and "weighted_metrics" in given
        plain, weighted = (given["metrics"], given["weighted_metrics"]) if has_both else (given, ())
        if not {"compute_metrics", "get_metrics_result"}.isdisjoint(self._overridden):
            if is_compiled and is_keras_own("metrics", given):
                return ComputeMetrics(plain, weighted)
            return [*_as_list(given), ComputeMetrics(None, None)]
        if not is_compiled:
            return given
        plain = _each(_unweighted, self._by_output(plain))
        return self._in_order(_each(_as_metric, _joined(plain, self._by_output(weighted))))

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


def is_compiled(module: Any) -> bool:
    return isinstance(module, keras.Model) and module.compiled


def is_keras_own(option: str, given: Any) -> bool:
    """Whether Keras's `compile` could take this as that option."""
    if option == "optimizer":
        return isinstance(given, str | keras.Optimizer)
    read = {"loss": _as_loss, "metrics": _as_metric}.get(option)
    parts = (part for part in keras.tree.flatten(given) if part is not None)
    return read is None or all(read(part) is not part for part in parts)


def _overrides(model: keras.Layer, method: str) -> bool:
    if not isinstance(model, keras.Model):
        return False
    own = getattr(model, method)
    return getattr(own, "__func__", own) is not getattr(keras.Model, method)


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


def _joined(plain: Any, weighted: Any) -> Any:
    """The `metrics` and the `weighted_metrics`, output by output."""
    if not (plain and weighted):
        return plain or weighted or None
    if isinstance(plain, Mapping) and isinstance(weighted, Mapping):
        outputs = {**plain, **weighted}
        return {name: _concatenated(plain.get(name), weighted.get(name)) for name in outputs}
    if _are_per_output(plain, weighted):  # A subclassed model has no names for its outputs.
        return list(map(_concatenated, plain, weighted))
    return _concatenated(plain, weighted)


def _are_per_output(plain: Any, weighted: Any) -> bool:
    """Whether both have an item for each output, which only a list among the items can show."""
    if not (isinstance(plain, list | tuple) and isinstance(weighted, list | tuple)):
        return False
    has_lists = any(isinstance(item, list | tuple) for item in (*plain, *weighted))
    return has_lists and len(plain) == len(weighted)


def _concatenated(plain: Any, weighted: Any) -> list[Any]:
    """Both lists as one. As in Keras, a name that is in both gets the prefix "weighted_"."""
    taken = {getattr(one, "name", None) for one in _as_list(plain)}

    def renamed(one: Any) -> Any:
        name = getattr(_as_metric(one), "name", "")
        return _as_metric(one, f"weighted_{name}") if name in taken else one

    return [*_as_list(plain), *map(renamed, _as_list(weighted))]


def _as_loss(given: Any) -> Any:
    if isinstance(given, str):
        own = _named(keras.losses.get, given)
        return given if own is None else KerasLoss(own, given, compiled=True)
    is_theirs = isinstance(given, keras.Loss) or _is_for_keras(given)
    return KerasLoss(given, compiled=True) if is_theirs else given


def _unweighted(given: Any) -> scoring.Unweighted:
    return scoring.Unweighted(_as_metric(given))


def _as_metric(given: Any, name: str | None = None) -> Any:
    if not isinstance(given, str):
        is_theirs = isinstance(given, keras.Metric | keras.Loss) or _is_for_keras(given)
        return scoring.translate_metric(given, name) if is_theirs else given
    if given.lower() in ("accuracy", "acc"):
        return scoring.KerasAccuracy(name or given)
    own = _named(keras.metrics.get, given)
    return given if own is None else scoring.translate_metric(own, name or given)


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
